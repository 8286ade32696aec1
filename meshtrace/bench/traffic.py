"""The shape of a journal's traffic: who called when, how long each prompt was, and what it shared."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from urllib.parse import urlsplit

from meshtrace.errors import InputError
from meshtrace.records.conditions import ModelRun
from meshtrace.records.journal import Line, unix_time
from meshtrace.records.objectives import Objective
from meshtrace.records.timeline import FAILED_OUTCOMES, Span
from meshtrace.units import NS_PER_S, TOKENS_PER_WORD

# A request that begins so soon after another of its agent has ended comes from the same loop.
_SAME_LOOP_S = 0.05
_LONG_REQUEST_S = 300  # One that is longer than this and than the period is cut short.
_ORDINARY_TOKENS = 256  # For a prompt or an answer of which the journal says nothing.


class Opening(NamedTuple):
    """The text with which a group of conversations all begin, such as a system prompt."""

    group: int
    tokens: int


@dataclass(eq=False)
class Call:
    model: str
    start_s: float  # These two are Unix times.
    end_s: float
    input_tokens: int
    output_tokens: int
    options: Mapping[str, str] = field(default_factory=dict)
    earlier: Call | None = None  # The call whose prompt this one repeats.
    prefix_tokens: int = 0  # With which both begin.
    displaced_tokens: int = 0  # Repeated, but after a difference.
    opening: Opening | None = None
    cached_tokens: int | None = None
    endpoint: str = ""
    is_native: bool = False  # It went to the engine's own API.
    is_guessed: bool = False  # It failed, so its sizes are estimates.


@dataclass(eq=False)
class Request:
    agent: str
    start_s: float
    end_s: float
    calls: list[Call]
    conversation: Hashable = None
    objective: Objective | None = None
    accepted: bool = True
    is_cut: bool = False

    def cut_to(self, duration_s: float) -> Request:
        """One that waited hours for a person would otherwise hold up every run for as long."""
        end_s = self.start_s + duration_s
        calls = [self.calls[0], *(call for call in self.calls[1:] if call.start_s < end_s)]
        end_s = max(end_s, *(call.end_s for call in calls))
        return self if end_s >= self.end_s else replace(self, end_s=end_s, calls=calls, is_cut=True)


@dataclass(frozen=True)
class Traffic:
    conversations: Sequence[Sequence[Request]]  # In each, a request waits for the one before it.
    has_prefixes: bool
    recorded_requests: int  # In the whole journal.
    model_bytes: int = 0  # Of the weights, where they were: on the GPUs, or else in RAM.
    on_a_gpu: bool = False

    @property
    def requests(self) -> list[Request]:
        return [request for conversation in self.conversations for request in conversation]

    @property
    def calls(self) -> list[Call]:
        return [call for request in self.requests for call in request.calls]

    @property
    def models(self) -> list[str]:
        """The most called first."""
        return [model for model, _ in Counter(call.model for call in self.calls).most_common()]

    @property
    def is_native(self) -> bool:
        return any(call.is_native for call in self.calls)

    @property
    def local_url(self) -> str | None:
        """The endpoint that was called most, if it is on this host."""
        url = Counter(call.endpoint for call in self.calls).most_common(1)[0][0].partition("#")[0]
        return url if urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1") else None

    @property
    def start_s(self) -> float:
        return min(conversation[0].start_s for conversation in self.conversations)

    @property
    def duration_s(self) -> float:
        return max(request.end_s for request in self.requests) - self.start_s


class TrafficReader:
    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._by_number: dict[int, Call] = {}
        self._follows: dict[Call, int] = {}
        self._first_turns: set[Call] = set()
        self._has_prefixes = True
        self._weights = 0, False

    def add(self, line: Line, _text: str | None = None) -> None:
        header = line.header
        start_s = unix_time(header.started_at)
        if math.isnan(start_s) or not header.has_duration:
            return
        timeline = line.timeline()
        origin_s = start_s - timeline.root.start_ns / NS_PER_S
        generating = sorted((one for one in timeline.spans if one.generates), key=lambda one: one.start_ns)
        if not generating:
            return
        calls = [self._call(span, origin_s) for span in generating]
        if not self._weights[0] and header.diagnosis:
            self._weights = max(map(_weights, line.entry().assessment.runs.values()), default=(0, False))
        reuse = generating[0].call and generating[0].call.reuse
        self._requests.append(
            Request(
                header.name,
                start_s,
                start_s + header.duration_s,
                calls,
                timeline.session or timeline.connection or (reuse and reuse.conversation),
                header.objective,
                header.outcome in ("accepted", "rejected"),
            )
        )

    def busiest(self, journal: str, duration_s: float) -> Traffic:
        """The requests of the period of that length in which most began."""
        if not self._requests:
            raise InputError(f"{journal} has no model call with a time, so there is nothing to replay")
        requests = sorted(self._requests, key=lambda one: one.start_s)
        starts_s = [one.start_s for one in requests]
        ends = [bisect_right(starts_s, at_s + duration_s) for at_s in starts_s]
        first = max(range(len(requests)), key=lambda at: ends[at] - at)
        for call, number in self._follows.items():
            # A prompt is made from those that it follows, and that chain can run through the whole journal.
            is_near = call.end_s >= starts_s[first] - duration_s
            if is_near and (earlier := self._by_number.get(number)) and earlier.end_s < call.end_s:
                call.earlier = earlier
        self._find_openings()
        _guess_answers([call for request in requests for call in request.calls])
        longest_s = max(duration_s, _LONG_REQUEST_S)
        conversations = list(_conversations([one.cut_to(longest_s) for one in requests[first : ends[first]]]))
        return Traffic(conversations, self._has_prefixes, len(requests), *self._weights)

    def _find_openings(self) -> None:
        """A group is all the calls that go back to one prompt. Its opening is what a first turn repeats."""
        groups: dict[int, int] = {}
        repeated: dict[int, list[int]] = defaultdict(list)
        for number, call in sorted(self._by_number.items(), key=lambda one: one[1].end_s):
            groups[number] = groups.get(self._follows.get(call, number), number)
            if call in self._first_turns and groups[number] != number:
                repeated[groups[number]].append(call.prefix_tokens)
        openings = {group: Opening(group, statistics.median_low(each)) for group, each in repeated.items()}
        for number, call in self._by_number.items():
            call.opening = openings.get(groups[number])

    def _call(self, span: Span, origin_s: float) -> Call:
        told = span.call
        assert told
        reuse = told.reuse
        tokens = (reuse and reuse.sent_tokens) or told.input_tokens or told.estimated_input_tokens
        is_guessed = span.outcome in FAILED_OUTCOMES and not told.output_tokens
        if is_guessed and not tokens:
            tokens = (told.failure and told.failure.prompt_tokens) or round(
                TOKENS_PER_WORD * (told.prompt_words or 0)
            )
        context = {"num_ctx": str(told.context_tokens)} if told.context_tokens else {}
        call = Call(
            told.model,
            origin_s + span.start_ns / NS_PER_S,
            origin_s + span.end_ns / NS_PER_S,
            tokens or _ORDINARY_TOKENS,
            told.output_tokens or (told.decode_steps or 0) + 1,
            {**context, **told.options},
            cached_tokens=told.cache.hit_tokens if told.cache else told.cached_tokens,
            endpoint=told.endpoint,
            is_native=told.protocol == told.engine,
            is_guessed=is_guessed,
        )
        if reuse and reuse.number:
            call.prefix_tokens = round(reuse.prefix_share * call.input_tokens)
            call.displaced_tokens = round((reuse.repeated_share - reuse.prefix_share) * call.input_tokens)
            self._by_number[reuse.number] = call
            if reuse.follows:
                self._follows[call] = reuse.follows
            if reuse.conversation == reuse.number:
                self._first_turns.add(call)
        elif reuse:
            self._has_prefixes = False
        return call


def _guess_answers(calls: Sequence[Call]) -> None:
    """A call that failed would have had an answer like the others'."""
    known = [call.output_tokens for call in calls if not call.is_guessed]
    tokens = statistics.median_low(known or [_ORDINARY_TOKENS])
    for call in calls:
        call.output_tokens = tokens if call.is_guessed else call.output_tokens


