"""Works out how much of a prompt the engine's cache could have held, and what stood in the way."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from meshtrace.calls.prompts import changes
from meshtrace.calls.prompts.index import IndexedPrompt, Match, ModelPrompts, PromptIndex, match
from meshtrace.protocols import pieces
from meshtrace.protocols.prompt_parts import DigestCache, Prompt
from meshtrace.protocols.reply import Reply
from meshtrace.records.prompts import PrefixBreak, PromptReuse
from meshtrace.units import NS_PER_S

_DOUBT = 0.25  # Code and JSON have about a quarter more tokens to a character than prose.
_MOST_CHARS_PER_TOKEN = 8
_ENGLISH_CHARS_PER_TOKEN = 6  # At the most: a word with its space is one.
_MOST_TEMPLATE_TOKENS = 8  # Around a message. Every chat template adds at least one.
_ACTIVE_NS = 3600 * NS_PER_S  # No cache is sized to keep a conversation that pauses for longer.
_WATCH_NS = 600 * NS_PER_S  # Most conversations that were under way have had another turn by then.
_MOST_AGENTS = 64
# A balancer sends at least every other turn elsewhere. An app writes an answer itself only now and then.
_RECENT_TURNS, _FEWEST_GAPS = 6, 3
_NO_PROMPTS = ModelPrompts()


class _Turns(NamedTuple):
    """An agent's latest turns in known conversations."""

    gaps: tuple[bool, ...] = ()  # Whether each came after a turn that was not seen.
    spread_ns: int = 0  # When enough of them last did.


@dataclass
class PromptHistory:
    """What is known of one model's prompts beside their text."""

    tokens_per_char: float = 0.25  # For the calls whose tokens are not counted.
    loaded_ns: int | None = None  # A load empties the cache.
    routes_with_hits: set[str] = field(default_factory=set)  # There, a reply with no count of hits had none.
    watched_from_ns: int | None = None  # Every call since then is in the index.
    turns: dict[bytes, _Turns] = field(default_factory=dict)  # By the start of the agent's system prompt.

    def note_turn(self, agent: bytes, at_ns: int, *, after_a_gap: bool) -> None:
        gaps, spread_ns = self.turns.pop(agent, _Turns())
        gaps = (*gaps, after_a_gap)[-_RECENT_TURNS:]
        self.turns[agent] = _Turns(gaps, at_ns if sum(gaps) >= _FEWEST_GAPS else spread_ns)
        if len(self.turns) > _MOST_AGENTS:
            del self.turns[next(iter(self.turns))]


class SentPrompt(NamedTuple):
    parts: Prompt
    start_ns: int
    end_ns: int
    reply: Reply
    cut_to_tokens: float | None = None  # The context of an engine that cuts prompts. 0 where it is not known.
    engine_started_ns: int | None = None  # It began with an empty cache.


class PromptComparer:
    def __init__(self, digests: DigestCache | None = None, first_number: int = 1) -> None:
        self._index = PromptIndex(digests or DigestCache())
        self._numbers = count(first_number)

    def compare(self, key: tuple[str, str], known: PromptHistory, sent: SentPrompt) -> PromptReuse | None:
        """With the earlier prompts to this endpoint and model, which it then joins."""
        entry = IndexedPrompt(sent.parts, next(self._numbers), sent.end_ns)
        if not entry.chars:
            return None
        known.watched_from_ns = known.watched_from_ns or sent.start_ns
        comparison = _Comparison(self._index, key, known, sent, entry)
        reuse = comparison.reuse()
        self._index.add(key, entry, comparison.extended)
        return reuse


