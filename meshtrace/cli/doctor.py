"""`meshtrace doctor`"""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from rich.table import Table

from meshtrace import settings, units
from meshtrace.cli import terminal
from meshtrace.discovery import monitor_client, ports
from meshtrace.engines.metadata import Metadata
from meshtrace.export import otlp
from meshtrace.hardware import calibration, host_sources
from meshtrace.hardware.gpu.vendor import GpuSource
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.hardware.sampler import Health, Sampler
from meshtrace.records.hardware import Ceilings, GpuReading, Sample
from meshtrace.records.model import ModelFacts

_STYLES = {"ok": "green", "absent": "yellow", "broken": "bold red"}
_CALIBRATE = "run `meshtrace calibrate` while the machine is idle"


@dataclass(frozen=True)
class Check:
    subject: str
    state: Literal["ok", "absent", "broken"]  # Only what is broken fails the command.
    finding: str
    remedy: str = ""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It reads the same environment as an app. The status is 1 if anything is broken."


def run(_: argparse.Namespace) -> int:
    logging.disable(logging.CRITICAL)  # Each problem gets a row instead.
    configured = settings.resolve()
    found = ports.main_ports(ports.engine_ports())
    processes = ProcessSource()
    for listener in found:
        processes.watch(listener.url, listener.pid)
    sampler = Sampler([processes, *host_sources()], 1)
    sample = sampler.sample_twice()

    sections = {
        "Domains": list(_domains(sample, {health.source.name: health for health in sampler.health})),
        "Engines": [*_engines(found, sample), *_monitors(configured)],
        "Outputs": list(_outputs(configured)),
    }
    console = terminal.console()
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for title, checks in sections.items():
        table.add_row(terminal.text(title, "bold"))
        for check in checks:
            state = terminal.text(check.state, _STYLES[check.state])
            table.add_row(terminal.text(f"  {check.subject}"), state, terminal.text(check.finding))
            if check.remedy:
                table.add_row("", "", terminal.text(f"Fix: {check.remedy}", "cyan"))
    terminal.show(console, table)
    return int(any(check.state == "broken" for checks in sections.values() for check in checks))


def _domains(sample: Sample, health: dict[str, Health]) -> Iterator[Check]:
    try:
        ceilings = calibration.load()
    except calibration.CalibrationError as error:
        ceilings = Ceilings()
        yield Check("Calibration", "broken", str(error))

    counter = next((name for name in ("perf", "resctrl") if health[name].up), None)
    source = f"measured ({counter})" if counter else "derived from bytes per step"
    if ceilings.dram_bytes_per_s:
        yield Check("DRAM", "ok", f"{source}; ceiling {units.rate(ceilings.dram_bytes_per_s)} (measured)")
    else:
        yield Check("DRAM", "absent", f"{source}; no ceiling, so decode on the CPU gets no cause", _CALIBRATE)
    if not counter:
        yield Check(
            "DRAM counters", "absent", f"optional: {health['perf'].problem}; {health['resctrl'].problem}"
        )

    for gpu in sample.gpus:
        yield from _gpu(gpu, ceilings)
    drivers = [(one.source, one) for one in health.values() if isinstance(one.source, GpuSource)]
    for driver, state in drivers:
        if state.up is False:
            yield Check("HBM, PCIe", "broken", state.problem, driver.remedy)
        elif not sample.gpus:
            remedy = "nothing, without a GPU; in a container, pass the GPUs in (--gpus all)"
            yield Check("HBM, PCIe", "absent", state.problem, remedy)

    if sample.network_rx_bytes is None:
        yield Check("Network", "absent", "no interface but loopback; only pulls and hub downloads are seen")
    else:
        link = sample.network_link_bytes_per_s
        ceiling = f"ceiling {units.rate(link)} (spec)" if link else "the link gives no speed"
        yield Check("Network", "ok", f"measured (psutil); {ceiling}")
    if sample.ram_limit_bytes:
        used, limit = units.size(sample.ram_used_bytes or 0), units.size(sample.ram_limit_bytes)
        whose = "the container's limit" if health["cgroup"].up else "RAM"
        yield Check(
            "Memory",
            "ok",
            f"{used} used of {limit} ({whose})",
        )
    if not health["pressure"].up:
        yield Check("Pressure", "absent", f"optional: {health['pressure'].problem}")


