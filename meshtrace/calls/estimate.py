"""Splits a call whose reply has no timings, by what else is known of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import log
from typing import NamedTuple

from meshtrace.calls import tokens
from meshtrace.calls.layout import Layout
from meshtrace.calls.speeds import Fit, Range, Work
from meshtrace.calls.waits import add_wait, child_started_ns, wait_inside
from meshtrace.diagnosis.waits import points_to_a_load
from meshtrace.engines.engine import Engine
from meshtrace.engines.observed import HANDOVER_NS, SHORTEST_QUEUE_NS, Observed
from meshtrace.units import NS_PER_S, to_ns

_SLOWER = 1.5  # Work may take this many times what was expected, and a little more, with no wait in it.
_FEWEST_PROMPTS = 2  # One earlier call may itself have waited.
_WIDEST_EXPECTATION = 2.5  # Its high end over its low one.
_WIDEST_WAIT_DOUBT = 0.4  # As a share of the wait and the work together.
_WIDEST_SHARE_DOUBT = 0.25
_WIDEST_SPEED_DOUBT = 1.6


class Prompt(NamedTuple):
    """In tokens, counted or estimated."""

    tokens: float
    new_tokens: Sequence[float]  # What the engine may have had to evaluate, the fewest first.


class EstimatedLayout(NamedTuple):
    layout: Layout
    timing: tuple[Work, float] | None = None  # Work that ran with no wait known in it, and its seconds.


def is_paced(seen: Observed) -> bool:
    """Whether the tokens' arrival shows the decode. A proxy may have held the whole stream back."""
    first_ns, last_ns = seen.first_token_ns, seen.last_token_ns
    return first_ns is not None and last_ns is not None and (first_ns < last_ns or seen.token_frames <= 1)


def estimate(seen: Observed, engine: Engine, prompt: Prompt, fit: Callable[[], Fit]) -> EstimatedLayout:
    """`fit` is called only where it is needed."""
    streamed = is_paced(seen) and not tokens.was_held_back(seen)
    steps = 0 if streamed else tokens.count_steps(seen, engine)
    found = None
    if steps is not None and prompt.tokens:
        end_ns = seen.first_token_ns if streamed and seen.first_token_ns else seen.end_ns
        found = _SilentPart(seen, engine, prompt, fit, end_ns, steps, streamed).estimate()
    if found is None or not found.layout.stages:
        return EstimatedLayout(_by_arrival(seen), found.timing if found else None)
    if streamed and seen.first_token_ns and seen.last_token_ns:
        found.layout.add("decode", seen.first_token_ns, seen.last_token_ns)
    return found


def _by_arrival(seen: Observed) -> Layout:
    """Splits by the tokens' arrival alone, so the prefill may include a load or a queue."""
    first_ns, last_ns = seen.first_token_ns, seen.last_token_ns
    if first_ns is None or last_ns is None or not is_paced(seen):
        return Layout("none")
    layout = Layout("arrival", decode_is_partial=tokens.was_held_back(seen))
    if layout.decode_is_partial or child_started_ns(seen, first_ns) is not None:
        ready_ns = first_ns
    else:
        ready_ns = max((end for end in seen.peer_ends_ns if end <= first_ns), default=seen.start_ns)
    layout.add("model_unsplit", seen.start_ns, ready_ns)
    layout.add("prefill", ready_ns, first_ns)
    layout.add("decode", first_ns, last_ns)
    return layout


