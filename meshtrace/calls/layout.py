"""Where each stage of a call lies in time."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshtrace.records.timeline import Phase, Split, Stage, Wait


@dataclass(slots=True)
class Layout:
    split: Split
    stages: list[Stage] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    sampling_s: float | None = None
    decode_is_rough: bool = False  # Good enough to name the phase, but not to give a speed.
    decode_is_partial: bool = False  # It covers only the tokens that were streamed.

    def add(self, phase: Phase, start_ns: int, end_ns: int) -> None:
        if end_ns > start_ns:
            self.stages.append((phase, start_ns, end_ns))

    def interval(self, phase: Phase) -> tuple[int, int] | None:
        for name, start_ns, end_ns in self.stages:
            if name == phase:
                return start_ns, end_ns
        return None
