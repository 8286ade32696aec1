"""Turns a finished request into immutable records, on the worker's thread."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter

from meshtrace import faults, gil, limits
from meshtrace.calls.exchange import AnalysedCall
from meshtrace.calls.layout import Layout
from meshtrace.calls.way import Leg
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import (
    APP_PHASES,
    EMBEDDINGS,
    PULL,
    Interval,
    ModelCall,
    Phase,
    Span,
    Timeline,
)
from meshtrace.records.verdict import SpanIdentity
from meshtrace.runtime import app_time
from meshtrace.runtime.foreign_spans import ForeignSpans
from meshtrace.runtime.gaps import Gaps
from meshtrace.runtime.request_history import RequestHistory
from meshtrace.tracing import context
from meshtrace.tracing.calls import LiveCall, LocalCall, WireCall
from meshtrace.tracing.http_calls import HttpCall
from meshtrace.tracing.identifiers import Identifiers
from meshtrace.tracing.spans import LiveRequest, LiveSpan
from meshtrace.units import NS_PER_S, encodable

_Stage = tuple[str, Phase, int, int]
_END = attrgetter("end_ns")
_AGENT_PHASES = ("tool", "prefill", "decode", "model_unsplit")


@dataclass(frozen=True)
class Built:
    timeline: Timeline
    identities: tuple[SpanIdentity, ...]
    declared: dict[tuple[str, str], ModelFacts]  # What the app, or the loaded model itself, told us.


def build(request: LiveRequest, history: RequestHistory, identifiers: Identifiers) -> Built | None:
    """None for a request that we opened on the chance of a model call, which did not come."""
    return _Builder(request, history, identifiers).run()


class _Builder:
    def __init__(self, request: LiveRequest, history: RequestHistory, identifiers: Identifiers) -> None:
        self._request = request
        self._history = history
        self._identifiers = identifiers
        self._foreign = ForeignSpans(
            request, [live for live in request.spans if live.start_ns <= request.end_ns]
        )
        self._parents = self._foreign.parents
        self._gaps = Gaps(self._foreign.lives, self._parents)
        self._lives = self._gaps.lives
        self._placed: dict[int, LiveSpan] = {}  # By a span's index.
        self._id_was_given_out = request.trace_context is not None  # Then others' spans need it as a parent.
        self._spans: list[Span] = []
        self._identities: list[SpanIdentity] = []
        self._indexes: dict[int, int] = {}
        self._declared: dict[tuple[str, str], ModelFacts] = {}
        self._calls: list[AnalysedCall] = []
        self._first_ends_ns: dict[tuple[str, int | None], int] = {}  # Of tool calls that were alike.
        for live in sorted((one for one in self._lives if one.fingerprint is not None), key=_END):
            self._first_ends_ns.setdefault((live.name, live.fingerprint), live.end_ns)
        self._own_cpu_ns = _own_cpu_ns(request, self._lives, self._parents)
        self._split_by_children = {
            id(live.parent)
            for live in self._lives
            if isinstance(live, LiveCall) or live.phase in ("prefill", "decode")
        }

    def run(self) -> Built | None:
        request = self._request
        for live in (request, *self._lives):
            gil.give_way()
            self._add(live)
        if request.tentative and not self._counts():
            return None
        if request.dropped_spans:
            faults.drop("span_limit", request.dropped_spans)

        self._spans = app_time.with_blocks(self._spans, self._placed)
        root, text_ns = self._spans[0], request.first_text_ns
        if request.implicit:
            call = self._spans[1]
            root = replace(root, name=call.name, outcome=call.outcome, error_type=call.error_type)
            text_ns = self._calls[0].first_text_ns
        elif request.remote:
            last = max((span for span in self._spans if span.call), key=_END)
            root = replace(root, outcome=last.outcome, error_type=last.error_type)
            text_ns = next(filter(None, (call.first_text_ns for call in self._calls)), None)
        if root.outcome == "accepted" and request.reject_reason is not None:
            root = replace(root, outcome="rejected")
        useful_ns = request.useful_ns or text_ns or (root.end_ns if root.outcome == "accepted" else None)
        timeline = Timeline(
            spans=(root, *self._spans[1:]),
            started_unix_ns=request.started_unix_ns,
            first_useful_ns=useful_ns and min(useful_ns, root.end_ns),
            reject_reason=request.reject_reason and encodable(request.reject_reason),
            dropped_spans=request.dropped_spans,
            session=request.session and encodable(request.session),
            connection=request.connection,
            remote=request.remote,
        )
        if ahead_ns := self._history.work_ahead_of(timeline):
            timeline = replace(timeline, ahead_ns=ahead_ns)
        return Built(timeline, tuple(self._identities), self._declared)

    def _counts(self) -> bool:
        request = self._request
        if request.implicit or request.remote:
            return bool(self._calls)
        worked = any(span.call or span.phase in _AGENT_PHASES for span in self._spans)
        if request.served:
            return (request.routed and self._history.is_model_route(request.name, worked)) or worked
        return worked or self._id_was_given_out

    def _add(self, live: LiveSpan) -> None:
        above = self._parents.get(id(live), live.parent)
        parent = None if above is None else self._indexes.get(id(above), 0)
        # A function that is both the app's tool and a framework's is one call.
        repeats = above is not None and above.automatic and (above.kind, above.name) == (live.kind, live.name)
        unfinished = not 0 < live.end_ns <= self._request.end_ns
        end_ns = self._request.end_ns if unfinished else live.end_ns
        span = Span(
            name=encodable(live.name),
            kind="marker" if repeats else live.kind,
            phase=live.phase,
            start_ns=live.start_ns,
            end_ns=max(end_ns, live.start_ns),
            parent=parent,
            outcome="cancelled" if unfinished else live.outcome,
            error_type=live.error_type,
            unfinished=unfinished and (not isinstance(live, HttpCall) or live.unfinished),
            repeated=live.start_ns >= self._first_ends_ns.get((live.name, live.fingerprint), math.inf),
            size_bytes=live.size_bytes,
            retried=live.retried,
            retrieves=live.automatic and (live.kind, live.phase) == ("marker", "prompt_prep"),
        )
        if live.phase in APP_PHASES and live.kind != "dependency" and not self._request.remote:
            span = self._with_own_code(live, span)
        analysed = None
        if isinstance(live, WireCall):
            analysed = live.analysed
            if (
                analysed is None and not self._request.implicit
            ):  # Another service, on a path like an engine's.
                span = replace(span, name=live.server, kind="dependency")
            elif analysed is None:
                return
        elif isinstance(live, LocalCall):
            analysed = _analyse_local(live, end_ns, marked=id(live) in self._split_by_children)
        if pauses := _pauses(live, span):
            span = replace(span, pauses=pauses)

        if span.kind == "dependency":
            span = replace(span, phase="admission" if live.retried else self._spans[parent or 0].phase)

        index = self._indexes[id(live)] = len(self._spans)
        self._placed[index] = live
        self._identities.append(self._identity(live, parent, failed=bool(analysed and analysed.error_type)))
        if analysed is None:
            self._spans.append(span)
            # The rest of the way to a service is part of that service's time.
            legs = live.legs if isinstance(live, HttpCall) else ()
            self._add_stages(index, _stages_of(leg for leg in legs if leg.name == "connection_pool"))
        else:
            self._add_call(live, span, analysed)

    def _with_own_code(self, live: LiveSpan, span: Span) -> Span:
        cpu_ns, profile = self._own_cpu_ns.get(id(live)), None
        if live.slices:
            profile = app_time.profile(live.slices, [(gap.start_ns, gap.end_ns) for gap in self._gaps.found])
        return replace(
            span, cpu_ns=cpu_ns and round(cpu_ns * app_time.share_of_the_loop(live)), profile=profile
        )

    def _identity(self, live: LiveSpan, parent: int | None, failed: bool) -> SpanIdentity:
        request = self._request
        if request.aside:
            return SpanIdentity(0, None)
        identifiers, twin = self._identifiers, self._foreign.twins.get(id(live))
        trace_id = identifiers.trace_context(request).trace_id
        if parent is None:
            parent_id = request.trace_parent.span_id if request.trace_parent else None
        else:
            nearer = None if request.implicit and parent == 0 else context.foreign_parent(live)
            in_trace = nearer and nearer.trace_id == trace_id
            parent_id = nearer.span_id if nearer and in_trace else self._identities[parent].span_id
        metered = bool(twin and twin.has_metrics)
        # Ours must go out too if it has the verdict, is another span's parent, or is a failed attempt.
        if twin and twin.context.trace_id == trace_id and not (parent is None or live.span_id or failed):
            return SpanIdentity(twin.context.span_id, parent_id, borrowed=True, metered=metered)
        events = tuple(live.events or ())
        return SpanIdentity(
            identifiers.span_id(live), parent_id, live.attributes, events, echo=bool(twin), metered=metered
        )

    def _add_call(self, live: LiveSpan, span: Span, analysed: AnalysedCall) -> None:
        call, index = analysed.call, len(self._spans)
        if not call.model.isascii() or len(call.model) > limits.NAME_CHARS:
            call = replace(call, model=encodable(call.model))
        self._calls.append(analysed)
        if isinstance(live, LocalCall):
            self._declared[call.key] = live.facts
            # An engine in the process does nothing while its consumer runs.
            if call.decode_s and span.pauses:
                paused = _within(span.pauses, live.first_token_ns, live.last_token_ns)
                call = replace(
                    call, decode_s=call.decode_s - sum(end - start for start, end in paused) / NS_PER_S
                )
        if isinstance(live.parent, LocalCall) and live.parent.facts.step_bytes:
            self._declared[call.key] = live.parent.facts

        self._spans.append(
            replace(
                span,
                name=encodable(f"{call.operation} {call.model}"),
                kind="download" if call.operation == PULL else "model_call",
                phase=self._own_phase(span, analysed),
                outcome="cancelled" if span.unfinished else analysed.outcome,
                error_type=analysed.error_type,
                size_bytes=analysed.size_bytes,
                call=call,
            )
        )
        legs = (leg for leg in analysed.legs if not span.retried or leg.name == "connection_pool")
        self._add_stages(
            index, [*_stages_of(legs), *((stage[0], *stage) for stage in analysed.layout.stages)]
        )

    def _add_stages(self, index: int, stages: Iterable[_Stage]) -> None:
        span = self._spans[index]
        for name, phase, start_ns, end_ns in stages:
            start_ns, end_ns = min(start_ns, span.end_ns), min(end_ns, span.end_ns)
            pauses = _within(span.pauses, start_ns, end_ns)
            self._spans.append(Span(name, "stage", phase, start_ns, end_ns, index, pauses, span.unfinished))
            span_id = self._identifiers.new_span_id()
            self._identities.append(SpanIdentity(span_id, self._identities[index].span_id))

    def _own_phase(self, span: Span, analysed: AnalysedCall) -> Phase:
        """The phase of whatever the call's stages leave."""
        if span.retried:
            return "admission"
        if analysed.call.operation == PULL:
            return "model_load"
        if analysed.call.operation == EMBEDDINGS:
            return self._spans[span.parent or 0].phase  # Retrieval belongs to the work around it.
        return "model_unsplit" if analysed.layout.split == "none" else "other"


