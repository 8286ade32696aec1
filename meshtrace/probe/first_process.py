"""Process 1 adopts every orphan, the analyser among them. Its `wait()` for all children must still end."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshtrace.probe.integrations.patches import Patches, Wrapper
from meshtrace.probe.launch import BOOT


def hide_the_analyser(patches: Patches) -> None:
    patches.wrap(os, "wait", _waiting(lambda _: True))
    patches.wrap(os, "wait3", _waiting(lambda _: True))
    patches.wrap(os, "waitpid", _waiting(lambda args: args[:1] == (-1,)))
    patches.wrap(os, "wait4", _waiting(lambda args: args[:1] == (-1,)))
    patches.wrap(os, "waitid", _waiting(lambda args: args[:1] == (os.P_ALL,)))


def _waiting(is_for_any_child: Callable[[tuple[Any, ...]], bool]) -> Wrapper:
    analysers: set[int] = set()  # Remembered, since one that has ended shows no command line.

    def wait(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        while os.getpid() == 1 and is_for_any_child(args):
            children = _children()
            analysers.update(filter(_is_an_analyser, children - analysers))
            if children and children <= analysers:
                raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
            found = wrapped(*args, **kwargs)
            if not found or found[0] not in analysers:
                return found
            analysers.discard(found[0])
        return wrapped(*args, **kwargs)

    return wait


def _children() -> set[int]:
    found: set[int] = set()
    for path in glob.glob("/proc/self/task/*/children"):
        with contextlib.suppress(OSError):
            found.update(map(int, Path(path).read_text().split()))
    return found


def _is_an_analyser(pid: int) -> bool:
    try:
        return BOOT.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False
