"""An engine's settings against its hardware."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from meshtrace.cli.doctor.check import Check, as_step
from meshtrace.diagnosis import tuning
from meshtrace.diagnosis.rule import instruction
from meshtrace.engines.engine import Engine
from meshtrace.engines.options import COMPLETE
from meshtrace.records.conditions import CpuConditions
from meshtrace.records.hardware import GpuReading, ProcessReading
from meshtrace.records.model import ModelFacts


def settings_checks(
    engine: Engine,
    models: Mapping[str, ModelFacts],
    process: ProcessReading | None,
    gpus: tuple[GpuReading, ...],
) -> Iterator[Check]:
    cpu, held = CpuConditions(), []
    if process:
        cpu = replace(cpu, usable_cores=process.usable_cores, physical_cores=process.physical_cores)
        cpu = replace(cpu, quota_cores=process.quota_cores)
        held = [gpu for gpu in gpus if {*process.pids} & {*(gpu.process_bytes or ())}]
    sizes = [(gpu.memory_total_bytes, gpu.memory_used_bytes) for gpu in held]
    free = [total - used for total, used in sizes if total and used is not None]
    accelerated = process.accelerated if process else None
    faults: dict[tuning.Fault, None] = {}
    for facts in models.values():
        on_gpu = accelerated if facts.gpu_share is None else facts.gpu_share > 0
        faults |= dict.fromkeys(
            tuning.faults(engine, facts, cpu, on_gpu=on_gpu, free_gpu_bytes=sum(free) or None)
        )
    for change, reason in faults:
        yield Check("Setting", "slow", reason, as_step(instruction(change)), change)
    if faults or not engine.options:
        return
    if any(COMPLETE in facts.settings for facts in models.values()):
        yield Check("Settings", "ok", "they suit its hardware")
    else:
        why = "it reads them from a file" if process else "its process is not seen from here"
        why = why if models else "no model is loaded"
        yield Check("Settings", "absent", f"they cannot be judged, since {why}")
