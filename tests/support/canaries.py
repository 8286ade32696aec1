"""Seeded requests and replies, with a canary in every string but the names that may be recorded."""

import itertools
import json
import random
from dataclasses import dataclass

from tests.support.canned_engine import Answer, recorded

CANARY = "canary"
MODEL = "smol"
RECORDINGS = {
    "/api/chat": "ollama-chat",
    "/api/generate": "ollama-generate",
    "/v1/chat/completions": "llama-v1-chat",
    "/v1/completions": "llama-v1-completions",
    "/v1/responses": "vllm-v1-responses",
    "/v1/messages": "llama-v1-messages",
    "/completion": "llama-completion",
    "/v1/embeddings": "llama-v1-chat",
    "/generate_stream": "llama-v1-chat",
}
# Keys that mean something somewhere, to be put where they mean nothing.
_KEYS = ("model", "name", "error", "type", "status", "finish_reason", "done_reason", "stop_reason", "format")
_STRUCTURE = ("role", "type", "object")
_HEADERS = (
    "Authorization",
    "X-Api-Key",
    "Cookie",
    "Referer",
    "Server",
    "X-Request-Id",
    "Retry-After",
    "baggage",
)
_OVER_THE_SIZE_LIMIT = 5 * 2**20


@dataclass
class Case:
    userinfo: str
    target: str
    headers: dict
    body: bytes
    answer: Answer


class Canaries:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = itertools.count()

    def text(self, place):
        """It says where it was put. No two are alike, so a model never asks for a tool that was offered."""
        return f"{CANARY}-{place}-{next(self._numbers)}"

    def headers(self):
        return {name: self.text(name) for name in _HEADERS} | {self.text("header"): self.text("value")}

    def case(self, *, huge=False):
        chance, path = self._random.random, self._random.choice(list(RECORDINGS))
        asked = self._fill(self._request())
        asked["stream"] = chance() < 0.5
        if huge:
            asked["images"] = [self.text("image") * (_OVER_THE_SIZE_LIMIT // 12)]
        members = [member for member in asked.items() if member[0] != "model"]
        self._random.shuffle(members)
        place = self._random.choice([0, len(members), None])
        if place is not None:
            members.insert(place, ("model", MODEL))
        body = self._dump(dict(members), indent=self._random.choice([None, 1]))
        if chance() < 0.2:  # Cut, where the end of a nested object looks like the end of the body.
            body = body[: body.index(b"}", self._random.randrange(len(body))) + 1]
        # The reply's `model` is the name where the request gives none.
        answer = self._answer(path, asked["stream"], names_the_model=place != 0)
        prefix = f"/{self.text('path')}" * (chance() < 0.5)
        target = f"{prefix}{path}?{self.text('key')}={self.text('query')}"
        return Case(f"{self.text('user')}:{self.text('password')}", target, self.headers(), body, answer)

    def _request(self):
        arguments = {"id": 1, "model": ""}
        messages = [
            {"role": "system", "content": ""},
            {"role": "user", "name": "", "content": [{"type": "text", "text": ""}]},
            {
                "role": "assistant",
                "tool_calls": [{"id": "", "function": {"name": "", "arguments": arguments}}],
            },
            {"role": "assistant", "content": [{"type": "tool_use", "name": "", "input": arguments}]},
            {"role": "user", "content": [{"type": "tool_result", "content": ""}]},
            {"role": "tool", "content": ""},
        ]
        return {
            **dict.fromkeys(("prompt", "system", "name", "keep_alive"), ""),
            **dict.fromkeys(("messages", "input"), messages),
            "tools": [{"type": "function", "function": {"name": "", "parameters": arguments}}],
            "options": {"num_ctx": "", "stop": [""]},
        }

    def _answer(self, path, streamed, names_the_model):
        chance = self._random.random
        lines = recorded(f"{RECORDINGS[path]}.{'stream' if streamed else 'json'}").splitlines(keepends=True)
        status = self._random.choice([200] * 6 + [400, 500])
        body = b"".join(self._line(line, names_the_model) for line in lines)
        if status != 200 and chance() < 0.5:
            body = self._dump(
                self._fill({"error": {"message": "", "type": None, "code": ""}}, names_the_model)
            )
        body = body[: self._random.randrange(1, len(body))] if chance() < 0.1 else body
        headers = self.headers() | ({"Content-Type": self.text("type")} if chance() < 0.1 else {})
        return Answer(body, status, 0, 0, encoding=self._random.choice([None, None, "gzip"]), headers=headers)

    def _line(self, line, names_the_model):
        field, brace, rest = line.partition(b"{")
        if not brace:
            return line
        frame = json.loads(brace + rest)
        if self._random.random() < 0.3:
            call = {"type": "tool_use", "name": "", "function": {"name": "", "arguments": {"model": ""}}}
            for holder in (frame, *frame.get("choices", ())):
                holder.setdefault("delta" if "delta" in holder else "message", {})
                holder |= {
                    key: holder[key] | {"tool_calls": [call]} for key in _dicts(holder, "message", "delta")
                }
            frame["content_block"] = call
        return field + self._dump(self._fill(frame, names_the_model)) + b"\n"

    def _fill(self, value, names_the_model=False, key="top"):
        chance = self._random.random
        if isinstance(value, list):
            return [self._fill(item, key=key) for item in value]
        if isinstance(value, dict):
            extra = {name: self._nested(name) for name in _KEYS if name not in value and chance() < 0.07}
            envelopes = _dicts(value, "message", "response") if names_the_model and key == "top" else ()
            filled = extra | {name: self._fill(item, name in envelopes, name) for name, item in value.items()}
            return filled | {"model": MODEL} if names_the_model else filled
        if not isinstance(value, str) or (key in _STRUCTURE and chance() < 0.9):
            return value
        odd = self._random.choice(["", "", "", '","model":"', "\ud800é\n", ". " * 1500])
        return self.text(key) + odd + self.text(key)

    def _nested(self, key):
        value = self.text(key)
        for _ in range(self._random.choice([0, 0, 0, 1, 2, 100])):
            value = self._random.choice(
                [[value], {self._random.choice(_KEYS): value}, {self.text("key"): value}]
            )
        return value

    def _dump(self, value, indent=None):
        return json.dumps(value, indent=indent).encode()


def _dicts(holder, *keys):
    return [key for key in keys if isinstance(holder.get(key), dict)]
