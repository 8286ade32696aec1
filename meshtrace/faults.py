"""The one guard between our own bugs and the app, and the count of everything that we drop."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

strict = False  # The tests set this, so that the guard raises.
forward_warnings: Callable[[str, str], None] | None = None  # The analyser's process has no log of its own.
_MOST_TOPICS = 256
_lock = threading.RLock()  # Re-entrant: a finaliser can report while its thread holds the lock.
_dropped: dict[str, int] = {}
_taken: dict[str, int] = {}
_logged: set[str] = set()


def drop(reason: str, count: int = 1) -> None:
    with _lock:
        _dropped[reason] = _dropped.get(reason, 0) + count


def dropped() -> dict[str, int]:
    with _lock:
        return dict(_dropped)


def take_new_drops() -> dict[str, int]:
    """What has been dropped since this was last called."""
    with _lock:
        new = {reason: more for reason, count in dropped().items() if (more := count - _taken.get(reason, 0))}
        _taken.update((reason, _taken.get(reason, 0) + more) for reason, more in new.items())
        return new


def warn_once(topic: str, message: str) -> None:
    with _lock:
        if topic in _logged or len(_logged) >= _MOST_TOPICS:
            return
        _logged.add(topic)
    if forward_warnings:
        forward_warnings(topic, message)
        return
    import logging

    from meshtrace import stderr

    if stderr.is_writable():  # A handler that blocks holds a lock, for which the exit would wait.
        logging.getLogger("meshtrace").warning("meshtrace: %s", message)


def contain(where: str) -> None:
    """Counts and logs the exception being handled. Call it from an `except Exception` block."""
    pass_on_an_interruption()
    _, error, trace = sys.exc_info()
    drop("internal_error")
    if strict:
        raise
    try:
        while trace is not None and trace.tb_next is not None:
            trace = trace.tb_next
        place = f"{os.path.basename(trace.tb_frame.f_code.co_filename)}:{trace.tb_lineno}" if trace else "?"
        # The exception's own message may quote a prompt, so only its type and place are logged.
        warn_once(where, f"{type(error).__name__} at {place} in {where}. The app is not affected.")
    except Exception:  # At the recursion limit, or with a log handler that raises.
        return


def pass_on_an_interruption() -> None:
    """Raises the exception being handled if a signal's handler raised it. Then it is the app's."""
    if _came_from_a_signal_handler(sys.exc_info()[2]):
        raise


def _came_from_a_signal_handler(trace: TracebackType | None) -> bool:
    """A handler is called with a number, and with the frame that it interrupted."""
    while trace is not None and (inner := trace.tb_next) is not None:
        frame = inner.tb_frame
        if not str(frame.f_globals.get("__name__")).startswith("meshtrace."):
            held = frame.f_locals.values()
            arguments = [one for value in held for one in (value[-2:] if type(value) is tuple else (value,))]
            if any(one is trace.tb_frame for one in arguments) and int in map(type, arguments):
                return True
        trace = inner
    return False


def guarded(function: Callable[P, R]) -> Callable[P, R | None]:
    """Makes `function` return None where it would raise."""

    @functools.wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception:
            contain(function.__qualname__)
            return None

    return guard


def reset() -> None:
    global _lock
    _lock = threading.RLock()  # After a fork, the old one may be held by a thread that is gone.
    _dropped.clear()
    _taken.clear()
    _logged.clear()
