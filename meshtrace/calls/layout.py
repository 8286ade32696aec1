"""Where each stage of a call lies in time."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshtrace.records.timeline import Phase, Split


@dataclass
class Layout:
    split: Split
    stages: list[tuple[Phase, int, int]] = field(default_factory=list)
    sampling_s: float | None = None
    decode_is_rough: bool = False  # Good enough to name the phase, but not to give a speed.
    decode_is_partial: bool = False  # It covers only the tokens that were streamed.

    def add(self, phase: Phase, start_ns: int, end_ns: int) -> None:
        if end_ns > start_ns:
            self.stages.append((phase, start_ns, end_ns))

    def interval(self, phase: Phase) -> tuple[int, int] | None:
        return next(((start, end) for name, start, end in self.stages if name == phase), None)
