"""Listens and relays until a signal comes, and then lets the open calls finish."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import importlib
import signal
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from meshtrace import units
from meshtrace.server.proxy.relay import Relay

_RESERVED_DESCRIPTORS = 64  # For the journal, the readings and the exporters.
_UPSTREAM_SHARE = 0.45  # Under half, so that a client that is one too many can be accepted and told so.


def listen(addresses: Iterable[str], port: int) -> list[socket.socket]:
    """Raises OSError where the port cannot be had."""
    listeners: list[socket.socket] = []
    for address in sorted(addresses, key=lambda one: ":" in one):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            listeners.append(socket.create_server((address, port), family=family, backlog=1024))
        except OSError as error:
            if not listeners or error.errno == errno.EADDRINUSE:  # Otherwise, `localhost` without IPv6.
                raise
    return listeners


def serve(
    relay: Relay, listeners: Sequence[socket.socket], greeting: str, at_end: Callable[[], None]
) -> None:
    _share_descriptors(relay)
    runner: Any = asyncio
    with contextlib.suppress(ImportError):  # It has no build for Windows.
        runner = importlib.import_module("uvloop")
    runner.run(_serve(relay, listeners, greeting, at_end))


def _share_descriptors(relay: Relay) -> None:
    """Each call takes two, and the usual soft limit is 1,024."""
    try:
        import resource
    except ImportError:
        return
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
        usable = max(limit - _RESERVED_DESCRIPTORS, limit // 2)
        relay.upstream.most_connections = int(usable * _UPSTREAM_SHARE)
        relay.most_clients = usable - relay.upstream.most_connections


async def _serve(
    relay: Relay, listeners: Sequence[socket.socket], greeting: str, at_end: Callable[[], None]
) -> None:
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        with contextlib.suppress(NotImplementedError):
            loop.add_signal_handler(number, signals.put_nowait, None)
    accepting = [loop.create_task(relay.accept(listener)) for listener in listeners]
    print(greeting, flush=True)
    await signals.get()
    for task in accepting:
        task.cancel()
    await asyncio.wait(accepting)
    for listener in listeners:
        listener.close()
    relay.drain()
    await asyncio.sleep(0.01)
    if relay.upstream.connections:
        calls = units.plural(len(relay.upstream.connections), "open call")
        print(f"Waiting for {calls}. A second signal ends them.", flush=True)
    while relay.clients and signals.empty():
        await asyncio.sleep(0.05)
    for client in tuple(relay.clients):
        client.transport.abort()
    await asyncio.sleep(0)
    at_end()
