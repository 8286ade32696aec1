"""Starts an engine on a spare loopback port, and leaves none of its processes behind."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import IO

import psutil

from meshtrace.engines.launch import Launch
from meshtrace.engines.metadata import fetch

_LONGEST_START_S = 900
_LONGEST_IDLE_S = 20  # An engine that is loading uses the CPU.
_SHUTDOWN_S, _KILL_S = 10, 3
_LOG_LINES = 8
_CREDENTIAL = re.compile(r"(key|token|secret|password)$", re.IGNORECASE)


class StartError(Exception):
    pass


def redacted(text: str, launch: Launch) -> str:
    """For the command itself, and for the output of an engine, which may repeat its arguments."""
    named, flag = list(launch.variables.items()), ""
    for word in launch.command:
        name, joined, value = word.partition("=")
        if word.startswith("-"):
            flag, word = name, value
        elif joined and name.isupper():  # A variable, after a launcher such as `sudo`.
            named.append((name, value))
        named.append((flag, word))
    hidden = {value for name, value in named if value and (_CREDENTIAL.search(name) or name == "-hft")}
    for value in sorted(hidden, key=len, reverse=True):
        for form in shlex.quote(value), value:
            text = re.sub(rf"(?<![\w./-]){re.escape(form)}(?![\w/-])", "REDACTED", text)
    return re.sub(r"(?<=://)[^/\s]+@", "REDACTED@", text)


@contextlib.contextmanager
def started(launch: Launch) -> Iterator[str]:
    """Gives its URL. Raises StartError."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    for name, value in launch.engine.on_loopback(port).items():
        launch = launch.with_setting(name, value)
    variables = {name: text for name, text in {**os.environ, **launch.variables}.items() if text is not None}
    with tempfile.TemporaryFile() as log:
        try:  # In a session of its own, so that Ctrl-C reaches only us.
            process = psutil.Popen(
                launch.command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise StartError(f"{launch.command[0]} cannot be run: {error.strerror}") from error
        try:
            if problem := _wait_until_ready(process, url := f"http://127.0.0.1:{port}"):
                raise StartError(problem + redacted(_last_lines(log), launch))
            yield url
        finally:
            _stop(process)


def _wait_until_ready(process: psutil.Popen, url: str) -> str | None:
    began_s = worked_s = time.monotonic()
    used_s = 0.0
    while not _is_ready(url):
        if (status := process.poll()) is not None:
            return f"it ended with status {status} before it listened"
        now_s = time.monotonic()
        with contextlib.suppress(psutil.Error):
            if (total_s := sum(sum(one.cpu_times()) for one in _family(process))) > used_s + 0.05:
                used_s, worked_s = total_s, now_s
        if now_s - worked_s > _LONGEST_IDLE_S or now_s - began_s > _LONGEST_START_S:
            return f"it did not listen at {url} within {now_s - began_s:.0f} s"
        time.sleep(0.1)
    return None


def _is_ready(url: str) -> bool:
    try:
        return all(fetch(url + path)[0] < 500 for path in ("/health", "/v1/models"))
    except OSError:
        return False


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _stop(process: psutil.Popen) -> None:
    family = _family(process)
    try:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
        psutil.wait_procs([process], _SHUTDOWN_S)
    finally:  # Also after a second Ctrl-C.
        for one in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
        with contextlib.suppress(OSError, AttributeError):  # The workers of one that crashed.
            os.killpg(process.pid, signal.SIGKILL)
        psutil.wait_procs(family, _KILL_S)  # The next engine needs their memory.


def _last_lines(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
    lines = log.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:]
    return "\n  ".join([". Its last output was:", *lines]) if lines else ""