def _gpu(gpu: GpuReading, ceilings: Ceilings) -> Iterator[Check]:
    name = f"{gpu.name} ({gpu.uuid[:12]})"
    source = "derived from bytes per step" if gpu.hbm_bytes_per_s is None else "measured (GPM)"
    if measured := ceilings.hbm_bytes_per_s.get(gpu.uuid):
        yield Check("HBM", "ok", f"{name}: {source}; ceiling {units.rate(measured)} (measured)")
    elif gpu.peak_bytes_per_s and not gpu.partitioned:
        yield Check("HBM", "ok", f"{name}: {source}; ceiling {units.rate(gpu.peak_bytes_per_s)} (spec)")
    else:
        yield Check("HBM", "absent", f"{name}: {source}; no ceiling", f"install torch, and {_CALIBRATE}")

    if gpu.unified:
        yield Check("PCIe", "ok", f"{name}: unified memory, so nothing crosses a bus")
    elif gpu.pcie_rx_bytes_per_s is None:
        finding = f"{name}: the driver gives no throughput, as on a vGPU"
        yield Check("PCIe", "absent", finding, "pass the whole GPU through to see weights cross the bus")
    else:
        measured = ceilings.pcie_bytes_per_s.get(gpu.uuid)
        rate, how = (measured, "measured") if measured else (gpu.link_bytes_per_s, "spec")
        ceiling = f"; ceiling {units.rate(rate)} ({how})" if rate else ""
        yield Check("PCIe", "ok", f"{name}: measured{ceiling}")


def _engines(found: list[ports.EnginePort], sample: Sample) -> Iterator[Check]:
    if not found:
        remedy = "for one on another host or in a container, run `meshtrace monitor` beside it"
        yield Check("Local", "absent", "no Ollama, llama-server or vLLM listens here", remedy)
    for listener in found:
        engine, metadata = listener.engine, Metadata(listener.url, listener.resolve)
        yield Check(engine.title, "ok", f"{listener.url}, process {listener.pid}")
        process = sample.processes.get(listener.url)
        if process is None or process.run_queue_s is None:
            remedy = "run on Linux, with /proc mounted without hidepid"
            yield Check(
                "", "absent", "its wait for a core cannot be read, so `compute` is never said", remedy
            )
        for model in engine.served_models(metadata):
            yield _model(model or "its model", engine.look_up(metadata, model))


def _model(name: str, facts: ModelFacts | None) -> Check:
    if facts is None or not facts.step_bytes:
        remedy = "let this user read the model's file, or run `meshtrace monitor` as the engine's user"
        return Check("", "absent", f"the size of {name} is not known", remedy)
    placed = "" if facts.gpu_share is None else f", {facts.gpu_share:.0%} on the GPU"
    return Check("", "ok", f"{name} reads {units.size(facts.step_bytes)} per token{placed}")


def _monitors(configured: settings.Settings) -> Iterator[Check]:
    for address in configured.monitors:
        where = _without_credentials(address.url)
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
                "Monitor", "absent", f"{where} sees {engines}, but has no ceiling", f"there, {_CALIBRATE}"
            )
        else:
            yield Check("Monitor", "ok", f"{where} sees {engines}")


def _outputs(configured: settings.Settings) -> Iterator[Check]:
    if settings.is_disabled():
        yield Check("All", "absent", "meshtrace is switched off", "unset MESHTRACE_DISABLED")
    targets: dict[otlp.Signal, settings.OtlpTarget | None] = {
        "traces": configured.traces,
        "metrics": configured.metrics,
    }
    for signal, target in targets.items():
        if target is None:
            yield Check(f"OTLP {signal}", "absent", "not configured", "set OTEL_EXPORTER_OTLP_ENDPOINT")
            continue
        where = f"{_without_credentials(target.endpoint)} ({target.protocol})"
        if otlp.answers(signal, target):
            yield Check(f"OTLP {signal}", "ok", f"{where} answers")
        else:
            remedy = "check the Collector, its token, and the port: 4317 is grpc, 4318 is http/protobuf"
            yield Check(f"OTLP {signal}", "broken", f"{where} did not take an empty export", remedy)
    if configured.prometheus_port:
        yield Check("Prometheus", "ok", f"{configured.prometheus_host}:{configured.prometheus_port}")
    if configured.journal:
        yield Check("Journal", "ok", os.fspath(configured.journal))


def _without_credentials(url: str) -> str:
    return urlsplit(url if "://" in url else f"//{url}").netloc.rpartition("@")[2]
