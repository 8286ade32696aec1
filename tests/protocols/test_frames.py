import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.protocols.frames import Frames
from meshtrace.protocols.routes import ROUTES
from meshtrace.records.wire import split_route

DELTAS = {
    "reasoning": {"reasoning_content": "Hm " * 20},
    "text": {"content": "error"},
    "tool": {"tool_calls": [{"function": {"name": "search"}}]},
    "arguments": {"tool_calls": [{"function": {"arguments": "{}"}}]},
}


def line(frame, events):
    return (b"data: %s\n\n" if events else b"%s\n") % json.dumps(frame).encode()


def seen(frames):
    reply, _ = frames.finish()
    counts = frames.count, frames.token_frames, frames.reasoning_frames
    return reply, counts, frames.first_token_ns, frames.first_text_ns, frames.last_token_ns, frames.tools


@given(st.tuples(*[st.sampled_from([0, 1, 60])] * 3), st.booleans(), st.booleans(), st.integers(1, 400))
def test_counting_frames_in_bulk_gives_what_reading_each_does(lengths, events, fails, read_bytes):
    reasoning, text, arguments = lengths
    kinds = (
        ["reasoning"] * reasoning + ["text"] * text + ["tool"] * bool(arguments) + ["arguments"] * arguments
    )
    sent = [{"choices": [{"delta": DELTAS[kind]}]} for kind in kinds]
    sent[len(sent) // 2 : len(sent) // 2] = [{"error": "no memory"}] * fails
    body = b"".join(line(one, events) for one in [*sent, {"choices": [{"finish_reason": "stop"}]}])
    reads = [body[at : at + read_bytes] for at in range(0, len(body), read_bytes)]
    in_bulk, one_by_one = (Frames(ROUTES["/chat/completions"], "") for _ in range(2))
    in_bulk.feed_reads(reads, range(1, len(reads) + 1))
    for at_ns, data in enumerate(reads, 1):
        one_by_one.feed(data, at_ns)
    assert seen(in_bulk) == seen(one_by_one)
    assert in_bulk.reasoning_frames == reasoning


@pytest.mark.parametrize(
    ("path", "frame"),
    [
        ("/v1/chat/completions", {"choices": [{"finish_reason": "Dear Alice"}]}),
        ("/api/chat", {"done": True, "done_reason": "Dear Alice"}),
        ("/v1/messages", {"stop_reason": "Dear Alice"}),
    ],
)
def test_a_finish_reason_that_no_protocol_has_is_not_kept(path, frame):
    frames = Frames(ROUTES[split_route(path)[1]], "")
    frames.feed(json.dumps(frame).encode(), 1)
    reply, _ = frames.finish()
    assert (reply.complete, reply.finish_reason) == (True, "other")
