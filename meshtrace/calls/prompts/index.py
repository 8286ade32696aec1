"""Holds the latest prompt of thousands of conversations, and finds those that a new prompt resembles."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, count, islice
from operator import attrgetter, ne
from typing import NamedTuple

from meshtrace import limits
from meshtrace.protocols import pieces
from meshtrace.protocols.prompt_parts import DigestCache, Prompt, PromptPart

_ENTRY_BYTES = 3000  # With its anchors.
_POINTER_BYTES = 16  # For each of its parts.
_SPREAD_ANCHORS = 8
_CANDIDATES = 3
_MOST_CONCURRENT = 128
_TEXTS = attrgetter("texts")


@dataclass(slots=True, eq=False)
class IndexedPrompt:
    """One call's prompt. Entries share the parts that they have in common."""

    parts: Prompt
    number: int
    end_ns: int
    tokens: float = 0  # That the engine took.
    is_counted: bool = False  # By the engine, and it cut none.
    least_tokens: float = 0  # That were sent. A word is at least one.
    sent_tokens: float = 0  # An estimate.
    answer_tokens: int = 0
    conversation: int = 0
    texts: tuple[bytes, ...] = field(init=False)
    chars: int = field(init=False)

    def __post_init__(self) -> None:
        self.texts = tuple(map(attrgetter("pieces"), self.parts))
        self.chars = sum(map(attrgetter("chars"), self.parts))

    def pieces_from(self, part: int, offset: int = 0) -> bytes:
        return b"".join(self.texts[part:])[offset:]


class Match(NamedTuple):
    """Where a prompt first differs from an earlier one."""

    earlier: IndexedPrompt
    part: int
    offset: int  # Into that part's pieces.
    chars: int  # Before the difference.

    @property
    def is_whole(self) -> bool:
        return self.part == len(self.earlier.parts)


def match(entry: IndexedPrompt, earlier: IndexedPrompt) -> Match:
    shorter = min(len(entry.texts), len(earlier.texts))
    part = next(compress(count(), map(ne, entry.texts, earlier.texts)), shorter)
    text = entry.texts[part] if part < shorter else b""
    offset = pieces.common_start(text, earlier.texts[part]) if text else 0
    chars = sum(map(attrgetter("chars"), entry.parts[:part])) + pieces.chars(text[:offset])
    return Match(earlier, part, offset, chars)


class ModelPrompts:
    """Those that went to one model at one endpoint."""

    def __init__(self) -> None:
        self.by_number: dict[int, IndexedPrompt] = {}  # The oldest first.
        self._sorted: list[IndexedPrompt] = []  # So the longest common prefix is with a neighbour.
        self._anchors: dict[bytes, int] = {}  # A few pairs of pieces of each entry, with its number.

    def longest_prefix(self, entry: IndexedPrompt, ended_by_ns: float = float("inf")) -> Match | None:
        at = bisect_left(self._sorted, entry.texts, key=_TEXTS)
        sides = (
            self._sorted[max(at - _MOST_CONCURRENT, 0) : at][::-1],
            self._sorted[at : at + _MOST_CONCURRENT],
        )
        nearest = (next((one for one in side if one.end_ns <= ended_by_ns), None) for side in sides)
        found = max((match(entry, one) for one in nearest if one), key=lambda one: one[1:], default=None)
        if found is None or found.is_whole or found.offset > pieces.WIDTH:
            return found
        shortest = self._sorted[bisect_left(self._sorted, entry.texts[: found.part], key=_TEXTS)]
        is_whole = len(shortest.parts) == found.part and shortest.end_ns <= ended_by_ns
        return match(entry, shortest) if is_whole else found

    def resembling(self, pairs: list[bytes]) -> list[IndexedPrompt]:
        """Those that hold the most of these pairs of pieces, wherever they stand."""
        votes = Counter(filter(self.by_number.__contains__, map(self._anchors.get, set(pairs))))
        best = sorted(((held, number) for number, held in votes.items() if number), reverse=True)
        return [self.by_number[number] for _, number in best[:_CANDIDATES]]

    def since(self, entry: IndexedPrompt, found: Match) -> Iterator[IndexedPrompt]:
        """Those that came after the last prompt that had this prefix, the latest first."""
        parts, start = entry.texts[: found.part], b"".join(entry.texts[found.part :][:1])[: found.offset]
        for other in reversed(self.by_number.values()):
            if other is found.earlier:
                return
            may_have_it = not found.is_whole and other.texts[: found.part] == parts
            if may_have_it and b"".join(other.texts[found.part :][:1]).startswith(start):
                return
            yield other

    def add(self, entry: IndexedPrompt) -> None:
        self.by_number[entry.number] = entry
        insort(self._sorted, entry, key=_TEXTS)
        # Spread over the text, and dense at its end, which is what tells one conversation from another.
        text, width = entry.pieces_from(0), pieces.WIDTH
        last = len(text) // width - 2
        places = chain(
            range(0, last, last // _SPREAD_ANCHORS + 1) if last > 0 else (),
            (last + 1 - 2**power for power in range(max(last + 1, 0).bit_length())),
        )
        self._anchors.update((text[at * width : (at + 2) * width], entry.number) for at in places)

    def remove(self, entry: IndexedPrompt) -> None:
        del self.by_number[entry.number]
        del self._sorted[self._sorted.index(entry, bisect_left(self._sorted, entry.texts, key=_TEXTS))]

    def forget_before(self, number: int) -> None:
        self.by_number = {at: entry for at, entry in self.by_number.items() if at >= number}
        self._sorted = [entry for entry in self._sorted if entry.number >= number]
        self._anchors = {pair: at for pair, at in self._anchors.items() if at in self.by_number}


class PromptIndex:
    """The prompts of all models, within one budget. The oldest go first."""

    def __init__(self, digests: DigestCache) -> None:
        self.models: dict[tuple[str, str], ModelPrompts] = {}  # By endpoint and model.
        self._digests = digests
        self._size_bytes = self._added_bytes = 0

    def add(self, key: tuple[str, str], entry: IndexedPrompt, continued: IndexedPrompt | None) -> None:
        """`continued` is a prefix of the entry, which takes its place."""
        if (prompts := self.models.get(key)) is None:
            prompts = self.models[key] = ModelPrompts()
        if continued:
            prompts.remove(continued)
        prompts.add(entry)
        self._added_bytes += _hold(entry, self._digests.indexed)
        # A sweep visits every entry, so it waits until a tenth as much has been added.
        if 10 * self._added_bytes > max(self._size_bytes, limits.PROMPT_INDEX_BYTES // 16):
            self._sweep()

    def _sweep(self) -> None:
        entries = chain.from_iterable(prompts.by_number.values() for prompts in self.models.values())
        held: dict[int, PromptPart] = {}
        self._size_bytes = self._added_bytes = oldest = 0
        for entry in islice(sorted(entries, key=attrgetter("number"), reverse=True), limits.INDEXED_PROMPTS):
            self._size_bytes += _hold(entry, held)
            oldest = entry.number
            if self._size_bytes > limits.PROMPT_INDEX_BYTES:
                break
        self._digests.indexed = held
        for prompts in self.models.values():
            prompts.forget_before(oldest)
        self.models = {key: prompts for key, prompts in self.models.items() if prompts.by_number}


def _hold(entry: IndexedPrompt, held: dict[int, PromptPart]) -> int:
    """Gives the memory that this adds."""
    new = {part.key: part for part in entry.parts if part.key not in held}
    held.update(new)
    return _ENTRY_BYTES + _POINTER_BYTES * len(entry.parts) + sum(part.size_bytes for part in new.values())
