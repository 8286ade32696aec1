"""http.client, and with it urllib, urllib3 and requests.

urllib3 bypasses the response's own read methods, so the tap sits beneath them all, on the socket's reader.
"""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from meshtrace import faults
from meshtrace.integrations import wire
from meshtrace.integrations.patches import Patches, argument
from meshtrace.protocols.body import RawMessage
from meshtrace.tracing.http_calls import HttpCall

_EXCHANGE = "_meshtrace_exchange"


class _Exchange:
    """Lives on a connection until the response's headers."""

    def __init__(self, call: HttpCall | None, *, has_body: bool = False, announced: bool = False) -> None:
        self.call = call
        self.has_body = has_body
        self.announced = announced  # By urllib3, ahead of its request line.
        self.other_post: str | None = (
            None  # The target of one that only its body can show to be a model call.
        )
        self.head_sent = self.opening = self.securing = False


def install(client: Any, patches: Patches) -> None:
    patches.wrap(client.HTTPConnection, "putrequest", _put_request)
    patches.wrap(client.HTTPConnection, "endheaders", _end_headers)
    patches.wrap(client.HTTPConnection, "connect", connect)
    patches.wrap(client.HTTPConnection, "send", _send)
    patches.wrap(client.HTTPConnection, "getresponse", _get_response)
    patches.wrap(client.HTTPConnection, "close", _close)
    if hasattr(client, "HTTPSConnection"):
        patches.wrap(client.HTTPSConnection, "connect", connect_securely)


def start(
    method: str, scheme: str, host: str, port: int | None, target: str, body: object
) -> HttpCall | None:
    if "://" in target.partition("?")[0] and not target.startswith("/"):  # As a proxy is asked.
        url = urlsplit(target)
        return wire.start_call(method, url.scheme, url.hostname or "", url.port, url.path, body)
    return wire.start_call(method, scheme, host, port, target, body)


@faults.guarded
def hand_over(connection: Any, call: HttpCall, has_body: bool) -> None:
    setattr(connection, _EXCHANGE, _Exchange(call, has_body=has_body, announced=True))


def _put_request(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = wrapped(*args, **kwargs)
    method, exchange = argument(args, kwargs, 0, "method"), vars(connection).get(_EXCHANGE)
    announced = exchange is not None and exchange.announced
    if announced or wire.may_trace(method):
        target = argument(args, kwargs, 1, "url") or ""
        if not announced:
            exchange = vars(connection)[_EXCHANGE] = _Exchange(_start(connection, method, target, None))
        assert exchange
        exchange.announced = False
        if method == "POST" and not exchange.has_body and not wire.is_model_route(target):
            exchange.other_post = target
    return result


@faults.guarded
def _start(connection: Any, method: str, target: str, body: object) -> HttpCall | None:
    scheme = "https" if connection.default_port == 443 else "http"
    if tunnel_host := getattr(connection, "_tunnel_host", None):
        return start(method, scheme, tunnel_host, connection._tunnel_port, target, body)
    return start(method, scheme, connection.host, connection.port, target, body)


def _end_headers(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The body is known here, so a call that cannot connect still names its model."""
    exchange: _Exchange | None = getattr(connection, _EXCHANGE, None)
    body = argument(args, kwargs, 0, "message_body")
    if (
        exchange
        and exchange.call
        and not (exchange.has_body or exchange.other_post)
        and isinstance(body, bytes)
    ):
        exchange.has_body = True
        exchange.call.sent(body)
    return wrapped(*args, **kwargs)


def connect(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    exchange: _Exchange | None = getattr(connection, _EXCHANGE, None)
    if exchange is None or exchange.call is None:
        return wrapped(*args, **kwargs)
    exchange.call.begin("connect")
    result = _opening(connection, exchange, wrapped, args, kwargs)
    exchange.call.begin("tls" if exchange.securing else "send")
    return result


def connect_securely(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    exchange: _Exchange | None = getattr(connection, _EXCHANGE, None)
    if exchange is None or exchange.call is None:
        return wrapped(*args, **kwargs)
    exchange.securing = True
    result = _opening(connection, exchange, wrapped, args, kwargs)
    exchange.call.begin("send")
    return result


def _opening(
    connection: Any, exchange: _Exchange, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What is sent meanwhile is a tunnel's, and a close is the step's own."""
    was_opening, exchange.opening = exchange.opening, True
    try:
        return step(*args, **kwargs)
    except BaseException as error:
        vars(connection).pop(_EXCHANGE, None)
        if exchange.call is not None:
            exchange.call.close(error)
        raise
    finally:
        exchange.opening = was_opening


def _send(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    exchange: _Exchange | None = getattr(connection, _EXCHANGE, None)
    if exchange is None or exchange.opening:
        return wrapped(*args, **kwargs)
    data = argument(args, kwargs, 0, "data")
    if exchange.other_post is not None and wire.asks_for_tokens(exchange.other_post, data):
        if exchange.call is not None:
            exchange.call.discard()
        exchange.call, exchange.other_post = _start(connection, "POST", exchange.other_post, data), None
    elif exchange.call is not None and exchange.head_sent and not exchange.has_body:
        exchange.call.sent(data)
    exchange.head_sent = True
    if exchange.call is not None:
        exchange.call.begin("send")
    return _opening(connection, exchange, wrapped, args, kwargs)


def _close(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    exchange: _Exchange | None = getattr(connection, _EXCHANGE, None)
    if exchange is not None and not exchange.opening:
        vars(connection).pop(_EXCHANGE, None)
        if exchange.call is not None:
            exchange.call.close()
    return wrapped(*args, **kwargs)


def _get_response(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    exchange: _Exchange | None = vars(connection).pop(_EXCHANGE, None)
    if exchange is None or exchange.call is None:
        return wrapped(*args, **kwargs)
    call, response_class = exchange.call, connection.response_class
    call.begin(None)
    own_class = vars(connection).get("response_class")

    def tapped_response(*args: Any, **kwargs: Any) -> Any:
        response = response_class(*args, **kwargs)
        _tap_socket(response, call)
        return response

    connection.response_class = tapped_response
    try:
        response = wrapped(*args, **kwargs)
    except BaseException as error:
        call.asking()
        call.close(error)
        raise
    finally:
        if own_class is None:
            del connection.response_class
        else:
            connection.response_class = own_class
    _note_headers(call, response)
    return response


@faults.guarded
def _note_headers(call: HttpCall, response: Any) -> None:
    content_type, encoding = (response.getheader(name, "") for name in ("content-type", "content-encoding"))
    call.responded(
        response.status, content_type, encoding, RawMessage(bool(response.chunked), response.length)
    )


@faults.guarded
def _tap_socket(response: Any, call: HttpCall) -> None:
    raw = getattr(response.fp, "raw", None)
    if not hasattr(raw, "__dict__") or raw is None:  # A mock's socket.
        return
    read_into, close = raw.readinto, raw.close

    def tapped_read_into(buffer: Any) -> Any:
        if call.status is not None:  # Until the headers are in, the app has been waiting all along.
            call.asking()
        try:
            count = read_into(buffer)
        except BaseException as error:
            call.asking()
            call.close(error)
            raise
        if count:
            call.received(bytes(buffer[:count]))
            if call.status is None:
                call.asking()
        elif count == 0 and call.status is not None:
            call.close(body_ended=True)
        return count

    def tapped_close() -> Any:
        vars(raw).pop("readinto", None)
        vars(raw).pop("close", None)
        if call.status is not None:  # Before that, `getresponse` is about to raise, and says why.
            call.close()
        return close()

    raw.readinto, raw.close = tapped_read_into, tapped_close
