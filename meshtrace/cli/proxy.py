"""`meshtrace proxy`"""

from __future__ import annotations

import argparse
import os
import ssl
import threading
from dataclasses import replace
from urllib.parse import urlsplit

from meshtrace import probe, settings
from meshtrace.cli import first_ceiling
from meshtrace.cli.monitor import listening_addresses
from meshtrace.discovery import ports
from meshtrace.errors import InputError
from meshtrace.export.wsgi import is_loopback
from meshtrace.probe import lifecycle
from meshtrace.probe.recorder import Recorder
from meshtrace.server.monitor import Monitor


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("upstream", metavar="UPSTREAM", help="the engine, such as http://127.0.0.1:11434")
    add("--host", default="127.0.0.1", help="address to listen on; default: %(default)s")
    add("--port", type=int, default=settings.PROXY_PORT, help="default: %(default)s")
    add("--service-name", metavar="NAME", help="default: OTEL_SERVICE_NAME, or meshtrace-proxy")
    add("--journal", metavar="FILE")
    add("--bundle", metavar="NAME")
    add("--console", action="store_const", const=True, help="print each verdict, also beside another output")
    for option, default_s, meaning in (
        ("--gap", 5, "the request of a trace ends after this long with no call"),
        ("--tool-wait", 60, "how long a request waits for a tool's result"),
    ):
        add(
            option,
            type=_seconds,
            default=default_s,
            metavar="SECONDS",
            help=f"{meaning}; default: {default_s}",
        )
    first_ceiling.configure(parser)


def _seconds(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= 3000):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 3000")
    return float(text)


def run(arguments: argparse.Namespace) -> int:
    try:
        from meshtrace.server.proxy import exchange, grouping, observer, relay, routes, serving
    except ImportError as error:
        raise InputError("it needs the extra `proxy`: pip install 'meshtrace[proxy]'") from error
    origin = _origin(arguments.upstream)
    scheme, host, port = urlsplit(origin).scheme, urlsplit(origin).hostname or "", urlsplit(origin).port or 0
    addresses, upstream_addresses = listening_addresses(arguments), ports.addresses_of(host)
    upstream_is_here = ports.is_this_host(upstream_addresses)
    if port == arguments.port and upstream_is_here and addresses & {"0.0.0.0", "::", *upstream_addresses}:
        raise InputError(f"UPSTREAM is the proxy's own address. Give --port another number than {port}.")
    token = settings.monitor_token(os.environ)
    is_open = not all(map(is_loopback, addresses))
    try:
        listeners = serving.listen(addresses, arguments.port)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on {arguments.host}:{arguments.port}: {reason}") from error

    first_ceiling.take(arguments)
    groups = grouping.Groups(_start_tracing(arguments), arguments.gap, arguments.tool_wait)
    monitor = Monitor(
        [origin] * upstream_is_here,
        token,
        settings.DEFAULT_SAMPLE_INTERVAL_S,
        settings.engine_keys(os.environ),
        only_named=True,
    )
    monitor.start()
    stopped = threading.Event()
    threading.Thread(target=monitor.watch, args=(stopped,), name="meshtrace-monitor", daemon=True).start()

    # Ollama on loopback refuses a foreign Host, against DNS rebinding. That check is kept while the proxy is
    # on loopback too. Beyond it, clients use the host's DNS name. An upstream elsewhere may route by Host.
    keeps_host = upstream_is_here and scheme == "http" and not is_open
    host_header = None if keeps_host else urlsplit(origin).netloc.encode("idna")
    tls = ssl.create_default_context() if scheme == "https" else None
    proxy_relay: relay.Relay = relay.Relay(
        exchange.Upstream(host, port, tls, host_header),
        observer.Observers(groups, host, origin).for_request,
        routes.OwnRoutes(
            groups,
            lambda: proxy_relay.wait_until_drained(),
            monitor,
            lifecycle.pages,
            token,
            None if is_open else arguments.host,
        ),
    )
    greeting = f"Listening on {arguments.host}:{arguments.port}, and passing calls to {origin}."
    if is_open and not token:
        greeting += " Its own metrics and readings stay closed until MESHTRACE_MONITOR_TOKEN is set."
    try:
        serving.serve(proxy_relay, listeners, greeting, groups.end_all)
    finally:
        stopped.set()
    return 0


def _start_tracing(arguments: argparse.Namespace) -> Recorder:
    """It stops at exit."""
    name = arguments.service_name or os.environ.get("OTEL_SERVICE_NAME") or "meshtrace-proxy"
    outputs = {key: getattr(arguments, key) for key in ("journal", "console", "bundle")}
    resolved = settings.resolve(service_name=name, instrument=False, **outputs)
    lifecycle.start(replace(resolved, stacks=False, memory_counters=True))
    assert probe.active
    return probe.active


def _origin(upstream: str) -> str:
    url = urlsplit(settings.http_url("UPSTREAM", upstream if "://" in upstream else f"http://{upstream}"))
    if url.path or url.query or url.username:
        raise InputError(
            "UPSTREAM is only a scheme, a host and a port, such as http://127.0.0.1:8000. "
            "Clients give the path, such as /v1, and their credentials themselves."
        )
    return f"{url.scheme}://{url.netloc}" + ("" if url.port else ":443" if url.scheme == "https" else ":80")
