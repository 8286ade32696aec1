"""`meshtrace monitor`"""

from __future__ import annotations

import argparse
import os
import signal
import threading

from meshtrace import settings
from meshtrace.cli import first_ceiling
from meshtrace.discovery.ports import addresses_of
from meshtrace.errors import InputError
from meshtrace.export.http_server import HttpServer
from meshtrace.export.wsgi import is_loopback
from meshtrace.server.monitor import Monitor

DEFAULT_PORT = 9465


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="address to listen on; beyond loopback it needs MESHTRACE_MONITOR_TOKEN",
    )
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s")
    parser.add_argument(
        "--engine",
        action="append",
        default=[],
        metavar="URL",
        help="an engine on this host whose process cannot be seen from here; may be repeated",
    )
    first_ceiling.configure(parser)


def listening_addresses(arguments: argparse.Namespace) -> set[str]:
    if not (addresses := addresses_of(arguments.host)):
        raise InputError(f"--host {arguments.host!r} is not an address, and does not resolve to one")
    if not 1 <= arguments.port <= 65535:
        raise settings.SettingError("--port", "a port number from 1 to 65535", arguments.port)
    return addresses


def run(arguments: argparse.Namespace) -> int:
    host, port = arguments.host, arguments.port
    token = settings.monitor_token(os.environ)
    addresses = listening_addresses(arguments)
    if not token and not all(map(is_loopback, addresses)):
        raise InputError(
            f"listening on {host} needs a token. Set MESHTRACE_MONITOR_TOKEN, here and in each app, "
            "to a secret such as `openssl rand -hex 16` gives."
        )

    engines = [settings.http_url("--engine", url) for url in arguments.engine]
    monitor = Monitor(engines, token, settings.DEFAULT_SAMPLE_INTERVAL_S, settings.engine_keys(os.environ))
    first_ceiling.take(arguments)
    monitor.start()
    try:
        server = HttpServer(host, port, monitor, token)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    watched = ", ".join(f"{engine.engine} on port {engine.port}" for engine in monitor.engines)
    print(f"Listening on {host}:{port}. Engines: {watched or 'none yet'}.", flush=True)

    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    try:
        monitor.watch(stopped)
    finally:
        server.stop()
    return 0