def _stages_of(legs: Iterable[Leg]) -> list[_Stage]:
    return [(leg.name, leg.phase, leg.start_ns, leg.end_ns) for leg in legs]


def _analyse_local(live: LocalCall, end_ns: int, marked: bool) -> AnalysedCall:
    """`marked`: the app split the call itself, with markers or with calls inside it."""
    layout = Layout("markers" if marked else "arrival" if live.steps else "none")
    last_ns = min(live.last_token_ns, end_ns)
    if layout.split == "arrival":
        layout.add("prefill", live.start_ns, min(live.first_token_ns, end_ns))
        layout.add("decode", live.first_token_ns, last_ns)
    tokens = live.output_tokens or live.steps or None
    call = ModelCall(
        engine=live.engine,
        operation="text_completion",
        model=live.name,
        split=layout.split,
        input_tokens=live.input_tokens,
        cached_tokens=live.cached_tokens,
        output_tokens=tokens,
        decode_steps=live.steps - 1 if live.steps else None,
        decode_s=(last_ns - live.first_token_ns) / NS_PER_S if live.steps > 1 else None,
        first_token_s=(live.first_token_ns - live.start_ns) / NS_PER_S if live.steps else None,
        finish_reason=live.finish_reason,
        sequences=live.sequences,
        drafted=(tokens or 0) > live.steps,
        rhythm=live.rhythm(),
    )
    return AnalysedCall(call, layout, live.outcome, live.error_type)


