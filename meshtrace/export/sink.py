"""What an output is. Only the worker calls one, apart from `ask_to_flush`, `undelivered` and `abandon`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meshtrace.records.verdict import FinishedRequest

Subscriber = Callable[[Sequence[FinishedRequest]], object]  # The worker calls it with each batch.
Wait = Callable[[float], bool]  # Takes a timeout, and gives whether all had left the process by then.


class Sink:
    def write(self, reports: Sequence[FinishedRequest]) -> None:
        """Must not block."""
        raise NotImplementedError

    def tick(self) -> None:
        """Called about once a second, with or without requests."""

    def ask_to_flush(self) -> Wait:
        raise NotImplementedError

    def undelivered(self) -> str:
        """What would be lost if the process ended now, or nothing."""
        return ""

    def close(self) -> None:
        """Must not block."""

    def abandon(self) -> None:
        """In a forked child: lets go of the parent's descriptors, and takes no lock."""
