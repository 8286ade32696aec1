"""Generates prompts of the recorded lengths, which share or break prefixes where the recorded ones did."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshtrace.bench.tasks import filler
from meshtrace.bench.traffic import Call

# Not every engine can be told to ignore the end of its answer, so the prompt asks for a long one.
_REQUEST = "Write a very long story about this, in ten chapters."
_REQUEST_WORDS = len(_REQUEST.split())
# The index compares sentences, and counts characters, so a prefix is known to within this much.
_PREFIX_ERROR_SHARE, _PREFIX_ERROR_TOKENS = 0.03, 24


class TokenCosts(NamedTuple):
    """As one engine counts them."""

    word: float = 1.1
    message: float = 5
    template: float = 0


class Message(NamedTuple):
    role: str
    content: str
    tokens: float


class Prompts:
    """For one copy of the traffic. The copies of one seed have only their openings in common."""

    def __init__(self, costs: TokenCosts, seed: float, copy: int) -> None:
        self._costs, self._seed, self._copy = costs, seed, copy
        self._draw = random.Random()
        self._made: dict[Call, list[Message]] = {}
        self._answers: dict[Call, str] = {}

    def of(self, call: Call) -> list[Message]:
        unmade: list[Call] = []
        at: Call | None = call
        while at and at not in self._made:
            unmade.append(at)
            at = at.earlier
        for one in reversed(unmade):
            self._made[one] = self._make(one)
        return self._made[call]

    def answered(self, call: Call, text: str) -> None:
        """The engine has cached its own answer too, so the next turn must hold just that."""
        self._answers[call] = text

    def _make(self, call: Call) -> list[Message]:
        # The same text in whichever order the calls come.
        self._draw.seed(f"{self._seed} {self._copy} {call.start_s}")
        wanted = call.input_tokens - self._costs.template
        if (earlier := call.earlier) is None:
            return self._completed(self._opening(call, wanted), wanted)
        before = self._made[earlier]
        error = _PREFIX_ERROR_SHARE * earlier.input_tokens + _PREFIX_ERROR_TOKENS
        answer_tokens = earlier.output_tokens + self._costs.message
        is_next_turn = call.start_s >= earlier.end_s - 0.002 and wanted >= _size(before) + answer_tokens / 2
        if is_next_turn and call.prefix_tokens >= earlier.input_tokens - error:
            answer = self._answers.get(earlier) or self._text(earlier.output_tokens)
            return self._completed([*before, Message("assistant", answer, answer_tokens)], wanted)
        kept = list(self._part(before, 0, call.prefix_tokens))
        if call.displaced_tokens > error:
            start = max(_size(before) - call.displaced_tokens, call.prefix_tokens)
            change = Message(kept[-1].role if kept else "user", f"{self._draw.randrange(10**4):04}.", 5)
            kept = _joined([*kept, change, *self._part(before, start, _size(before))], self._costs)
        return self._completed(kept, wanted)

    def _opening(self, call: Call, most_tokens: float) -> list[Message]:
        if call.opening is None:
            return []
        tokens = min(call.opening.tokens, most_tokens)
        text = filler(round(tokens / self._costs.word), random.Random(f"{self._seed} {call.opening.group}"))
        return [Message("user", text.rstrip(), tokens)] if text else []

    def _completed(self, messages: list[Message], wanted: float) -> list[Message]:
        costs = self._costs
        least = costs.message + costs.word * _REQUEST_WORDS
        tokens = max(wanted - _size(messages) + costs.message * _ends_with_user(messages), least)
        last = Message("user", self._text(tokens - least) + _REQUEST, tokens)
        return _joined([*messages, last], costs)

    def _text(self, tokens: float) -> str:
        return filler(round(tokens / self._costs.word), self._draw)

    def _part(self, messages: Sequence[Message], start: float, end: float) -> Iterator[Message]:
        for role, content, tokens in messages:
            if start < tokens and end > 0:
                first, last = max(start, 0) / tokens, min(end / tokens, 1)
                words = content.split(" ")
                if text := " ".join(words[round(first * len(words)) : round(last * len(words))]):
                    yield Message(role, text, (last - first) * tokens)
            start, end = start - tokens, end - tokens


def _size(messages: Sequence[Message]) -> float:
    return sum(message.tokens for message in messages)


def _ends_with_user(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[-1].role == "user"


def _joined(messages: Sequence[Message], costs: TokenCosts) -> list[Message]:
    """Many chat templates demand that the roles alternate."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role:
            role, content, tokens = joined.pop()
            message = Message(role, f"{content} {message.content}", tokens + message.tokens - costs.message)
        joined.append(message)
    return joined
