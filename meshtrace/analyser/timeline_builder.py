"""Turns what a probe saw of a request into its timeline. This is the one place that gives it its outcome."""

from __future__ import annotations

import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import NamedTuple

from meshtrace import faults, limits
from meshtrace.analyser import app_time
from meshtrace.analyser.call_analyser import analyse_local
from meshtrace.analyser.foreign_spans import ForeignSpans
from meshtrace.analyser.gaps import Gaps
from meshtrace.analyser.ledger import LedgerCall
from meshtrace.analyser.request_history import RequestHistory
from meshtrace.analyser.worker import Calls
from meshtrace.calls.exchange import AnalysedCall
from meshtrace.calls.facts import CallFacts
from meshtrace.calls.layout import Layout
from meshtrace.models import described
from meshtrace.records.conditions import ModelKey
from meshtrace.records.events import LocalCallEnded, RequestEnded, SpanRecord
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import APP_PHASES, EMBEDDINGS, PULL, Interval, Phase, Span, SpanKind, Timeline
from meshtrace.records.verdict import SpanIdentity
from meshtrace.records.wire import Leg
from meshtrace.units import NS_PER_S, encodable

_Stage = tuple[str, Phase, int, int]
_END = attrgetter("end_ns")
_AGENT_PHASES = ("tool", "prefill", "decode", "model_unsplit")
_random = random.SystemRandom()


class BuiltRequest(NamedTuple):
    timeline: Timeline
    identities: tuple[SpanIdentity, ...]  # Empty unless its trace is sampled.
    declared: dict[ModelKey, ModelFacts]  # What the app, or the loaded model itself, told us.
    is_whole: bool  # False if an analyser that was lost had some of its calls.


def build(request: RequestEnded, calls: Calls, history: RequestHistory) -> BuiltRequest | None:
    """None for a request that was opened on the chance of a model call, which did not come."""
    return _Builder(request, calls).run(history)


