"""Child processes that end with no exit handlers: by `os._exit`, or by `Process.terminate`'s SIGTERM.

A child cannot hear that signal without a handler. So the parent asks it to flush first, through a socket.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from meshtrace import faults, tracing
from meshtrace.integrations.patches import Patches

_WAIT_S = 2.0  # A little more than a child's own flush may take.
_AFTER_A_LATE_CHILD_S = 5.0  # The others of its pool would be just as late, one after another.
_not_before = 0.0


def install_exit(module: Any, patches: Patches) -> None:
    patches.wrap(module, "_exit", _exit)


def install_terminate(process: Any, patches: Patches) -> None:
    patches.wrap(process.BaseProcess, "terminate", _terminate)


def _exit(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        if tracing.active:
            tracing.active.end_open_requests("cancelled")
            tracing.active.flush_before_death()
    finally:  # Whatever interrupts the wait, a forked child must not run on into its parent's code.
        wrapped(*args, **kwargs)


def _terminate(wrapped: Any, process: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if tracing.active and sys.platform == "linux":
        _ask_to_flush(process)
    return wrapped(*args, **kwargs)


@faults.guarded
def _ask_to_flush(process: Any) -> None:
    global _not_before
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as child:
        child.settimeout(_WAIT_S)
        child.connect(_address(process.pid))  # Refused at once by one that has had no request.
        if time.monotonic() >= _not_before:
            asked_at = time.monotonic()
            try:
                child.recv(1)
            finally:
                if time.monotonic() - asked_at > _WAIT_S / 2:
                    _not_before = time.monotonic() + _AFTER_A_LATE_CHILD_S


def is_a_child() -> bool:
    """A spawned one imports the app before it learns of its parent."""
    return _parent_pid() is not None or "--multiprocessing-fork" in sys.orig_argv


def _parent_pid() -> int | None:
    process = sys.modules.get("multiprocessing.process")
    parent = process and process.parent_process()
    return parent.pid if parent else None


class ParentListener:
    """In a child of multiprocessing. The socket is in Linux's abstract namespace, so it leaves no file."""

    def __init__(self, flush: Callable[[], object]) -> None:
        self._flush = flush
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.bind(_address(os.getpid()))
        self._socket.listen()
        threading.Thread(target=self._run, name="meshtrace-parent", daemon=True).start()

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.abandon()

    def abandon(self) -> None:
        self._socket.close()

    def _run(self) -> None:
        with contextlib.suppress(OSError):
            while sys.platform == "linux":
                with self._socket.accept()[0] as asker:
                    pid, _, _ = struct.unpack(
                        "3i", asker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    )
                    if pid == _parent_pid():
                        self._flush()


def _address(pid: int | None) -> str:
    # Containers of one pod share the sockets' names, but not their process ids.
    return f"\0meshtrace-{os.stat('/proc/self/ns/pid').st_ino}-{pid}"
