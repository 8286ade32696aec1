"""What one model did in one phase of a request, and what its hardware did meanwhile."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from meshtrace import engines
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.placement import Placement, place
from meshtrace.diagnosis.window import Window, mean
from meshtrace.records.hardware import ProcessReading, Readings
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import ModelCall, Span
from meshtrace.records.verdict import Evidence


class Work:
    def __init__(
        self,
        stages: Sequence[Span],
        calls: Sequence[ModelCall],
        facts: ModelFacts,
        readings: Readings | None,
    ) -> None:
        self.stages = stages
        self.calls = calls
        self.facts = facts
        self.engine = engines.named(calls[0].engine if calls else None)
        self.ceilings = (readings or Readings()).ceilings
        self.window = Window(readings, ((s.start_ns, s.end_ns) for s in stages)) if readings else None
        self._timed = [call for call in calls if call.decode_steps and call.decode_s]

    @cached_property
    def placement(self) -> Placement:
        return place(self.facts, self.window)

    @cached_property
    def duration_s(self) -> float:
        return sum(stage.duration_s for stage in self.stages)

    # Decode

    @cached_property
    def steps(self) -> int:
        return sum(call.decode_steps or 0 for call in self._timed)

    @cached_property
    def steps_per_s(self) -> float | None:
        if self.steps < thresholds.FEWEST_STEPS:
            return None
        return self.steps / sum(call.decode_s or 0 for call in self._timed)

    @cached_property
    def bytes_per_step(self) -> float | None:
        """The weights, read once for the whole batch, and each sequence's KV cache at its mean length."""
        if not self.facts.step_bytes or not self.steps:
            return None
        kv_bytes = sum(
            self.facts.kv_bytes((call.input_tokens or 0) + (call.output_tokens or 0) / 2)
            * max(call.sequences, self.batch or 1)
            * (call.decode_steps or 0)
            for call in self._timed
        )
        return self.facts.step_bytes + kv_bytes / self.steps

    @cached_property
    def derived_bytes_per_s(self) -> float | None:
        if self.bytes_per_step is None or self.steps_per_s is None:
            return None
        return self.bytes_per_step * self.steps_per_s

    @cached_property
    def batch(self) -> float | None:
        """Sequences in a step, where the engine's own metrics give them."""
        return mean(load.running for load in self.window.loads()) if self.window else None

    @cached_property
    def steps_are_shared(self) -> bool:
        if self.batch is not None and round(self.batch) > 1:
            return True
        alone = self.facts.slots == 1  # Then the calls that overlapped it were only waiting.
        return any(call.drafted or call.sequences > 1 or (call.sharing and not alone) for call in self.calls)

    def decode_evidence(self) -> list[Evidence]:
        evidence = []
        if self.steps_per_s is not None:
            evidence.append(Evidence("decode_steps", self.steps, "{step}", "measured"))
            evidence.append(Evidence("step_rate", self.steps_per_s, "{step}/s", "measured"))
        if self.bytes_per_step is not None:
            evidence.append(Evidence("bytes_per_step", self.bytes_per_step, "By", "derived"))
        if self.batch is not None:
            evidence.append(Evidence("batch_size", self.batch, "{sequence}", "measured"))
        return evidence

    # The engine's process

    @cached_property
    def process(self) -> ProcessReading | None:
        samples = self.window.around() if self.window else []
        return samples[-1].processes.get(self.window.readings.engine) if self.window and samples else None

    def process_rate(self, counter: str) -> float | None:
        return self.window.per_second(self.window.process(counter)) if self.window else None

    @cached_property
    def busy_cores(self) -> float | None:
        return self.process_rate("cpu_s")

    # The engine's GPUs

    @cached_property
    def gpus_in_parallel(self) -> bool:
        return self.engine.tensor_parallel

    def gpu_means(self, figure: str, settle_s: float = 0) -> list[float] | None:
        """One figure's mean on each of the engine's GPUs, unless any of them lacks it."""
        window = self.window
        if window is None or not self.placement.gpus:
            return None
        means = [
            mean(getattr(reading, figure) for reading in window.gpu(gpu.uuid, settle_s))
            for gpu in self.placement.gpus
        ]
        known = [value for value in means if value is not None]
        return known if len(known) == len(means) else None

    def gpu_total(self, figure: str, settle_s: float = 0) -> float | None:
        means = self.gpu_means(figure, settle_s)
        return sum(means) if means else None

    @cached_property
    def gpu_busy(self) -> float | None:
        shares = self.gpu_means("busy", thresholds.UTILISATION_LAG_S)
        if not shares:
            return None
        return mean(shares) if self.gpus_in_parallel else min(1.0, sum(shares))

    @cached_property
    def gpu_is_shared(self) -> bool:
        """Whether another process may account for the figures that cover a whole device."""
        own = set(self.process.pids if self.process else ())
        for gpu in self.placement.gpus:
            holders = set(gpu.process_bytes or ())
            # Where process ids are hidden or the host's, one of the holders is the engine.
            if len(holders - own) <= (0 if holders & own else 1):
                continue
            neighbours_busy = mean(
                sum(share for pid, share in reading.process_busy.items() if pid not in own)
                for reading in (self.window.gpu(gpu.uuid) if self.window else ())
                if reading.process_busy is not None
            )
            if neighbours_busy is None or neighbours_busy >= thresholds.NEIGHBOUR_BUSY_SHARE:
                return True
        return False
