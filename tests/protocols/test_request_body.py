import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.protocols import prompt_parts
from meshtrace.protocols.request_body import DigestCache, model_in, read_request_body
from meshtrace.protocols.routes import ROUTES
from meshtrace.records.wire import ends_of

CHAT = ROUTES["/chat/completions"]
TOOL_USE = {"role": "assistant", "content": [{"type": "tool_use", "input": {"id": 1, "model": "SECRET"}}]}
LONG = {"role": "user", "content": "Go on. " * 1000}
KEYS = st.sampled_from(["model", "messages", 'a"model', "input"])
NESTED = st.recursive(
    st.sampled_from(["SECRET", '","model":"SECRET"}', 1, None, "é" * 1500]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(
    st.dictionaries(KEYS.filter("model".__ne__), NESTED),
    st.integers(0, 3),
    st.sampled_from([None, 1]),
    st.data(),
)
def test_only_the_top_level_model_is_a_name_wherever_a_body_is_cut(others, place, indent, data):
    members = list(others.items())
    members.insert(place, ("model", "smol"))
    body = json.dumps(dict(members), indent=indent, ensure_ascii=False).encode()
    assert model_in(body) == "smol"
    closings = [at + 1 for at, byte in enumerate(body) if byte in b'}"']
    start = body[: data.draw(st.sampled_from(closings))]
    for cut in (start, ends_of(start), ends_of(body)):
        assert {model_in(cut), read_request_body(CHAT, cut).model} <= {"smol", None}


@pytest.mark.parametrize(
    ("asked", "model"),
    [
        ({"stream": True, "metadata": {"model": "SECRET"}, "model": "smol", "messages": [LONG]}, "smol"),
        ({"messages": [TOOL_USE, LONG], "model": "smol"}, None),
        ({"messages": [LONG, TOOL_USE]}, None),
    ],
)
def test_a_body_that_is_too_large_names_its_model_only_at_its_start(asked, model):
    assert read_request_body(CHAT, ends_of(json.dumps(asked).encode())).model == model


def test_a_name_is_a_model_s_only_in_a_pull():
    body = b'{"name": "smol", "messages": []}'
    assert read_request_body(ROUTES["/api/pull"], body).model == "smol"
    assert read_request_body(CHAT, body).model is None


@pytest.mark.parametrize("odd", [b'"\\ud800"', b'"\\udc00 a"', b"NaN", b"1e400", b"1" * 40])
def test_json_that_only_a_lenient_parser_takes_is_read(odd):
    body = b'{"messages": [{"content": "a b"}, {"content": %s}], "model": "smol", "n": 2}' % odd
    found = read_request_body(CHAT, body)
    assert (found.model, found.choices) == ("smol", 2) and found.words >= 2


def test_words_are_counted_whatever_the_spacing():
    body = json.dumps({"messages": [{"content": "  one\n\n    two\tthré four "}]}).encode()
    assert read_request_body(CHAT, body).words == 4


def test_each_part_of_a_conversation_is_parsed_once_and_the_result_is_the_same(monkeypatch):
    turns = [
        {"role": "assistant" if at % 2 else "tool", "content": f"Line {at}, é. " * 100} for at in range(40)
    ]
    system = {"role": "system", "content": "Be brief. " * 200}
    bodies = [
        json.dumps({"messages": [system, *turns[max(end - 20, 0) : end]], "tools": [{"name": "t"}]}).encode()
        for end in range(1, 41)
    ]
    expected = [read_request_body(CHAT, body) for body in bodies]
    known, parsed, parse = DigestCache(), [], prompt_parts.parse_value
    monkeypatch.setattr(prompt_parts, "parse_value", lambda data: parsed.append(bytes(data)) or parse(data))
    assert [read_request_body(CHAT, body, known) for body in bodies] == expected
    assert len(parsed) == len(set(parsed)) == 42
    assert [one.carries_a_tool_result for one in expected[:2]] == [True, False]


@pytest.mark.parametrize(
    "asked",
    [
        {"prompt": "What is it?", "images": ["AAAA", "BBBB"]},
        {"messages": [{"content": "What is it?", "images": ["AAAA", "BBBB"]}]},
        {"messages": [{"content": [{"type": "image_url", "image_url": {"url": "a"}}]}] * 2},
        {"input": [{"content": [{"type": "input_image", "image_url": "a"}] * 2}]},
        {"messages": [{"content": [{"type": "tool_result", "content": [{"type": "image"}] * 2}]}]},
    ],
)
def test_images_are_counted_in_each_protocol(asked):
    assert read_request_body(ROUTES["/api/chat"], json.dumps({"model": "m", **asked}).encode()).images == 2
