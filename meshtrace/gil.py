"""Moves our threads' work into the moments when the app is waiting, as it mostly is for its model.

A thread that has the GIL keeps it for 5 ms, and the app would wait that long after each of its system calls.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from time import monotonic_ns

PATIENCE_NS = 300_000_000  # Work that has waited this long goes on in slices, so an app cannot starve it.
_SLICE_NS = 500_000  # Each probe costs a wake-up, so shorter slices cost more CPU than they save the app.
_PROBE_S = 0.000_02
_PROMPT_NS = 200_000  # A probe that takes longer had to wait for the GIL.
_FIRST_BACK_OFF_S, _LAST_BACK_OFF_S = 0.003, 0.024


class _Turn(threading.local):
    hurry: threading.Event | None = None
    patient_until_ns = 0
    slice_end_ns = 0


_turn = _Turn()


@contextlib.contextmanager
def patiently(due_ns: int, hurry: threading.Event) -> Iterator[None]:
    """For work that fell due at `due_ns`. Patience ends early when `hurry` is set."""
    _turn.hurry, _turn.patient_until_ns, _turn.slice_end_ns = hurry, due_ns + PATIENCE_NS, 0
    try:
        yield
    finally:
        _turn.hurry = None


def give_way() -> None:
    """Call it between two steps of work, with no lock held."""
    hurry = _turn.hurry
    if hurry is None or monotonic_ns() < _turn.slice_end_ns:
        return
    back_off_s = _FIRST_BACK_OFF_S
    while not hurry.is_set():
        probed_ns = monotonic_ns()
        if hurry.wait(_PROBE_S) or monotonic_ns() - probed_ns < _PROMPT_NS:
            break
        is_overdue = probed_ns >= _turn.patient_until_ns
        hurry.wait(_FIRST_BACK_OFF_S if is_overdue else back_off_s)
        if is_overdue:
            break
        back_off_s = min(2 * back_off_s, _LAST_BACK_OFF_S)
    _turn.slice_end_ns = monotonic_ns() + _SLICE_NS
