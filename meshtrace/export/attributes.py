"""The name and the attributes of each span of a report."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from meshtrace.export import names
from meshtrace.export.measurements import first_fix, server_of
from meshtrace.records import codec
from meshtrace.records.replies import ReadySpan
from meshtrace.records.timeline import FAILED_OUTCOMES, IN_PROCESS, ModelCall, Span
from meshtrace.records.verdict import Assessment, FinishedRequest
from meshtrace.units import NS_PER_S

Attributes = dict[str, Any]
_JSON = json.JSONEncoder(ensure_ascii=False).encode


def describe(report: FinishedRequest, bundle: str | None) -> Iterator[ReadySpan]:
    """Each span of an explained request that is ours to send."""
    assert report.assessment
    spans = report.timeline.spans
    offset_ns = report.timeline.started_unix_ns - spans[0].start_ns
    for span, identity in zip(spans, report.identities, strict=True):
        if identity.borrowed:
            continue
        name, attributes = (
            (span.name, of_request(report.assessment, bundle)) if span.parent is None else of_span(span)
        )
        if span.kind == "stage" and (call := spans[span.parent or 0].call):
            attributes[names.SPLIT] = call.split
        if identity.echo:
            attributes = {key: value for key, value in attributes.items() if not key.startswith("gen_ai.")}
        yield ReadySpan(
            identity.span_id,
            identity.parent_id,
            name,
            attributes,
            span.call.endpoint != IN_PROCESS if span.call else span.kind == "dependency",
            span.outcome in FAILED_OUTCOMES,
            max(span.start_ns + offset_ns, 0),
            max(span.end_ns + offset_ns, 0),
        )


def of_request(assessment: Assessment, bundle: str | None) -> Attributes:
    timeline, diagnosis = assessment.timeline, assessment.diagnosis
    attributes: Attributes = {
        names.OPERATION: names.INVOKE_AGENT,
        names.AGENT: timeline.root.name,
        names.CONVERSATION: timeline.session,
        names.OUTCOME: timeline.root.outcome,
        **_of_code(timeline.root),
        names.ERROR_TYPE: timeline.root.error_type,
        names.REJECT_REASON: timeline.reject_reason,
        names.BUNDLE: bundle,
        names.FIRST_USEFUL: timeline.first_useful_s,
        names.PAUSED: timeline.root.paused_s or None,
        names.WARNINGS: diagnosis.warnings or None,
    }
    for field in ("phase", "share", "domain", "cause", "summary", "detail", "levers", "subject"):
        attributes[names.BOTTLENECK + field] = getattr(diagnosis, field)
    attributes[f"{names.BOTTLENECK}evidence"] = [
        f"{one.name} = {one.value:.4g} {one.unit} ({one.source})" for one in diagnosis.evidence
    ]
    for field in ("breakdown", "actions", "delays"):
        attributes[names.BOTTLENECK + field] = [_JSON(codec.encode(one)) for one in getattr(diagnosis, field)]
    if fix := first_fix(diagnosis):
        attributes |= {f"{names.FIX}id": fix.id, f"{names.FIX}kind": fix.kind}
        attributes |= _prefixed(f"{names.FIX}setting.", fix.setting)
    for part in diagnosis.breakdown:
        attributes[names.CAUSE_TIMES + part.cause] = (
            attributes.get(names.CAUSE_TIMES + part.cause, 0) + part.seconds
        )
    attributes.update((names.EVIDENCE + one.name, float(one.value)) for one in diagnosis.evidence)
    attributes.update(
        (names.PHASE_TIMES + phase, ns / NS_PER_S) for phase, ns in assessment.phases_ns.items()
    )
    attributes.update(
        (names.READINGS + one.name, one.value) for one in assessment.usage if one.device == "host"
    )
    return _present(attributes)


def of_span(span: Span) -> tuple[str, Attributes]:
    name = span.name
    attributes: Attributes = {names.PHASE: span.phase, names.ERROR_TYPE: span.error_type, **_of_code(span)}
    if span.outcome != "accepted":
        attributes[names.OUTCOME] = span.outcome
    if span.pauses:
        attributes[names.PAUSED] = span.paused_s
    if span.unfinished:
        attributes[names.UNFINISHED] = True
    if span.retried:
        attributes[names.RETRIED] = True
    if span.kind == "dependency":
        host, _, port = span.name.rpartition(":")
        if port.isdecimal():
            attributes |= {names.SERVER_ADDRESS: host.strip("[]"), names.SERVER_PORT: int(port)}
    elif span.kind == "tool":
        name = f"{names.EXECUTE_TOOL} {name}"
        attributes |= {names.OPERATION: names.EXECUTE_TOOL, names.TOOL: span.name}
    elif span.retrieves:
        name = f"{names.RETRIEVAL} {name}"
        attributes |= {names.OPERATION: names.RETRIEVAL, names.DATA_SOURCE: span.name}
    elif span.kind == "request":
        attributes |= {names.OPERATION: names.INVOKE_AGENT, names.AGENT: span.name}
    elif span.kind == "model_call" and span.call:
        attributes |= _of_call(span.call)
        if span.call.split != "none":  # Its stages have the phases.
            del attributes[names.PHASE]
    return name, _present(attributes)


def _of_code(span: Span) -> Attributes:
    if span.profile is None or not span.profile.functions:
        return {}
    function = span.profile.functions[0].function
    return {
        names.CODE_FUNCTION: function.name,
        names.CODE_FILE: function.file,
        names.CODE_LINE: function.line,
    }


def _of_call(call: ModelCall) -> Attributes:
    address, port = server_of(call.endpoint)
    return {
        names.OPERATION: call.operation,
        names.PROVIDER: call.provider,
        names.MODEL: call.model,
        names.SERVER_ADDRESS: address or None,
        names.SERVER_PORT: port,
        names.INPUT_TOKENS: call.input_tokens,
        names.CACHED_TOKENS: call.cached_tokens,
        names.OUTPUT_TOKENS: call.output_tokens,
        names.FINISH_REASONS: call.finish_reason and [call.finish_reason],
        names.FIRST_CHUNK: call.first_token_s,
        names.SPLIT: call.split,
        names.ENGINE_SECONDS: call.engine_s,
        **_prefixed(names.CACHE, call.cache),
    }


def _prefixed(prefix: str, record: object) -> Attributes:
    return {prefix + name: value for name, value in codec.encode(record).items()} if record else {}


def _present(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
