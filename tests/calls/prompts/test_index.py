import json
import pickle
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace import limits
from meshtrace.calls.prompts.index import IndexedPrompt, ModelPrompts, match
from meshtrace.calls.prompts.reuse import PromptComparer, PromptHistory, SentPrompt
from meshtrace.protocols import pieces, prompt_parts
from meshtrace.protocols.prompt_parts import DigestCache
from meshtrace.protocols.reply import Reply
from meshtrace.protocols.request_body import read_request_body
from meshtrace.protocols.routes import ROUTES
from tests.support.caching_engine import prose, said

RULES, QUESTION, RESULT = prose(400), prose(30), prose(400)
TOOLS = [{"name": "read", "description": prose(300)}]


class Sender:
    def __init__(self, suffix="/api/chat"):
        self.digests, self.route, self.now_ns = DigestCache(), ROUTES[suffix], 0
        self.comparer, self.known = PromptComparer(self.digests), PromptHistory()

    def send(self, **asked):
        self.now_ns += 2
        body = read_request_body(self.route, json.dumps({"model": "m", **asked}).encode(), self.digests)
        sent = SentPrompt(body.prompt, self.now_ns, self.now_ns + 1, Reply())
        return self.comparer.compare(("engine", "m"), self.known, sent)


def blocks(text, kind="text", **more):
    return [{"type": kind, "text": text, **more}]


def chat(system):
    call = said("assistant", None, tool_calls=[{"id": system[:9], "function": {"name": "read"}}])
    return {
        "tools": TOOLS,
        "messages": [said("system", system), said("user", QUESTION), call, said("tool", RESULT)],
    }


def messages(system):
    call = said("assistant", [{"type": "tool_use", "name": "read", "input": {}}])
    result = said("user", [{"type": "tool_result", "content": blocks(RESULT, cache_control=system[:9])}])
    return {"system": blocks(system), "tools": TOOLS, "messages": [said("user", QUESTION), call, result]}


def responses(system):
    call, result = (
        {"type": "function_call", "name": "read"},
        {"type": "function_call_output", "output": RESULT},
    )
    return {"instructions": system, "input": [said("user", blocks(QUESTION, "input_text")), call, result]}


@pytest.mark.parametrize(
    ("suffix", "ask", "place"),
    [
        ("/chat/completions", chat, "system"),
        ("/api/chat", chat, "system"),
        ("/v1/messages", messages, "system"),
        ("/responses", responses, "system"),
        ("/api/generate", lambda system: {"system": system, "prompt": RESULT}, "system"),
        ("/completion", lambda system: {"prompt": system + RESULT}, "prompt"),
    ],
)
def test_a_clock_is_found_in_each_protocol(suffix, ask, place):
    sender = Sender(suffix)
    *_, changed, same = (sender.send(**ask(f"It is {hour} o'clock. {RULES}")) for hour in (9, 10, 10))
    assert (changed.broken.reason, changed.broken.place, changed.broken.character) == ("digits", place, 6)
    assert changed.prefix_share == 0 and changed.repeated_share > 0.95
    assert (same.prefix_share, same.broken) == (1, None)


def test_a_plain_prompt_that_grows_and_then_slides_is_one_conversation():
    sender, lines = Sender("/completion"), [prose(120) + "\n" for _ in range(8)]
    found = [sender.send(prompt=RULES + "".join(lines[max(end - 6, 0) : end])) for end in range(1, 9)]
    assert [one.broken and one.broken.reason for one in found] == [None] * 6 + ["dropped"] * 2
    assert {one.conversation for one in found} == {1}


def test_a_change_at_the_end_of_300_000_tokens_is_seen():
    sender, history = Sender(), [said("user", prose(100_000)), said("assistant", prose(130_000))]
    *_, found = (sender.send(messages=[*history, said("user", f"At {hour}. {RULES}")]) for hour in (1, 2))
    assert (found.broken.message, found.broken.reason) == (3, "digits")


def test_a_prompt_whose_earlier_turns_the_engine_holds_is_not_compared():
    assert Sender("/responses").send(**responses(RULES), previous_response_id="resp_1") is None


def test_what_the_index_holds_is_digested_once_and_has_no_text(monkeypatch):
    monkeypatch.setattr(prompt_parts, "_RECENT_BYTES", 0)
    sender, chats = Sender(), [[said("system", RULES), said("user", prose(100))] for _ in range(50)]
    for one in chats:
        sender.send(messages=one)
    monkeypatch.setattr(pieces, "cut", None)
    assert {sender.send(messages=one).prefix_share for one in chats} == {1}
    assert len(sender.digests.indexed) == 51
    assert RULES[:20].encode() not in pickle.dumps((sender.digests.indexed, sender.comparer._index.models))


@pytest.mark.parametrize(("limit", "value"), [("PROMPT_INDEX_BYTES", 200_000), ("INDEXED_PROMPTS", 50)])
def test_the_oldest_prompts_are_forgotten(monkeypatch, limit, value):
    monkeypatch.setattr(limits, "PROMPT_INDEX_BYTES", 1_000_000)
    monkeypatch.setattr(limits, limit, value)
    sender, prompts = Sender(), [[said("user", prose(100))] for _ in range(300)]
    for one in prompts:
        sender.send(messages=one)
    assert 40 < len(sender.digests.indexed) < 70
    assert [sender.send(messages=prompts[at]).prefix_share for at in (-30, 0)] == [1, 0]


TEXTS = st.lists(st.sampled_from([RULES[:90] + ".", QUESTION, "At 1. ", "At 2. ", "Go on", ""]), max_size=4)
MESSAGES = st.builds(said, st.sampled_from(["system", "user", "assistant", "tool"]), TEXTS.map("".join))
PROMPTS = st.lists(st.lists(MESSAGES, min_size=1, max_size=6), min_size=2, max_size=8)


@given(PROMPTS)
def test_the_longest_prefix_is_that_of_a_search_through_all(prompts):
    entries = [
        IndexedPrompt(tuple(map(prompt_parts.read_message, one)), at + 1, 0) for at, one in enumerate(prompts)
    ]
    held = ModelPrompts()
    for entry in entries[1:]:
        held.add(entry)
    assert held.longest_prefix(entries[0]).chars == max(match(entries[0], one).chars for one in entries[1:])


@given(PROMPTS)
def test_any_prompts_give_shares(prompts):
    sender = Sender()
    for one in prompts + [first + second for first, second in pairwise(prompts)]:
        found = sender.send(messages=one)
        assert 0 <= found.prefix_share <= 1 and 0 <= found.repeated_share <= 1


@given(st.text(), st.integers(1, 300))
def test_pieces_cover_any_text(text, times):
    assert pieces.chars(pieces.cut(text * times)) == len(text) * times
