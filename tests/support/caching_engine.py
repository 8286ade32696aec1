"""An engine with a chat template and a prefix cache, as plain data. A word is a token."""

import json
import random
import string
from collections import deque
from itertools import takewhile
from operator import eq

from meshtrace.records.model import ModelFacts
from tests.support.exchanges import Client, whole
from tests.support.scenes import Host, judge

TOKENS_PER_S = 400
_random = random.Random(0)
_WORDS = ["".join(_random.choices(string.ascii_lowercase, k=_random.randint(2, 7))) for _ in range(3000)]


def prose(words):
    lengths = [_random.randint(5, 19) for _ in range(max(words // 12, 1))]
    return " ".join(" ".join(_random.choices(_WORDS, k=length)) + "." for length in lengths)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


class CachingEngine:
    """Like llama-server where it `counts` its cached tokens, and like Ollama otherwise."""

    def __init__(self, counts=True, prompts=100, block=1, context=None, client=None, url="http://engine"):
        self.client, self.url = client or Client(), url
        self.counts, self.block, self.context = counts, block, context
        self.held = deque(maxlen=prompts)
        self.facts = ModelFacts(270_000_000, cache_block_tokens=block, context_tokens=context)
        self.settings = {}

    def ask(self, messages, tools=(), **more):
        """Gives the call's record. `answer` is then the model's message."""
        tokens = self._render(messages, tools)
        while self.context and len(tokens) > self.context:
            messages = [messages[0], *messages[2:]]
            tokens = self._render(messages, tools)
        hit = max((sum(takewhile(bool, map(eq, tokens, one))) for one in self.held), default=0)
        self.hit = hit = min(hit, len(tokens) - 1) // self.block * self.block
        self.answer = said("assistant", prose(24))
        steps, self.prefill_s = len(self.answer["content"].split()), (len(tokens) - hit) / TOKENS_PER_S
        self.held.append(tokens + self.answer["content"].split())
        return self._reply(tokens, steps, more)

    def chat(self, history, words=200):
        """One more turn."""
        history.append(said("user", prose(words)))
        call = self.ask(history)
        history.append(self.answer)
        return call

    def diagnosis(self):
        """Of the last call's prefill."""
        names = ("engine", "protocol", "input_tokens", "cached_tokens", "reuse", "context_tokens", "options")
        facts = ModelFacts(270_000_000, settings=self.settings, cache_block_tokens=self.block)
        call = {name: getattr(self.call, name) for name in names}
        return judge("prefill", self.prefill_s, facts, Host(2, accelerated=False), **call)

    def _render(self, messages, tools):
        self.asked = getattr(self, "asked", None) or {"messages": messages, "tools": tools}
        last_question = max(at for at, one in enumerate(messages) if one["role"] == "user")
        tokens = []
        for at, one in enumerate(messages):
            reasoning = one.get("reasoning_content", "") if at > last_question else ""
            tokens += [one["role"], *reasoning.split(), *one.get("images", []) * 500, *one["content"].split()]
            tokens += json.dumps(tools).split() if tools and not at else []
        return [*tokens, "assistant"]

    def _reply(self, tokens, steps, more):
        asked, self.asked, decode_s = self.asked | more, None, steps / 50
        if self.counts:
            timings = {"cache_n": self.hit, "prompt_n": len(tokens) - self.hit, "predicted_n": steps}
            timings |= {"prompt_ms": 1e3 * self.prefill_s, "predicted_ms": 1e3 * decode_s}
            reply, path = whole(len(tokens), steps, self.answer, timings=timings), "/v1/chat/completions"
        else:
            seconds = {"prompt_eval": self.prefill_s, "eval": decode_s, "total": self.prefill_s + decode_s}
            frame = {f"{name}_duration": round(1e9 * value) for name, value in seconds.items()}
            frame |= {"done": True, "prompt_eval_count": len(tokens), "eval_count": steps}
            reply, path = json.dumps({"message": self.answer, **frame}).encode(), "/api/chat"
            asked |= {"options": {"num_ctx": self.context}} if self.context else {}
        self.call = self.client.call(
            reply, self.prefill_s + decode_s, asked=asked, path=path, endpoint=self.url, facts=self.facts
        ).call
        return self.call