@dataclass
class _SilentPart:
    """The part of a call in which nothing arrived: up to a stream's first token, or all of a whole reply.

    It is a wait, which may be empty, and then the work.
    """

    seen: Observed
    engine: Engine
    prompt: Prompt
    fit: Callable[[], Fit]
    end_ns: int
    steps: int
    streamed: bool
    _known_seconds: dict[Work, Range | None] = field(default_factory=dict)

    def estimate(self) -> EstimatedLayout:
        seen, layout = self.seen, Layout("estimated")
        ready_ns = self._ready_ns()
        if ready_ns is None:
            hides_a_wait = seen.contended or seen.may_load or seen.engine_was == "busy" or self._loads
            return EstimatedLayout(layout, None if hides_a_wait else self._timing(seen.start_ns))
        if ready_ns > seen.start_ns:
            add_wait(layout, wait_inside(seen, "speeds", seen.start_ns, ready_ns))
        self._add_work(layout, ready_ns)
        if not layout.waits and all(phase == "model_unsplit" for phase, _, _ in layout.stages):
            layout.stages.clear()
        was_measured = ready_ns == seen.start_ns or (seen.slots == 1 and ready_ns in seen.peer_ends_ns)
        return EstimatedLayout(layout, self._timing(ready_ns) if was_measured and not seen.may_load else None)

    def _ready_ns(self) -> int | None:
        """When the work began. None where it cannot be told from a wait."""
        seen = self.seen
        if self.streamed and self.end_ns - seen.start_ns < SHORTEST_QUEUE_NS:
            return seen.start_ns
        freed_ns = self._freed_ns()
        if freed_ns is not None and (self._born_ns is None or self._born_ns < freed_ns - HANDOVER_NS):
            return freed_ns
        if self._loads:
            return self._by_expectation()
        if seen.engine_was == "idle" and not (seen.contended or seen.may_load):
            return seen.start_ns
        # A batch lengthens a whole reply too, but not the time to a first token.
        suspect_queue = seen.engine_was == "busy" or seen.callers_ahead > 0
        queued = suspect_queue if self.streamed else seen.engine_was == "busy" and self._serves_in_turn
        if self._is_longer_than_expected():
            if queued or points_to_a_load(wait_inside(seen, "speeds", seen.start_ns, self.end_ns)):
                return self._by_expectation()
            return seen.start_ns if self._was_batched else None
        expected = self._expected
        if expected is None or self.fit().prompts < _FEWEST_PROMPTS:
            return None
        is_sure = expected.high <= _WIDEST_EXPECTATION * expected.low
        return seen.start_ns if is_sure or (seen.process and not (suspect_queue or seen.may_load)) else None

    def _freed_ns(self) -> int | None:
        """The end of the call that this one waited for."""
        seen = self.seen
        if self._had_a_free_slot:
            return None
        ends_ns = sorted(end for end in seen.peer_ends_ns if end <= self.end_ns + HANDOVER_NS)
        if not ends_ns:
            return None
        if self._serves_in_turn and len(ends_ns) == len(seen.peer_ends_ns):
            if self.streamed or seen.slots == 1:
                return min(ends_ns[-1], self.end_ns - 1)
            if self._expected and self.end_ns - ends_ns[-1] >= to_ns(self._expected.low / 2):
                return ends_ns[-1]
        # Beside other calls, it waited only if all of its work fits after one of their ends.
        if expected := self._expected:
            ends_ns = [end for end in ends_ns if self.end_ns - end >= to_ns(0.85 * expected.low)]
            if ends_ns and ends_ns[-1] - seen.start_ns >= to_ns(0.85 * expected.low):
                left_s = (self.end_ns - ends_ns[-1]) / NS_PER_S
                at_once = 1 if self.streamed else seen.slots or 1
                return ends_ns[-1] if left_s <= at_once * _longest_s(expected) else None
        return None

    def _by_expectation(self) -> int | None:
        expected, length_ns = self._expected, self.end_ns - self.seen.start_ns
        if expected is None or to_ns(expected.high - expected.low) > _WIDEST_WAIT_DOUBT * length_ns:
            return None
        ready_ns = max(self.end_ns - to_ns(expected.likely), self._born_ns or 0)
        return ready_ns if ready_ns > self.seen.start_ns else None

    def _add_work(self, layout: Layout, ready_ns: int) -> None:
        seconds = (self.end_ns - ready_ns) / NS_PER_S
        if not self.steps or seconds <= 0:
            self._add_prefill(layout, ready_ns, self.end_ns)
            return
        work = self._work(seconds)
        share = self.fit().decode_share(work, seconds)
        if self.seen.overlapped and not self._serves_in_turn and (alone := self._seconds(work)):
            # What a batch adds, it adds to decode.
            unbatched = min(alone.likely / seconds, 1)
            share = Range(*(1 - (1 - one) * unbatched for one in share))
        if share.low < 0.5 < share.high and share.high - share.low > _WIDEST_SHARE_DOUBT:
            layout.add("model_unsplit", ready_ns, self.end_ns)
            return
        first_ns = self.end_ns - to_ns(seconds * share.likely)
        self._add_prefill(layout, ready_ns, first_ns)
        layout.add("decode", first_ns, self.end_ns)
        # A wait that was sized from the expected speed cannot also measure that speed.
        was_measured = ready_ns == self.seen.start_ns or ready_ns in self.seen.peer_ends_ns
        layout.decode_is_rough = not was_measured or share.high > _WIDEST_SPEED_DOUBT * share.low

    def _add_prefill(self, layout: Layout, ready_ns: int, first_ns: int) -> None:
        if ready_ns == self.seen.start_ns:  # A call that waited has paid its fixed cost meanwhile.
            ready_ns += min(to_ns(self.engine.fixed_cost_s), (first_ns - ready_ns) // 2)
        layout.add("prefill", ready_ns, first_ns)

    def _timing(self, ready_ns: int) -> tuple[Work, float]:
        seconds = (self.end_ns - ready_ns) / NS_PER_S
        return self._work(seconds), seconds

    def _work(self, seconds: float) -> Work:
        """With or without a cache hit: whichever better explains this time."""

        def mismatch(work: Work) -> float:
            expected = self._seconds(work)
            return abs(log(expected.likely / seconds)) if expected and seconds > 0 else 0

        return min(self._works, key=mismatch) if len(self._works) > 1 else self._works[0]

    def _seconds(self, work: Work) -> Range | None:
        if work not in self._known_seconds:
            self._known_seconds[work] = self.fit().seconds(work)
        return self._known_seconds[work]

    def _is_longer_than_expected(self) -> bool:
        length_s = (self.end_ns - self.seen.start_ns) / NS_PER_S
        return self._expected is not None and length_s > _longest_s(self._expected)

    @cached_property
    def _expected(self) -> Range | None:
        """The work's seconds. Where it fits, a cache miss explains a long time as well as a wait does."""
        seen = self.seen
        freed_ns = max((end for end in seen.peer_ends_ns if end < self.end_ns), default=seen.start_ns)
        length_s = (self.end_ns - freed_ns) / NS_PER_S
        expected = self._seconds(self._work(length_s))
        if expected and length_s > _longest_s(expected):
            return self._seconds(self._works[-1 if seen.engine_was == "busy" else 0])
        return expected

    @cached_property
    def _works(self) -> list[Work]:
        prompt = self.prompt
        possible = [prompt.tokens] if self._loads else prompt.new_tokens  # A load empties the cache.
        return [Work(prompt.tokens, max(new_tokens, 1), self.steps) for new_tokens in possible]

    @cached_property
    def _born_ns(self) -> int | None:
        return child_started_ns(self.seen, self.end_ns)

    @property
    def _loads(self) -> bool:
        return self._born_ns is not None or (self.seen.loaded_ns or 0) > self.seen.start_ns

    @property
    def _serves_in_turn(self) -> bool:
        return self.engine.serves_in_turn if self.seen.slots is None else self.seen.slots == 1

    @property
    def _had_a_free_slot(self) -> bool:
        return 1 < (self.seen.slots or 0) > max(self.seen.callers_ahead, len(self.seen.peer_ends_ns))

    @property
    def _was_batched(self) -> bool:
        """Whether it was served at once, and slowed by the service's other calls."""
        seen = self.seen
        return not self.streamed and seen.overlapped and (self._had_a_free_slot or not seen.contended)


def _longest_s(expected: Range) -> float:
    return _SLOWER * expected.high + SHORTEST_QUEUE_NS / NS_PER_S
