"""Looks at other threads from outside. It reads a frame's code and line, and never its variables."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import os
import sys
import sysconfig
import time
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any, Literal

from meshtrace import limits
from meshtrace.probe import context
from meshtrace.probe.spans import LiveSpan
from meshtrace.records.timeline import Function

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PYTHON = (os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep, "<frozen")
_PACKAGE_FOLDERS = (f"site-packages{os.sep}", f"dist-packages{os.sep}")
_UNNAMED = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")
_DEEPEST = 256


def cpu_ns(native_id: int | None) -> int | None:
    """Linux derives the clock from the thread's id. `pthread_getcpuclockid` may crash once it has ended."""
    if sys.platform == "linux" and native_id:
        with contextlib.suppress(OSError):
            return time.clock_gettime_ns(~native_id << 3 | 6)
    return None


def span_of(task: Any) -> LiveSpan | None:
    # Before Python 3.12, a task shows its context only to the garbage collector.
    held = [task.get_context()] if hasattr(task, "get_context") else gc.get_referents(task)
    variables = next((one for one in held if type(one) is contextvars.Context), None)
    contexts = (one for one in (variables.values() if variables else ()) if type(one) is context.Context)
    found: Any = next((span for one in contexts if (span := one.get(context.OUR_KEY))), None)
    return found if isinstance(found, LiveSpan) else None


def function_on(thread_id: int) -> Function | None:
    """The innermost function of the app's own, or else of an installed package, which the app may be."""
    with _frames_held_still() as frames:
        frame: FrameType | None = frames.get(thread_id)
        in_a_package = None
        for _ in range(_DEEPEST):
            if frame is None:
                break
            code = frame.f_code
            owner, file = _place(code.co_filename)
            if owner != "python" and code.co_name not in _UNNAMED:
                name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
                found = Function(name[: limits.NAME_CHARS], file, frame.f_lineno or code.co_firstlineno)
                if owner == "app":
                    return found
                in_a_package = in_a_package or found
            elif code.co_name == "_run_once":  # What started the loop is not what runs on it.
                break
            frame = frame.f_back
        return in_a_package


@contextlib.contextmanager
def _frames_held_still() -> Iterator[dict[int, FrameType]]:
    """Before Python 3.12, a collection that begins while frames are being listed can deadlock the process."""
    pause = sys.version_info < (3, 12) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        # With no GIL, another thread's frames may change under the reader.
        yield sys._current_frames() if getattr(sys, "_is_gil_enabled", lambda: True)() else {}
    finally:
        if pause:
            gc.enable()


@lru_cache(maxsize=1024)
def _place(path: str) -> tuple[Literal["app", "package", "python"], str]:
    """The file is named as an import would find it, so no user's home folder is recorded."""
    if path.startswith(_OURS):
        return "python", ""
    path = path.encode(errors="backslashreplace").decode()
    for folder in _PACKAGE_FOLDERS:
        if folder in path:
            return "package", path.rpartition(folder)[2]
    if path.startswith(_PYTHON):
        return "python", ""
    roots = [root + os.sep for root in sys.path if type(root) is str and len(root) > 1]
    root = max((root for root in roots if path.startswith(root)), key=len, default=None)
    return "app", path.removeprefix(root) if root else os.path.basename(path)
