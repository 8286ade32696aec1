"""`meshtrace proxy`"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import importlib
import ipaddress
import os
import signal
import ssl
import threading
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import meshtrace
from meshtrace import faults, settings, tracing, units
from meshtrace.cli import first_ceiling
from meshtrace.cli.errors import CommandError
from meshtrace.discovery import ports
from meshtrace.runtime.lifecycle import pages
from meshtrace.server.monitor import Monitor

if TYPE_CHECKING:
    from meshtrace.server.proxy.grouping import Groups
    from meshtrace.server.proxy.relay import Relay


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("upstream", metavar="UPSTREAM", help="the engine, such as http://127.0.0.1:11434")
    add("--host", default="127.0.0.1", help="address to listen on; default: %(default)s")
    add("--port", type=int, default=settings.PROXY_PORT, help="default: %(default)s")
    add("--service-name", metavar="NAME", help="default: OTEL_SERVICE_NAME, or meshtrace-proxy")
    add("--journal", metavar="FILE")
    add("--bundle", metavar="NAME")
    add("--console", action="store_const", const=True, help="print each verdict, also beside another output")
    seconds: dict[str, Any] = {"type": _seconds, "metavar": "SECONDS"}
    add(
        "--gap",
        default=5,
        help="a trace's or a session's request ends after this long with no call; default: 5",
        **seconds,
    )
    add(
        "--tool-wait", default=60, help="how long a request waits for a tool's result; default: 60", **seconds
    )
    first_ceiling.configure(parser)


def _seconds(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= 3000):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 3000")
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    try:
        from meshtrace.server.proxy import grouping, observer, relay, routes
    except ImportError as error:
        raise CommandError("it needs the extra `proxy`: pip install 'meshtrace[proxy]'") from error
    origin = _origin(arguments.upstream)
    scheme, host, port = urlsplit(origin).scheme, urlsplit(origin).hostname or "", urlsplit(origin).port or 0
    addresses = ports.addresses_of(arguments.host)
    if not addresses:
        raise CommandError(f"--host {arguments.host!r} is not an address, and does not resolve to one")
    if not 1 <= arguments.port <= 65535:
        raise settings.SettingError("--port", "a port number from 1 to 65535", arguments.port)
    upstream_is_here = ports.is_this_host(ports.addresses_of(host))
    if (
        port == arguments.port
        and upstream_is_here
        and not addresses.isdisjoint({"0.0.0.0", "::", *ports.addresses_of(host)})
    ):
        raise CommandError(f"UPSTREAM is the proxy's own address. Give --port another number than {port}.")
    token = settings.monitor_token(os.environ)
    is_open = not all(ipaddress.ip_address(address).is_loopback for address in addresses)

    first_ceiling.take(arguments)
    name = arguments.service_name or os.environ.get("OTEL_SERVICE_NAME") or "meshtrace-proxy"
    os.environ.pop("MESHTRACE_DISABLED", None)  # It is meant for apps.
    outputs = {key: getattr(arguments, key) for key in ("journal", "console", "bundle")}
    meshtrace.init(name, instrument=False, **outputs)
    assert tracing.active
    groups = grouping.Groups(tracing.active, arguments.gap, arguments.tool_wait)
    monitor = Monitor(
        [origin] * upstream_is_here,
        token,
        settings.DEFAULT_SAMPLE_INTERVAL_S,
        settings.engine_keys(os.environ),
    )
    monitor.start()
    stopped = threading.Event()
    threading.Thread(target=monitor.watch, args=(stopped,), name="meshtrace-monitor", daemon=True).start()

    # An engine on this host checks the client's Host, against DNS rebinding. Another host may route by it.
    host_header = None if upstream_is_here and scheme == "http" else urlsplit(origin).netloc.encode("idna")
    passing = relay.Relay(
        relay.Upstream(host, port, ssl.create_default_context() if scheme == "https" else None, host_header),
        faults.guarded(
            lambda head: observer.CallObserver(groups, head, host, origin) if head.method == "POST" else None
        ),
        routes.OwnRoutes(groups, monitor, pages(), token, is_open),
    )
    notice = " Its own metrics and readings stay closed until MESHTRACE_MONITOR_TOKEN is set." * (
        is_open and not token
    )
    _allow_many_connections()
    try:
        _runner().run(
            _serve(passing, groups, arguments.host, arguments.port, f"passing calls to {origin}.{notice}")
        )
    finally:
        stopped.set()
    return 0


def _origin(upstream: str) -> str:
    url = urlsplit(settings.http_url("UPSTREAM", upstream if "://" in upstream else f"http://{upstream}"))
    if url.path or url.query or url.username:
        raise CommandError(
            "UPSTREAM is only a scheme, a host and a port, such as http://127.0.0.1:8000. "
            "Clients give the path, such as /v1, and their credentials themselves."
        )
    return f"{url.scheme}://{url.netloc}" + ("" if url.port else ":443" if url.scheme == "https" else ":80")


def _runner() -> Any:
    try:
        return importlib.import_module("uvloop")
    except ImportError:  # It has no build for Windows.
        return asyncio


def _allow_many_connections() -> None:
    """Each stream takes two, and the usual limit is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


async def _serve(passing: Relay, groups: Groups, host: str, port: int, doing: str) -> None:
    from meshtrace.server.proxy.relay import Client

    loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()
    try:
        server = await loop.create_server(lambda: Client(passing), host, port, backlog=1024)
    except OSError as error:
        raise CommandError(f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from error
    for number in (signal.SIGTERM, signal.SIGINT):
        with contextlib.suppress(NotImplementedError):
            loop.add_signal_handler(number, signals.put_nowait, None)
    print(f"Listening on {host}:{port}, and {doing}", flush=True)
    await signals.get()
    server.close()
    passing.drain()
    await asyncio.sleep(0.01)
    if passing.clients:
        print(
            f"Waiting for {units.plural(len(passing.clients), 'open call')}. A second signal ends them.",
            flush=True,
        )
    while passing.clients and signals.empty():
        await asyncio.sleep(0.05)
    for client in tuple(passing.clients):
        client.transport.abort()
    await asyncio.sleep(0)
    groups.end_all()
