"""Calls as plain data, with times of their own."""

import json
import uuid

from meshtrace.calls.analysis import analyse
from meshtrace.calls.exchange import Exchange, Surroundings
from meshtrace.calls.facts import read_facts
from meshtrace.calls.history import CallHistory
from meshtrace.calls.response import Response
from meshtrace.protocols import routes
from meshtrace.protocols.frames import TOKEN
from meshtrace.protocols.request_body import read_request_body
from meshtrace.records.hardware import ProcessReading
from meshtrace.records.model import ModelFacts
from meshtrace.records.wire import split_route
from meshtrace.units import to_ns
from tests.support.canned_engine import Answer

CHAT = "/v1/chat/completions"


def events(*frames):
    return b"".join(b"data: %s\n\n" % json.dumps(frame).encode() for frame in frames) + b"data: [DONE]\n\n"


def new_text(tokens):
    """Of four characters a token."""
    return "".join(f"{uuid.uuid4().hex[:31]}." for _ in range(tokens // 8))


def whole(input_tokens, output_tokens, message=None, usage=None, **more):
    choice = {"message": message or {"content": "word" * output_tokens}, "finish_reason": "stop"}
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens, **(usage or {})}
    return json.dumps({"choices": [choice], "usage": usage, **more}).encode()


def stream(deltas, usage=None, **more):
    """`deltas` may be a number of words."""
    deltas = [{"content": "word"}] * deltas if isinstance(deltas, int) else deltas
    last = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage, **more}
    return events(*({"choices": [{"delta": delta}]} for delta in deltas), last)


class Client:
    """Makes one call after another. Each call's times are in seconds from its own start."""

    def __init__(self, engine=None, slots=None):
        self.history, self.now_s = CallHistory(), 1000.0
        self.known = {"facts": ModelFacts(slots=slots)} | ({"engine": engine} if engine else {})

    def call(
        self,
        reply,
        end_s,
        first_s=None,
        asked=None,
        path=CHAT,
        peers_s=(),
        ahead=None,
        child_s=None,
        cores_before=None,
        read_s=None,
        endpoint="http://engine",
        **around,
    ):
        """`cores_before` is what the engine's process used just before the call. Without it, it is unseen."""
        self.now_s += 2

        def at(time_s):
            return to_ns(self.now_s + time_s)

        route, answer = routes.ROUTES[split_route(path)[1]], Answer(reply)
        response, pieces = Response(route, 200, answer.content_type), answer.pieces()
        if first_s is None:
            late_s = read_s or end_s
            response.add([at(0), at(late_s)], [at(end_s), at(late_s)], [b"", reply])
        else:
            arrivals = [at(time_s) for time_s in _paced(pieces, first_s, end_s)]
            response.add([at(0), *arrivals[:-1]], arrivals, pieces)
        if cores_before is not None:
            around["process"] = [
                (at(time_s), ProcessReading((1,), 50 + cores_before * time_s, accelerated=False))
                for time_s in (-0.35, -0.1)
            ]
        body = json.dumps({"model": "m", "messages": [], **(asked or {})}).encode()
        exchange = Exchange(
            route, endpoint, at(0), at(read_s or end_s), read_request_body(route, body), response
        )
        surroundings = Surroundings(
            newest_child_ns=None if child_s is None else at(child_s),
            callers_ahead=len(peers_s) if ahead is None else ahead,
            peer_ends_ns=[at(time_s) for time_s in peers_s],
            **self.known | around,
        )
        found = analyse(exchange, read_facts(exchange), self.history, surroundings)
        self.now_s += end_s
        return found


def _paced(pieces, first_s, end_s):
    with_tokens = [at for at, piece in enumerate(pieces) if TOKEN.search(piece) and b'.done"' not in piece]
    first, last = with_tokens[0], with_tokens[-1]
    shares = (min(max((at - first) / max(last - first, 1), 0), 1) for at in range(len(pieces)))
    return [first_s + share * (end_s - first_s) for share in shares]


def stages(analysed):
    return {phase: round((end - start) / 1e9, 2) for phase, start, end in analysed.layout.stages}
