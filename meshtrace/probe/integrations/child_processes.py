"""A process that ends by `os._exit`, as the children of multiprocessing and RQ do, runs no exit handlers."""

from __future__ import annotations

from typing import Any

from meshtrace import probe
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches


def install_exit(module: Any, patches: Patches) -> None:
    patches.wrap(module, "_exit", _exit)


def _exit(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    try:
        if probe.running:
            probe.running.end_with_the_process()
    finally:  # Whatever interrupts the wait, a forked child must not run on into its parent's code.
        wrapped(*args, **kwargs)
