"""Finds analysers' processes, which are no children of the app's."""

import contextlib
import os
import time

import psutil

from meshtrace.probe.launch import BOOT


def analysers():
    """Those of this test, which has a cache folder of its own."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if BOOT in process.cmdline() and process.environ().get("XDG_CACHE_HOME") == os.environ.get(
                "XDG_CACHE_HOME"
            ):
                found.append(process)
    return found


def own_analyser():
    """That of this process, once tracing has begun."""
    from meshtrace import probe

    return psutil.Process(probe.running.reporter.channel.welcome.pid)


def analyser_cpu_s():
    """By Linux's clock for another process, which is finer than psutil's figure."""
    return time.clock_gettime(~own_analyser().pid << 3 | 2)
