"""http.client, and with it urllib, urllib3 and requests.

urllib3 bypasses the response's own read methods, so the tap sits beneath them all, on the socket's reader.
"""

from __future__ import annotations

from typing import Any

from meshtrace import faults
from meshtrace.probe import propagation
from meshtrace.probe.addresses import split_url
from meshtrace.probe.http_calls import HttpCall
from meshtrace.probe.integrations import wire
from meshtrace.probe.integrations.notes import Notes
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument
from meshtrace.records.wire import Framing


class _PendingRequest:
    """What a connection is doing, until the response's headers."""

    def __init__(self, call: HttpCall | None, *, has_body: bool = False, announced: bool = False) -> None:
        self.call = call
        self.has_body = has_body
        self.announced = announced  # By urllib3, ahead of its request line.
        # The target of a POST that only its body can show to be a model call.
        self.other_post: str | None = None
        self.head_sent = self.opening = self.securing = False


_pending: Notes[_PendingRequest] = Notes()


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
        scheme, host, port, target = split_url(target)
    return wire.start_call(method, scheme, host, port, target, body)


@faults.guarded
def hand_over(connection: Any, call: HttpCall, has_body: bool) -> None:
    _pending.set(connection, _PendingRequest(call, has_body=has_body, announced=True))


def _put_request(wrapped: Any, connection: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    method, pending = argument(args, kwargs, 0, "method"), _pending.get(connection)
    announced = pending is not None and pending.announced
    if announced or wire.may_trace(method):
        target = argument(args, kwargs, 1, "url") or ""
        if not announced:
            pending = _PendingRequest(_start(connection, method, target, None))
            _pending.set(connection, pending)
        assert pending
        pending.announced = False
        if method == "POST" and not pending.has_body and not wire.is_model_route(target):
            pending.other_post = target
    return result


@faults.guarded
def _start(connection: Any, method: str, target: str, body: object) -> HttpCall | None:
    scheme = "https" if connection.default_port == 443 else "http"
    if tunnel_host := getattr(connection, "_tunnel_host", None):
        return start(method, scheme, tunnel_host, connection._tunnel_port, target, body)
    return start(method, scheme, connection.host, connection.port, target, body)


def _end_headers(wrapped: Any, connection: Any, args: Args, kwargs: Kwargs) -> Any:
    """The body is known here, so a call that cannot connect still names its model."""
    pending = _pending.get(connection)
    body = argument(args, kwargs, 0, "message_body")
    awaits_a_body = pending and not (pending.has_body or pending.other_post)
    if pending and pending.call and awaits_a_body and isinstance(body, bytes):
        pending.has_body = True
        pending.call.sent(body)
    if pending and pending.call:
        _propagate(connection, pending.call)
    return wrapped(*args, **kwargs)


@faults.guarded
def _propagate(connection: Any, call: HttpCall) -> None:
    if not (lines := getattr(connection, "_buffer", None)):  # The app has sent no request line.
        return
    fields = (line.decode("latin-1").partition(":") for line in lines if line[:5].lower() == b"trace")
    headers = {name.lower(): value for name, _, value in fields}
    for name, value in (wire.add_trace_headers(call, headers) or {}).items():
        connection.putheader(name, value)
    propagation.note_sent(call, headers.get(propagation.TRACEPARENT))


def connect(wrapped: Any, connection: Any, args: Args, kwargs: Kwargs) -> Any:
    pending = _pending.get(connection)
    if pending is None or pending.call is None:
        return wrapped(*args, **kwargs)
    pending.call.begin("connect")
    result = _opening(connection, pending, wrapped, args, kwargs)
    pending.call.begin("tls" if pending.securing else "send")
    return result


def connect_securely(wrapped: Any, connection: Any, args: Args, kwargs: Kwargs) -> Any:
    pending = _pending.get(connection)
    if pending is None or pending.call is None:
        return wrapped(*args, **kwargs)
    pending.securing = True
    result = _opening(connection, pending, wrapped, args, kwargs)
    pending.call.begin("send")
    return result


def _opening(connection: Any, pending: _PendingRequest, step: Any, args: Args, kwargs: Kwargs) -> Any:
    """What is sent meanwhile is a tunnel's, and a close is the step's own."""
    was_opening, pending.opening = pending.opening, True
    try:
        return step(*args, **kwargs)
    except BaseException as error:
        _pending.pop(connection)
        if pending.call is not None:
            pending.call.close(error)
        raise
    finally:
        pending.opening = was_opening


def _send(wrapped: Any, connection: Any, args: Args, kwargs: Kwargs) -> Any:
    pending = _pending.get(connection)
    if pending is None or pending.opening:
        return wrapped(*args, **kwargs)
    data = argument(args, kwargs, 0, "data")
    if pending.other_post is not None and wire.asks_for_tokens(pending.other_post, data):
        if pending.call is not None:
            pending.call.discard()
        before = pending.call
        pending.call, pending.other_post = _start(connection, "POST", pending.other_post, data), None
        if before and pending.call:  # The head has gone out under its id.
            pending.call.span_id, pending.call.sent_span_id = before.span_id, before.sent_span_id
    elif pending.call is not None and pending.head_sent and not pending.has_body:
        pending.call.sent(data)
    pending.head_sent = True
    if pending.call is not None:
        pending.call.begin("send")
    return _opening(connection, pending, wrapped, args, kwargs)


def _close(wrapped: Any, connection: Any, args: Args, kwargs: Kwargs) -> Any:
    pending = _pending.get(connection)
    if pending is not None and not pending.opening:
        _pending.pop(connection)
        if pending.call is not None:
            pending.call.close()
    return wrapped(*args, **kwargs)


def _get_response(wrapped: Any, connection: Any, args: Args, kwargs: Kwargs) -> Any:
    pending = _pending.pop(connection)
    if pending is None or pending.call is None:
        return wrapped(*args, **kwargs)
    call, response_class = pending.call, connection.response_class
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
    call.responded(response.status, content_type, encoding, Framing(bool(response.chunked), response.length))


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