class _Comparison:
    def __init__(
        self,
        index: PromptIndex,
        key: tuple[str, str],
        known: PromptHistory,
        sent: SentPrompt,
        entry: IndexedPrompt,
    ) -> None:
        self.index, self.key, self.known, self.sent, self.entry = index, key, known, sent, entry
        self.prompts = index.models.get(key, _NO_PROMPTS)
        self.prefix = prefix = self.prompts.longest_prefix(entry)
        self.extended = prefix.earlier if prefix and changes.extends(entry, prefix) else None
        self.added = entry.parts[prefix.part if prefix else 0 :]
        self.new_answers = changes.answers(self.added)
        is_next_turn = self.extended and len(self.new_answers) <= 1
        self.change = None if is_next_turn else self._best_change()
        self.previous = self.change.found.earlier if self.change and self.change.continues else self.extended
        entry.conversation = self.previous.conversation if self.previous else entry.number
        self.is_cut = self._count_tokens()

    def reuse(self) -> PromptReuse:
        entry, prefix, tokens = self.entry, self.prefix, self.entry.tokens
        # A call that had not ended may not have reached its prefill, or may still hold its slot.
        settled = prefix
        if prefix and prefix.earlier.end_ns > self.sent.start_ns:
            settled = self.prompts.longest_prefix(entry, self.sent.start_ns)
        (held, _), (repeated, doubt) = self._tokens_before(prefix), self._tokens_before(settled)
        follows = self.previous or (prefix.earlier if prefix and prefix.chars else None)
        broken, prefix_doubt = None, doubt
        if self.change and self.change.repeated_chars:
            before, after = self.change.found.chars, self.change.repeated_chars
            follows = self.change.found.earlier
            whole, whole_doubt = self._tokens_in(min(before + after, entry.chars), follows)
            if whole > held and self._is_usable(follows) and follows.end_ns <= self.sent.start_ns:
                broken, repeated, doubt = self.change.broken, whole, whole_doubt
        elif self.is_cut and (turned := self._cut_anew()):
            broken, (held, repeated) = PrefixBreak("truncated"), turned
        elif moved := self._moved():
            broken, (repeated, follows) = PrefixBreak("moved"), moved
        elif self.extended and repeated and (at := self._dropped_reasoning()) is not None:
            broken = PrefixBreak("reasoning", *changes.place(entry.parts, at))
            held, doubt = self._tokens_in(sum(part.chars for part in entry.parts[:at]), self.extended)
        elif self.extended and held and self.new_answers[:1] == [0]:
            held += min(self.extended.answer_tokens, self.added[0].chars * tokens / entry.chars)
        if self.previous and self.sent.start_ns - self.previous.end_ns > _ACTIVE_NS:
            repeated, broken = 0, None
        reuse = PromptReuse(
            self._share(repeated),
            self._share(held),
            broken=broken,
            doubt_share=self._share(doubt),
            sent_tokens=round(entry.sent_tokens) if self.is_cut else None,
            number=entry.number,
            follows=follows.number if follows else None,
            conversation=entry.conversation,
        )
        cached = self.sent.reply.cached_tokens
        if settled is None or not held or (cached is not None and cached >= 0.99 * min(held, repeated)):
            return reuse
        others = {one.conversation: one.tokens for one in self.prompts.since(entry, settled)}
        others.pop(entry.conversation, None)
        latest = next(reversed(self.prompts.by_number.values()))
        return replace(
            reuse,
            kept_share=self._share(self._tokens_before(match(entry, latest))[0]) if others else 0,
            # Only then does it matter which of the repeated tokens came before the break.
            doubt_share=self._share(max(doubt, prefix_doubt) if others else doubt),
            other_conversations=len(others),
            active_tokens=round(sum(others.values()) + tokens),
        )

    def _best_change(self) -> changes.PromptChange | None:
        entry, prefix = self.entry, self.prefix
        if prefix is None:
            return None
        pairs = pieces.split(entry.pieces_from(prefix.part, prefix.offset), 2)
        found = [match(entry, one) for one in self.prompts.resembling(pairs) if one is not prefix.earlier]
        return max(
            (
                one
                for one in (changes.change(entry, each) for each in (prefix, *found))
                if one and (one.continues or one.repeated_chars)
            ),
            key=lambda one: (one.continues, one.found.chars + one.repeated_chars, one.found.earlier.number),
            default=None,
        )

    def _count_tokens(self) -> bool:
        """Fills the entry's counts in, and says whether the engine cut the prompt."""
        entry, earlier, reply = self.entry, self.extended, self.sent.reply
        new_chars = entry.chars - (earlier.chars if earlier else 0)
        new_words = sum(part.words for part in entry.parts[len(earlier.parts) if earlier else 0 :])
        least = max(new_words, new_chars / _MOST_CHARS_PER_TOKEN) + (earlier.least_tokens if earlier else 0)
        likely = new_chars * self.known.tokens_per_char + (earlier.sent_tokens if earlier else 0)
        likely, context = max(least, likely), self.sent.cut_to_tokens
        if context and earlier and likely + _MOST_TEMPLATE_TOKENS * len(self.added) > context:
            least = max(least, earlier.least_tokens + self._least_turn_tokens(earlier))
            likely = max(least, likely)
        if context is None or likely * (1 + _DOUBT) < context:
            is_cut = False
        elif reply.input_tokens:  # Where the context is not known, only words are sure enough.
            is_cut = reply.input_tokens < (least if context else sum(part.words for part in entry.parts))
        else:
            is_cut = 0 < context * (1 + _DOUBT) < likely
        entry.tokens = reply.input_tokens or (context if is_cut and context else likely)
        entry.is_counted = bool(reply.input_tokens) and not is_cut
        entry.least_tokens, entry.sent_tokens = (entry.tokens,) * 2 if entry.is_counted else (least, likely)
        entry.answer_tokens = (
            0 if reply.reasoning_chars or reply.reasoning_tokens else reply.output_tokens or 0
        )
        return is_cut

    def _least_turn_tokens(self, earlier: IndexedPrompt) -> int:
        """Closer than its words alone, but too many where the client has shortened the answer."""
        if not self.added or self.added[0].role != "assistant":
            return 0
        answer, *others = self.added
        # The engine's count of the answer includes the token that ends it.
        return min(earlier.answer_tokens, answer.chars) + sum(part.words + 1 for part in others)

    def _cut_anew(self) -> tuple[float, float] | None:
        """The tokens held and repeated, where the engine dropped other turns than it did last time."""
        entry, earlier = self.entry, self.extended
        if earlier is None or not self._is_usable(earlier) or entry.chars == earlier.chars:
            return None
        grown = entry.tokens - earlier.tokens
        if grown >= entry.least_tokens - earlier.least_tokens:
            return None
        held = sum(part.chars for part in changes.head(entry.parts)) * self.known.tokens_per_char
        return held, max(entry.tokens - (entry.sent_tokens - earlier.sent_tokens), 0)

    def _moved(self) -> tuple[float, IndexedPrompt | None] | None:
        """The tokens of the conversation's last prompt, where another replica served that."""
        entry, known, now_ns = self.entry, self.known, self.sent.start_ns
        agent = entry.texts[0][: 3 * pieces.WIDTH] if changes.head(entry.parts) else b""
        watched_from_ns = known.watched_from_ns or now_ns
        is_watched = self.extended and self.extended.end_ns >= watched_from_ns and self.new_answers[:1] == [0]
        if is_watched:
            known.note_turn(agent, now_ns, after_a_gap=len(self.new_answers) > 1)
        if len(self.new_answers) < (2 if self.previous else 1):
            return None
        if elsewhere := self._continued_elsewhere():
            model, earlier = elsewhere
            entry.conversation = earlier.conversation
            # No cache serves two models.
            return (self._tokens_in(earlier.chars, earlier)[0], earlier) if model == self.key[1] else None
        # A history that is all new to us may also be examples, or from before our start.
        spread_ns = known.turns.get(agent, _Turns()).spread_ns
        has_arrived = not self.previous and watched_from_ns < now_ns - _WATCH_NS
        if not (spread_ns and now_ns - spread_ns < _WATCH_NS and (is_watched or has_arrived)):
            return None
        chars = entry.chars - sum(part.chars for part in self.added[self.new_answers[-1] :])
        return self._tokens_in(chars, entry)[0], self.extended

    def _continued_elsewhere(self) -> tuple[str, IndexedPrompt] | None:
        here = len(self.entry.parts) - len(self.added)
        found = (
            (model, prompts.longest_prefix(self.entry))
            for (_, model), prompts in self.index.models.items()
            if prompts is not self.prompts
        )
        whole = [(model, one.earlier) for model, one in found if one and one.is_whole and one.part > here]
        return max(whole, key=lambda two: two[1].chars, default=None)

    def _dropped_reasoning(self) -> int | None:
        """The first part whose reasoning a template leaves out, now that the user has spoken again."""
        if not any(part.role == "user" for part in self.added):
            return None
        first = None
        for at in reversed(range(len(self.entry.parts) - len(self.added))):
            if self.entry.parts[at].role == "user":
                break
            first = at if self.entry.parts[at].has_reasoning else first
        return first

    def _tokens_before(self, found: Match | None) -> tuple[float, float]:
        if found and not self._is_usable(found.earlier):
            found = match(self.entry, next(reversed(self.prompts.by_number.values())))
        if found is None or not self._is_usable(found.earlier):
            return 0, 0
        return self._tokens_in(found.chars, found.earlier)

    def _tokens_in(self, chars: int, earlier: IndexedPrompt) -> tuple[float, float]:
        """Of text that both prompts hold, and how far that may be off. The one that it fills more decides."""
        entry = self.entry
        if chars == earlier.chars and earlier.is_counted and entry.is_counted:
            return earlier.tokens, 0
        if self.is_cut:  # It is the start that the engine left out.
            tokens = max(entry.tokens - (entry.chars - chars) * entry.sent_tokens / entry.chars, 0)
            return tokens, _DOUBT * min(tokens, entry.tokens - tokens)
        nearer = earlier if earlier.is_counted and chars <= earlier.chars < entry.chars else entry
        per_char = nearer.tokens / nearer.chars
        if any(part.has_media for part in nearer.parts):
            per_char = min(per_char, self.known.tokens_per_char)
        # The rest may be digits or Chinese, at a token to a character, and this text plain English.
        tokens, rest = chars * per_char, nearer.chars - chars
        least = min(max(chars / _ENGLISH_CHARS_PER_TOKEN, nearer.tokens - rest), tokens)
        return tokens, max(tokens - least, _DOUBT * min(chars, rest) * per_char)

    def _is_usable(self, earlier: IndexedPrompt) -> bool:
        return earlier.end_ns >= max(self.known.loaded_ns or 0, self.sent.engine_started_ns or 0)

    def _share(self, tokens: float) -> float:
        return round(min(tokens / self.entry.tokens, 1), 5)
