"""Where the prompt cache of real llama-server and real Ollama broke."""

import json
import random

import pytest

from tests.support import real_engines
from tests.support.real_engines import http
from tests.support.traced import calls

WORDS = [
    "bank",
    "river",
    "money",
    "house",
    "green",
    "open",
    "small",
    "table",
    "paper",
    "road",
    "night",
    "work",
]
_draw = random.Random(0)


def text(words):
    return " ".join(" ".join(_draw.choices(WORDS, k=10)) + "." for _ in range(words // 10))


def turn(server, history, words=100, sent=lambda history: history, path="/v1/chat/completions", **options):
    history.append({"role": "user", "content": text(words)})
    body = {"model": "smol", "messages": sent(history), "stream": False, "max_tokens": 3}
    reply = json.loads(http(server.url + path, body | {"options": {"num_predict": 3, **options}}))
    history.append(reply.get("choices", [reply])[0]["message"])


def miss(entry):
    """The call's counts, the verdict's words for the miss, and its actions by their ids."""
    diagnosis = entry["diagnosis"]
    (part,) = (one for one in diagnosis["breakdown"] if one["cause"] == "prefix_cache_miss")
    return calls(entry)[0]["call"]["cache"], part["detail"], {one["id"]: one for one in diagnosis["actions"]}


@pytest.fixture(scope="module")
def forgetful():
    with real_engines.llama_server("--cache-ram", "0") as server:
        yield server


def test_five_conversations_push_each_other_out_of_llama_server(forgetful, traced):
    chats = [[] for _ in range(5)]
    for words in (150, 10):
        for chat in chats:
            turn(forgetful, chat, words)
    for entry in traced.all()[5:]:
        cache, detail, actions = miss(entry)
        assert cache["reason"] == "evicted" and "4 other conversations pushed them out" in detail
        assert actions["prefix_cache"]["setting"]["name"] == "--cache-ram"


def test_a_clock_and_a_sliding_window_on_llama_server(forgetful, traced):
    rules, chat = text(150), []
    for minute in (9, 10):
        system = {"role": "system", "content": f"You help savers. The time is 8:{minute}. {rules}"}
        turn(forgetful, chat, 10, lambda history, system=system: [system, *history])
    chat = []
    for words in (30, 150, 10):
        turn(forgetful, chat, words, lambda history: history[-3:])
    _, clock, _, healthy, window = traced.all()
    assert "digits changed in the system prompt, at about character 29" in miss(clock)[1]
    assert calls(healthy)[0]["call"]["cache"]["miss_tokens"] == 0
    assert "earlier turns were dropped from message 1 on" in miss(window)[1]


def test_a_history_that_outgrows_ollama_s_context(ollama, traced):
    chat = []
    for _ in range(7):
        turn(ollama, chat, 40, path="/api/chat", num_ctx=256)
    cut = [one for one in traced.all() if calls(one)[0]["call"]["reuse"].get("sent_tokens")]
    _, detail, actions = miss(cut[-1])
    change = actions["context"]["setting"]
    assert "to fit its context" in detail and change["name"] == "num_ctx" and int(change["proposed"]) > 400


def test_two_chats_on_ollama_get_no_setting_that_it_ignores(ollama, traced):
    chats = [[], []]
    for words in (200, 10):
        for chat in chats:
            turn(ollama, chat, words, path="/api/chat", num_ctx=512)
    _, detail, actions = miss(traced.all()[-1])
    assert "1 other conversation pushed" in detail and not actions["prefix_cache"].get("setting")
