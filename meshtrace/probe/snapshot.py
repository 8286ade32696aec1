"""Copies a finished request into plain records, which refer to nothing of the app's."""

from __future__ import annotations

from meshtrace.probe import context, foreign, loops
from meshtrace.probe.foreign import ForeignSpan
from meshtrace.probe.identifiers import Identifiers
from meshtrace.probe.spans import LiveRequest, LiveSpan
from meshtrace.records.events import ForeignRecord, RequestEnded, SpanRecord, Trace

_FIELDS = frozenset(vars(SpanRecord)) | frozenset(SpanRecord.__annotations__)


def snapshot(request: LiveRequest, number: int, identifiers: Identifiers) -> RequestEnded:
    ours = identifiers.trace_context(request)
    sampled, parent = ours.trace_flags.sampled, request.trace_parent
    theirs: dict[ForeignSpan, ForeignRecord] = {}
    root = _record(request, theirs)
    root.foreign_parent = parent and (parent.trace_id, parent.span_id)
    records = {id(request): root}
    for span in tuple(request.spans):
        if sampled:
            identifiers.span_id(span)
        record = records[id(span)] = _record(span, theirs)
        record.parent = records.get(id(span.parent), root)
        if sampled and _began_in_another_s_span(span) and (nearer := context.foreign_parent(span)):
            record.foreign_parent = nearer.trace_id, nearer.span_id
    hosts = request.foreign.copy() if request.foreign else {}
    return RequestEnded(
        number,
        id(request),
        list(records.values()),
        {_foreign_record(span, theirs): records.get(id(host), root) for span, host in hosts.items()},
        Trace(
            ours.trace_id,
            sampled,
            tuple(ours.trace_state.items()),
            bool(parent and parent.is_remote),
            _caller_span_id(request),
            request.has_traced_caller,
        ),
        request.origin,
        request.started_unix_ns,
        request.useful_ns,
        request.first_text_ns,
        request.reject_reason,
        request.session,
        request.connection,
        request.dropped_spans,
        request.tentative,
        request.routed,
        request.claimed,
        request.aside,
        wants_diagnosis=request.aside or bool(request.handle and request.handle()),
    )


def _caller_span_id(request: LiveRequest) -> int:
    """Under a server that we do not hook, the app or another instrumentation has read the header."""
    parent, around = request.trace_parent, foreign.current_in(request.outer)
    if request.caller_span_id or parent is None:
        return request.caller_span_id
    if parent.is_remote:
        return parent.span_id
    return list(around.lineage())[-1].remote_parent_id if around else 0


def _began_in_another_s_span(span: LiveSpan) -> bool:
    return not isinstance(span.outer.get(context.SPAN_KEY, span), LiveSpan)


def _record(span: LiveSpan, theirs: dict[ForeignSpan, ForeignRecord]) -> SpanRecord:
    record, fields = SpanRecord(), vars(span)
    record.__dict__ = {name: fields[name] for name in _FIELDS.intersection(fields)}
    record.name = span.plain_name
    if span.loop is not None:
        record.holds, record.loop_share = list(loops.holds_of(span)), loops.share_of(span)
    if _began_in_another_s_span(span) and (around := foreign.current_in(span.outer)):
        record.began_in = _foreign_record(around, theirs)
    return record


def _foreign_record(span: ForeignSpan, made: dict[ForeignSpan, ForeignRecord]) -> ForeignRecord:
    for one in () if span in made else reversed(list(span.lineage())):
        if one not in made:
            place, role = (one.context.trace_id, one.context.span_id), one.role
            parent, name = (
                made[one.parent] if one.parent else None,
                one.name if role in ("tool", "service", "model") else "",
            )
            generates = role == "model" and one.generates
            made[one] = ForeignRecord(
                place, parent, role, name, generates, one.start_ns, one.end_ns, one.failed
            )
    return made[span]
