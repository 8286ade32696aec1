"""The two ways to run an analyser. Only the transport differs."""

from __future__ import annotations

import contextlib
import gc
import os
import socket
import threading
import weakref

from meshtrace import faults
from meshtrace.analyser.intake import Intake

# The default would take much of an address space that the app's `ulimit -v` has bounded.
_STACK_BYTES = 2**21


def run_as_process() -> None:
    """Its stdin is the listening socket. It ends once the last worker has gone."""
    try:
        _lift_the_app_s_limits()
        threading.stack_size(_STACK_BYTES)
        gc.freeze()
        gc.set_threshold(20_000)  # Its records hold no cycles, and thousands are alive at once.
        intake = Intake(socket.socket(fileno=os.dup(0)))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        faults.forward_warnings = intake.warn
        intake.run()
    finally:
        os._exit(0)  # An app that is process 1 reaps it, and gunicorn stops for some other statuses.


def run_as_thread() -> socket.socket:
    """Gives the probe's end of the channel."""
    near, far = socket.socketpair()
    intake = Intake(None)
    intake.add(far)
    if hasattr(os, "register_at_fork"):
        abandon = weakref.WeakMethod(intake.abandon)
        os.register_at_fork(after_in_child=lambda: (abandon() or bool)())
    threading.Thread(target=intake.run, name="meshtrace-intake", daemon=True).start()
    return near


def _lift_the_app_s_limits() -> None:
    import resource

    for limit in (resource.RLIMIT_AS, resource.RLIMIT_NOFILE, resource.RLIMIT_CPU):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
