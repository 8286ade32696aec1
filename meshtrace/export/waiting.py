"""Bounds a call that ignores its own timeout."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable


def within(timeout_s: float, force_flush: Callable[[int], object] | None) -> bool:
    """Runs an OpenTelemetry provider's `force_flush`, and stops waiting for it after the timeout."""
    if force_flush is None or not threading.main_thread().is_alive():  # At exit, a provider flushes itself.
        return True
    succeeded = threading.Event()

    def run() -> None:
        with contextlib.suppress(Exception):  # The SDK raises where a reader fails.
            if force_flush(max(round(timeout_s * 1000), 1)) is not False:
                succeeded.set()

    thread = threading.Thread(target=run, name="meshtrace-flush", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # No more threads can be started.
        return False
    thread.join(timeout_s)
    return succeeded.is_set()