def _own_cpu_ns(
    request: LiveRequest, lives: Sequence[LiveSpan], parents: Mapping[int, LiveSpan]
) -> dict[int, int]:
    """By a span's id: the process's CPU time while it ran, less that of its children."""
    own_ns = {id(one): one.end_cpu_ns - one.start_cpu_ns for one in (request, *lives) if one.end_cpu_ns}
    for live in lives:
        if live.end_cpu_ns and (above := id(parents.get(id(live), live.parent))) in own_ns:
            consumer_ns = sum(end_ns - start_ns for start_ns, end_ns in live.pauses or ())
            own_ns[above] -= max(live.end_cpu_ns - live.start_cpu_ns - consumer_ns, 0)
    return {key: max(spent_ns, 0) for key, spent_ns in own_ns.items()}


def _pauses(live: LiveSpan, span: Span) -> tuple[Interval, ...]:
    """A `with` block in a decorated generator is suspended whenever that generator is."""
    owner: LiveSpan | None = live
    while owner is not None and owner.pauses is None and owner.held:
        owner = owner.parent
    return _within(owner.pauses, span.start_ns, span.end_ns) if owner and owner.pauses else ()


def _within(pauses: Sequence[Interval], start_ns: int, end_ns: int) -> tuple[Interval, ...]:
    first = bisect_right(pauses, start_ns, key=itemgetter(1))
    touching = pauses[first : bisect_left(pauses, end_ns, key=itemgetter(0))]
    return tuple((max(start, start_ns), min(end, end_ns)) for start, end in touching)
