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
from meshtrace.tracing.calls import WireCall

_EXCHANGE = "_meshtrace_exchange"
_OTHER_POST = "_meshtrace_post"  # The target of a POST that only its body can show to be a model call.


class _Exchange:
    """Lives on a connection from the request line until the response's headers."""

    def __init__(self, call: WireCall, head_sent: bool) -> None:
        self.call = call
        self.head_sent = head_sent
        self.opening = False


def install(client: Any, patches: Patches) -> None:
    patches.wrap(client.HTTPConnection, "putrequest", _put_request)
    patches.wrap(client.HTTPConnection, "send", _send)
    patches.wrap(client.HTTPConnection, "getresponse", _get_response)
    patches.wrap(client.HTTPConnection, "close", _close)


def _put_request(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = wrapped(*args, **kwargs)
    vars(connection).pop(_OTHER_POST, None)
    method, target = argument(args, kwargs, 0, "method"), argument(args, kwargs, 1, "url") or ""
    if method == "POST" and wire.is_model_route(target):
        _start(connection, target)
    elif method == "POST":
        vars(connection)[_OTHER_POST] = target
    return result


@faults.guarded
def _start(connection: Any, target: str, head_sent: bool = False) -> None:
    scheme = "https" if connection.default_port == 443 else "http"
    if not target.startswith("/"):  # Through a proxy, the request line holds the whole URL.
        url = urlsplit(target)
        call = wire.start_call(url.scheme, url.hostname or "", url.port, url.path)
    elif tunnel_host := getattr(connection, "_tunnel_host", None):
        call = wire.start_call(scheme, tunnel_host, connection._tunnel_port, target)
    else:
        call = wire.start_call(scheme, connection.host, connection.port, target)
    if call is not None:
        setattr(connection, _EXCHANGE, _Exchange(call, head_sent))


def _send(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target = getattr(connection, _OTHER_POST, None)
    if target is not None and wire.asks_for_tokens(target, argument(args, kwargs, 0, "data")):
        del vars(connection)[_OTHER_POST]
        _start(connection, target, head_sent=True)
    exchange: _Exchange | None = getattr(connection, _EXCHANGE, None)
    if exchange is None or exchange.opening:  # The first send may connect, and a tunnel sends while it does.
        return wrapped(*args, **kwargs)
    exchange.opening = True
    try:
        result = wrapped(*args, **kwargs)
    except BaseException as error:
        vars(connection).pop(_EXCHANGE, None)
        exchange.call.close(error)
        raise
    finally:
        exchange.opening = False
    if exchange.head_sent:
        exchange.call.sent(argument(args, kwargs, 0, "data"))
    exchange.head_sent = True
    return result


def _close(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    exchange: _Exchange | None = getattr(connection, _EXCHANGE, None)
    if exchange is not None and not exchange.opening:
        vars(connection).pop(_EXCHANGE, None)
        exchange.call.close()
    return wrapped(*args, **kwargs)


def _get_response(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    vars(connection).pop(_OTHER_POST, None)
    exchange: _Exchange | None = vars(connection).pop(_EXCHANGE, None)
    if exchange is None:
        return wrapped(*args, **kwargs)
    call, response_class = exchange.call, connection.response_class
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
def _note_headers(call: WireCall, response: Any) -> None:
    content_type, encoding = (response.getheader(name, "") for name in ("content-type", "content-encoding"))
    call.responded(
        response.status, content_type, encoding, RawMessage(bool(response.chunked), response.length)
    )


@faults.guarded
def _tap_socket(response: Any, call: WireCall) -> None:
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
