"""What an output is. Only the worker calls one, apart from `flush` and `abandon`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meshtrace.records.verdict import FinishedRequest

Subscriber = Callable[[Sequence[FinishedRequest]], object]  # The worker calls it with each batch.


class Sink:
    def write(self, reports: Sequence[FinishedRequest]) -> None:
        raise NotImplementedError

    def tick(self) -> None:
        """Called about once a second, with or without requests."""

    def flush(self, timeout_s: float) -> bool:
        """Whether all that was written has left the process in time."""
        return True

    def close(self) -> None:
        """Must not block."""

    def abandon(self) -> None:
        """In a forked child: lets go of the parent's descriptors, and takes no lock."""