class _Builder:
    def __init__(self, request: RequestEnded, calls: Calls) -> None:
        self._request, self._calls, self._root = request, calls, request.spans[0]
        self._facts: dict[SpanRecord, CallFacts] = {}
        records = [one for one in request.spans[1:] if one.start_ns <= self._root.end_ns]
        for record in records:
            if isinstance(call := calls.get(record.call_id), LedgerCall):
                record.pauses = list(call.pauses) or None
                if call.facts:
                    self._facts[record] = call.facts
                    record.outcome, record.error_type = call.facts.outcome, call.facts.error_type
                    record.size_bytes = call.facts.size_bytes
        self._foreign = ForeignSpans(request, records)
        self._parents = self._foreign.parents
        self._gaps = Gaps(self._foreign.records, self._parents, self._facts)
        self._records = self._gaps.records
        self._spans: list[Span] = []
        self._indexes: dict[SpanRecord, int] = {}
        self._identities: list[SpanIdentity] = []
        self._declared: dict[ModelKey, ModelFacts] = {}
        self._first_ends_ns: dict[tuple[str, int | None], int] = {}  # Of tool calls that were alike.
        for record in sorted((one for one in self._records if one.fingerprint is not None), key=_END):
            self._first_ends_ns.setdefault((record.name, record.fingerprint), record.end_ns)
        self._own_cpu_ns = app_time.own_cpu_ns(self._root, self._records, self._parents)

    def run(self, history: RequestHistory) -> BuiltRequest | None:
        request = self._request
        for record in (self._root, *self._records):
            self._add(record)
        if request.tentative and not self._counts(history):
            return None
        if request.dropped_spans:
            faults.drop("span_limit", request.dropped_spans)

        spans = app_time.with_blocks(self._spans, self._indexes)
        root, text_ns = spans[0], request.first_text_ns
        if request.origin in ("call", "proxy"):  # It is nothing but its calls.
            calls = [spans[index] for record, index in self._indexes.items() if record.call_id]
            last = (
                calls[0]
                if request.origin == "call"
                else max(calls, key=lambda one: (bool(one.call), one.end_ns))
            )
            name = last.name if request.origin == "call" else root.name
            root = replace(root, name=name, outcome=last.outcome, error_type=last.error_type)
            text_ns = next(filter(None, (one.first_text_ns for one in self._facts.values())), None)
        if root.outcome == "accepted" and request.reject_reason is not None:
            root = replace(root, outcome="rejected")
        useful_ns = request.useful_ns or text_ns or (root.end_ns if root.outcome == "accepted" else None)
        timeline = Timeline(
            spans=(root, *spans[1:]),
            started_unix_ns=request.started_unix_ns,
            first_useful_ns=useful_ns and min(useful_ns, root.end_ns),
            reject_reason=request.reject_reason and encodable(request.reject_reason),
            dropped_spans=request.dropped_spans,
            session=request.session and encodable(request.session),
            connection=request.connection,
            remote=request.origin == "proxy",
            parent_span_id=_in_hex(request.trace.caller_span_id),
            has_traced_caller=request.trace.has_traced_caller,
        )
        is_whole = request.aside or not any(map(self._was_lost, self._records))
        return BuiltRequest(timeline, tuple(self._identities), self._declared, is_whole)

    def _was_lost(self, record: SpanRecord) -> bool:
        return bool(record.call_id) and record.call_id not in self._calls

    def _counts(self, history: RequestHistory) -> bool:
        request, called = self._request, any(span.call for span in self._spans)
        if request.origin in ("call", "proxy"):
            return called or any(map(self._was_lost, self._records))
        worked = called or any(span.phase in _AGENT_PHASES for span in self._spans)
        if request.origin == "server":
            return (request.routed and history.is_model_route(self._root.name, worked)) or worked
        return worked or self._root.id_was_given_out

    def _add(self, record: SpanRecord) -> None:
        above = self._parents.get(record, record.parent)
        parent = None if above is None else self._indexes.get(above, 0)
        unfinished = not 0 < record.end_ns <= self._root.end_ns
        end_ns = max(self._root.end_ns if unfinished else record.end_ns, record.start_ns)
        pauses = _pauses(record, end_ns)
        analysed = self._analysed(record, pauses) if record.call_id else None
        if record.call_id and not (analysed or self._was_lost(record)) and self._request.origin == "call":
            return
        name, kind, phase = self._describe(
            record, above, analysed, self._spans[parent or 0] if above else None
        )
        cpu_ns = profile = None
        if record.phase in APP_PHASES and kind != "dependency" and self._request.origin != "proxy":
            cpu_ns = self._own_cpu_ns.get(record)
            profile = app_time.profile(record.slices, self._gaps.found) if record.slices else None
        is_cut_off = unfinished and (not record.server or record.unfinished)
        span = Span(
            encodable(name),
            kind,
            phase,
            record.start_ns,
            end_ns,
            parent,
            pauses,
            is_cut_off,
            "cancelled" if (is_cut_off if analysed else unfinished) else record.outcome,
            record.error_type,
            repeated=record.start_ns >= self._first_ends_ns.get((record.name, record.fingerprint), math.inf),
            size_bytes=record.size_bytes,
            call=analysed.call if analysed else None,
            cpu_ns=cpu_ns and round(cpu_ns * record.loop_share),
            retried=record.retried,
            retrieves=record.automatic and (record.kind, record.phase) == ("marker", "prompt_prep"),
            profile=profile,
            sent_span_id=_in_hex(record.sent_span_id),
        )
        index = self._indexes[record] = len(self._spans)
        self._spans.append(span)
        if self._request.trace.sampled:
            self._identities.append(self._identity(record, parent, failed=bool(analysed and span.error_type)))
        # The rest of the way to a service, or of a failed attempt, is part of that span's time.
        whole_way = analysed and not span.retried
        legs = (one for one in (analysed or record).legs if whole_way or one.name == "connection_pool")
        stages = ((stage[0], *stage) for stage in analysed.layout.stages) if analysed else ()
        self._add_stages(index, [*map(_stage_of, legs), *stages])

    def _describe(
        self, record: SpanRecord, above: SpanRecord | None, analysed: AnalysedCall | None, parent: Span | None
    ) -> tuple[str, SpanKind, Phase]:
        """Its name, its kind, and the phase of whatever its children leave."""
        around = parent.phase if parent else record.phase
        if analysed:
            call = analysed.call
            own: Phase = "model_unsplit" if analysed.layout.split == "none" else "other"
            # Retrieval belongs to the work around it.
            own = "model_load" if call.operation == PULL else around if call.operation == EMBEDDINGS else own
            kind: SpanKind = "download" if call.operation == PULL else "model_call"
            return f"{call.operation} {call.model}", kind, "admission" if record.retried else own
        if self._was_lost(record):
            return record.name, "marker", "model_unsplit"
        if (
            record.call_id or record.kind == "dependency"
        ):  # The first is another service, on a path like an engine's.
            return record.server or record.name, "dependency", "admission" if record.retried else around
        # A function that is both the app's tool and a framework's is one call.
        repeats = (
            above is not None and above.automatic and (above.kind, above.name) == (record.kind, record.name)
        )
        return record.name, "marker" if repeats else record.kind, record.phase

    def _analysed(self, record: SpanRecord, pauses: Sequence[Interval]) -> AnalysedCall | None:
        call = self._calls.get(record.call_id)
        if isinstance(call, LocalCallEnded):
            analysed = self._analyse_local(record, call, pauses)
        elif call and call.facts:
            analysed = call.analysed or AnalysedCall(call.facts.call, Layout("none"))
            if not (model := analysed.call.model).isascii() or len(model) > limits.NAME_CHARS:
                analysed.call = replace(analysed.call, model=encodable(model))
        else:
            return None
        around = self._calls.get(record.parent.call_id) if record.parent else None
        if isinstance(around, LocalCallEnded) and (told := described.facts(around.described)).step_bytes:
            self._declared[analysed.call.key] = told
        return analysed

    def _analyse_local(
        self, record: SpanRecord, call: LocalCallEnded, pauses: Sequence[Interval]
    ) -> AnalysedCall:
        inside = (one for one in self._records if one.parent is record)
        analysed = analyse_local(
            call, marked=any(one.call_id or one.phase in ("prefill", "decode") for one in inside)
        )
        self._declared[analysed.call.key] = described.facts(call.described)
        if (
            analysed.call.decode_s and pauses
        ):  # An engine in the process does nothing while its consumer runs.
            paused_ns = sum(
                end - start for start, end in _within(pauses, call.first_token_ns, call.last_token_ns)
            )
            analysed.call = replace(analysed.call, decode_s=analysed.call.decode_s - paused_ns / NS_PER_S)
        return analysed

    def _identity(self, record: SpanRecord, parent: int | None, failed: bool) -> SpanIdentity:
        trace_id, twin = self._request.trace.trace_id, self._foreign.twins.get(record)
        nearer = None if self._request.origin == "call" and parent == 0 else record.foreign_parent
        parent_id = None if parent is None else self._identities[parent].span_id
        parent_id = nearer[1] if nearer and nearer[0] == trace_id else parent_id
        # Ours must go out too if it has the verdict, is another span's parent, or is a failed attempt.
        if twin and twin.place[0] == trace_id and not (parent is None or record.id_was_given_out or failed):
            return SpanIdentity(twin.place[1], parent_id, borrowed=True)
        return SpanIdentity(record.span_id or _new_span_id(), parent_id, echo=bool(twin))

    def _add_stages(self, index: int, stages: Iterable[_Stage]) -> None:
        span = self._spans[index]
        for name, phase, start_ns, end_ns in stages:
            start_ns, end_ns = min(start_ns, span.end_ns), min(end_ns, span.end_ns)
            pauses = _within(span.pauses, start_ns, end_ns) if span.pauses else ()
            self._spans.append(Span(name, "stage", phase, start_ns, end_ns, index, pauses, span.unfinished))
            if self._identities:
                self._identities.append(SpanIdentity(_new_span_id(), self._identities[index].span_id))


def _new_span_id() -> int:
    return _random.getrandbits(64) or 1


def _in_hex(span_id: int) -> str | None:
    return f"{span_id:016x}" if span_id else None


def _stage_of(leg: Leg) -> _Stage:
    return leg.name, leg.phase, leg.start_ns, leg.end_ns


def _pauses(record: SpanRecord, end_ns: int) -> tuple[Interval, ...]:
    """A `with` block in a decorated generator is suspended whenever that generator is."""
    owner: SpanRecord | None = record
    while owner is not None and owner.pauses is None and owner.in_generator:
        owner = owner.parent
    return _within(owner.pauses, record.start_ns, end_ns) if owner and owner.pauses else ()


def _within(pauses: Sequence[Interval], start_ns: int, end_ns: int) -> tuple[Interval, ...]:
    first = bisect_right(pauses, start_ns, key=itemgetter(1))
    touching = pauses[first : bisect_left(pauses, end_ns, key=itemgetter(0))]
    return tuple((max(start, start_ns), min(end, end_ns)) for start, end in touching)
