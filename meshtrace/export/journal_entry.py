"""One request as a line of the journal. Within a schema, fields are only ever added."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from meshtrace.export.measurements import server_of
from meshtrace.records.conditions import ModelRun
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import ModelCall, Span
from meshtrace.records.verdict import Assessment, Diagnosis, FinishedRequest
from meshtrace.units import NS_PER_S

SCHEMA = 1
_MOST_PAUSES = 32  # A token stream has one for each token. Beyond this, only their sum is kept.
_CALL_FIELDS = (
    "engine",
    "operation",
    "model",
    "split",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "decode_steps",
    "decode_s",
    "first_token_s",
    "finish_reason",
)


def entry(report: FinishedRequest, service: str, bundle: str | None) -> dict[str, Any]:
    assessment = report.assessment
    timeline, root = assessment.timeline, assessment.timeline.root
    started = datetime.fromtimestamp(timeline.started_unix_ns / NS_PER_S, timezone.utc)
    line = {
        "schema": SCHEMA,
        "name": root.name,
        "service": service,
        "trace_id": f"{report.trace_id:032x}",
        "started_at": started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "bundle": bundle,
        "outcome": root.outcome,
        "duration_s": root.duration_s,
        "first_useful_s": timeline.first_useful_s,
        "phases_s": {phase: spent_ns / NS_PER_S for phase, spent_ns in assessment.phases_ns.items()},
        "diagnosis": _diagnosis(assessment.diagnosis),
        "readings": [
            {
                "name": one.name,
                "device": one.device,
                "value": one.value,
                "unit": one.unit,
                "source": one.source,
            }
            for one in assessment.usage
        ],
        "spans": [
            _span(span, root.start_ns, assessment.critical_ns[index], assessment)
            for index, span in enumerate(timeline.spans)
        ],
    }
    rare = {
        "error_type": root.error_type,
        "reject_reason": timeline.reject_reason,
        "dropped_spans": timeline.dropped_spans or None,
    }
    return line | _present(rare)


def _diagnosis(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "phase": diagnosis.phase,
        "share": round(diagnosis.share, 4),
        "domain": diagnosis.domain,
        "cause": diagnosis.cause,
        "summary": diagnosis.summary,
        "detail": diagnosis.detail,
        "warnings": diagnosis.warnings,
        "evidence": [
            {"name": one.name, "value": one.value, "unit": one.unit, "source": one.source}
            for one in diagnosis.evidence
        ],
        "levers": diagnosis.levers,
    }


def _span(span: Span, origin_ns: int, critical_ns: int, assessment: Assessment) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "name": span.name,
        "kind": span.kind,
        "phase": span.phase,
        "parent": span.parent,
        "start_s": (span.start_ns - origin_ns) / NS_PER_S,
        "duration_s": span.duration_s,
        "critical_s": critical_ns / NS_PER_S,
    }
    if span.pauses:
        fields["paused_s"] = span.paused_s
        if len(span.pauses) <= _MOST_PAUSES:
            fields["pauses_s"] = [
                [(at_ns - origin_ns) / NS_PER_S for at_ns in pause] for pause in span.pauses
            ]
    rare = {
        "outcome": None if span.outcome == "accepted" else span.outcome,
        "error_type": span.error_type,
        "unfinished": span.unfinished or None,
        "size_bytes": span.size_bytes,
        "call": span.call and _call(span.call, assessment.runs.get(span.call.key, ModelRun()).facts),
    }
    return fields | _present(rare)


def _call(call: ModelCall, facts: ModelFacts | None) -> dict[str, Any]:
    address, port = server_of(call.endpoint)  # Not the path: a gateway's prefix may hold a key.
    fields = {field: getattr(call, field) for field in _CALL_FIELDS}
    if facts and facts.step_bytes:  # What one decode step reads.
        kv_bytes = facts.kv_bytes((call.input_tokens or 0) + (call.output_tokens or 0) / 2) * call.sequences
        fields |= {"weight_bytes": facts.step_bytes, "kv_bytes": round(kv_bytes)}
    return _present(fields | {"server": f"{address}:{port}" if address else None})


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
