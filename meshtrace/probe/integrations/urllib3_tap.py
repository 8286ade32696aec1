"""urllib3 waits for its pool and connects before http.client hears of a request, so a call begins here."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from meshtrace import faults
from meshtrace.probe.http_calls import HttpCall
from meshtrace.probe.integrations import http_client_tap, wire
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument

# The attempt that is about to ask its pool for a connection, and whether it has its body.
_attempt: ContextVar[tuple[HttpCall, bool] | None] = ContextVar("meshtrace-attempt", default=None)


def install_pools(pools: Any, patches: Patches) -> None:
    patches.wrap(pools.HTTPConnectionPool, "urlopen", _open)
    patches.wrap(pools.HTTPConnectionPool, "_get_conn", _get_connection)


def install_connections(connections: Any, patches: Patches) -> None:
    patches.wrap(connections.HTTPConnection, "_new_conn", http_client_tap.connect)
    patches.wrap(connections.HTTPSConnection, "connect", http_client_tap.connect_securely)


def _open(wrapped: Any, pool: Any, args: Args, kwargs: Kwargs) -> Any:
    """It calls itself for each retry and each redirect."""
    method = argument(args, kwargs, 0, "method")
    if not wire.may_trace(method):
        return wrapped(*args, **kwargs)
    body = argument(args, kwargs, 2, "body")
    call = _start(pool, method, argument(args, kwargs, 1, "url"), body)
    if call is None:
        return wrapped(*args, **kwargs)
    _attempt.set((call, isinstance(body, bytes)))
    try:
        response = wrapped(*args, **kwargs)
    except BaseException as error:
        call.close(error)
        raise
    finally:
        _attempt.set(None)
    if call.status is None and not call.end_ns:  # Its connection is not http.client's.
        call.discard()
    return response


@faults.guarded
def _start(pool: Any, method: str, target: str, body: object) -> HttpCall | None:
    return http_client_tap.start(method, pool.scheme, pool.host, pool.port, target, body)


def _get_connection(wrapped: Any, pool: Any, args: Args, kwargs: Kwargs) -> Any:
    if (attempt := _attempt.get()) is None:
        return wrapped(*args, **kwargs)
    _attempt.set(None)
    call, has_body = attempt
    if _is_exhausted(pool):
        call.begin("connection_pool")
    connection = wrapped(*args, **kwargs)
    call.begin(None)
    http_client_tap.hand_over(connection, call, has_body)
    return connection


@faults.guarded
def _is_exhausted(pool: Any) -> bool:
    return bool(pool.block and pool.pool is not None and pool.pool.empty())