def _weights(run: ModelRun) -> tuple[int, bool]:
    gpu_share = max((one.gpu_share or one.processor == "gpu" for one in run.conditions.values()), default=0)
    return round((run.facts.stored_bytes or 0) * (gpu_share or 1)), bool(gpu_share)


def _conversations(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """A request that overlaps the one before it cannot have waited for it, so it starts another."""
    named: dict[Hashable, list[Request]] = {}
    loops: dict[str, list[list[Request]]] = {}  # Of each agent, by the end of their last requests.
    sizes = Counter(request.conversation for request in requests)
    for request in requests:
        is_named = request.conversation is not None and sizes[request.conversation] > 1
        conversation = named.get(request.conversation) if is_named else None
        others = loops.setdefault(request.agent, [])
        if not is_named:
            at = bisect_left(others, request.start_s - _SAME_LOOP_S, key=lambda one: one[-1].end_s)
            conversation = others.pop(at) if others[at:] and _may_follow(request, others[at]) else None
        if conversation is None or not _may_follow(request, conversation):
            yield (conversation := [])
        conversation.append(request)
        if is_named:
            named[request.conversation] = conversation
        else:
            others.insert(bisect_left(others, request.end_s, key=lambda one: one[-1].end_s), conversation)


def _may_follow(request: Request, conversation: Sequence[Request]) -> bool:
    return conversation[-1].end_s <= request.start_s + 0.002  # The journal rounds starts to a millisecond.
