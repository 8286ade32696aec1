"""The engines of this host, and the monitors that are configured."""

from __future__ import annotations

from collections.abc import Iterator

from meshtrace import settings, units
from meshtrace.cli.doctor.check import CALIBRATE, NO_RUN_QUEUE, Check, without_credentials
from meshtrace.discovery import monitor_client, ports
from meshtrace.records.hardware import Sample
from meshtrace.records.model import ModelFacts


def engine_checks(
    found: list[ports.EnginePort], sample: Sample, keys: settings.EngineKeys
) -> Iterator[Check]:
    if not found:
        remedy = "for one that runs elsewhere, run `meshtrace doctor URL`"
        yield Check("Local", "absent", "no known engine listens on this host", remedy)
    for one in found:
        engine, metadata = one.engine, one.metadata(one.url, keys.for_url(one.url))
        yield Check(engine.title, "ok", f"{one.url}, process {one.pid}")
        process = sample.processes.get(one.url)
        if process is None or process.run_queue_s is None:
            remedy = "run on Linux, with /proc mounted without hidepid"
            yield Check("", "absent", NO_RUN_QUEUE, remedy)
        for model in engine.served_models(metadata):
            yield _model(model or "its model", engine.look_up(metadata, model))


def _model(name: str, facts: ModelFacts | None) -> Check:
    if facts is None or not facts.step_bytes:
        remedy = "let this user read the model's file, or run `meshtrace monitor` as the engine's user"
        return Check("", "absent", f"the size of {name} is not known", remedy)
    placed = "" if facts.gpu_share is None else f", {facts.gpu_share:.0%} on the GPU"
    return Check("", "ok", f"{name} reads {units.size(facts.step_bytes)} per token{placed}")


def monitor_checks(configured: settings.Settings) -> Iterator[Check]:
    for address in configured.monitors:
        where = without_credentials(address.url)
        try:
            latest, _ = monitor_client.ask(address.url, configured.monitor_token, back_s=1)
        except OSError as error:
            yield Check(
                "Monitor", "broken", f"{where}: {error}", "start `meshtrace monitor` there, with --host"
            )
            continue
        engines = ", ".join(f"{engine.engine} on port {engine.port}" for engine in latest.engines)
        if not engines:
            remedy = "share the engine's process and network namespaces with it, or give it --engine URL"
            yield Check("Monitor", "absent", f"{where} sees no engine", remedy)
        elif not latest.ceilings.dram_bytes_per_s:
            yield Check(
                "Monitor", "absent", f"{where} sees {engines}, but has no ceiling", f"there, {CALIBRATE}"
            )
        else:
            yield Check("Monitor", "ok", f"{where} sees {engines}")
