"""What an output is. Only one thread of the analyser calls it, apart from `abandon`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meshtrace.records.verdict import FinishedRequest

# Takes a timeout. Gives whether all has left the process, or None while that is still being tried.
FlushWait = Callable[[float], bool | None]


class Sink:
    def write(self, reports: Sequence[FinishedRequest]) -> None:
        """Must not block."""

    def tick(self) -> None:
        """Called about once a second, with or without requests."""

    def ask_to_flush(self) -> FlushWait:
        return lambda _: True

    def undelivered(self) -> str:
        """What would be lost if the process ended now, or nothing."""
        return ""

    def close(self) -> None:
        """Must not block."""

    def abandon(self) -> None:
        """In a forked child: lets go of the parent's descriptors, and takes no lock."""
