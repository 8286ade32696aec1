"""One request as a line of the journal, in both directions. Within a schema, fields are only ever added."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any, get_args
from urllib.parse import urlsplit

from meshtrace.json_fields import Json, child, children, count
from meshtrace.records.codec import DecodeError, decode, encode
from meshtrace.records.conditions import Conditions, CpuConditions, GpuConditions, ModelKey, ModelRun
from meshtrace.records.model import KvLayers, ModelFacts
from meshtrace.records.objectives import Objective
from meshtrace.records.timeline import (
    EMBEDDINGS,
    IN_PROCESS,
    PHASES,
    PULL,
    ModelCall,
    Outcome,
    Phase,
    Span,
    Timeline,
)
from meshtrace.records.verdict import Action, Assessment, Diagnosis, Domain, FinishedRequest, Part, Usage
from meshtrace.units import NS_PER_S, to_ns

SCHEMA = 1
_MOST_PAUSES = 32  # A token stream has one for each token. Of the shorter ones, only the sum is kept.
_LONGEST_S = 1e9
_OUTCOMES = get_args(Outcome)
_OPTIONAL_IN_A_DIAGNOSIS = {"share": 0, "summary": "", "detail": ""}


@dataclass(frozen=True, slots=True)
class Entry:
    assessment: Assessment
    service: str = ""
    bundle: str | None = None
    trace_id: str | None = None
    objective: Objective | None = None


@dataclass(frozen=True, slots=True)
class BriefDiagnosis:
    """What a summary needs of a diagnosis."""

    phase: Phase
    domain: Domain
    cause: str
    warnings: tuple[str, ...] = ()
    breakdown: tuple[Part, ...] = ()
    actions: tuple[Action, ...] = ()


@dataclass(frozen=True, slots=True)
class Header:
    """What a line says of the request as a whole. A plain latency has no more than this."""

    duration_s: float
    name: str = "request"
    service: str = ""
    bundle: str | None = None
    trace_id: str | None = None
    started_at: Any = None  # See `unix_time`.
    outcome: Outcome = "accepted"
    first_useful_s: float | None = None
    phases_s: Mapping[Phase, float] = field(default_factory=dict)
    diagnosis: BriefDiagnosis | None = None
    objective: Objective | None = None
    session: str | None = None
    connection: str | None = None
    has_duration: bool = True  # Other programs log a failure without one.
    unexplained: bool = False  # It was counted, but has no diagnosis, phases or readings.


@dataclass(slots=True)
class Tokens:
    """Of a request's calls that generate."""

    calls: int = 0
    counted_calls: int = 0  # Those whose engine gave the counts.
    input: int = 0
    cached: int = 0
    output: int = 0
    longest_prompt: int = 0  # Estimated, where it was not counted.


@dataclass(frozen=True, slots=True)
class _SpanTimes:
    """In seconds from the request's start."""

    start_s: float
    duration_s: float
    critical_s: float = 0
    paused_s: float = 0
    pauses_s: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True, slots=True)
class _CallExtras:
    server: str | None = None
    weight_bytes: int | None = None  # These two are what one decode step reads.
    kv_bytes: int | None = None


def to_json(entry: Entry) -> Json:
    assessment = entry.assessment
    line = _facts(assessment.timeline, entry.service, entry.bundle, entry.trace_id, entry.objective)
    stored_endpoints = {}
    for span, stored, critical_ns in zip(
        assessment.timeline.spans, line["spans"], assessment.critical_ns, strict=True
    ):
        stored["critical_s"] = critical_ns / NS_PER_S
        if (call := span.call) and (run := assessment.runs.get(call.key)):
            stored_endpoints[call.key] = stored["call"]["endpoint"]
            step_bytes = run.facts.step_bytes
            kv_bytes = step_bytes and round(run.facts.kv_bytes(_context_tokens(call)) * call.sequences)
            stored["call"] |= encode(_CallExtras(weight_bytes=step_bytes, kv_bytes=kv_bytes))
    return line | {
        "phases_s": {phase: spent_ns / NS_PER_S for phase, spent_ns in assessment.phases_ns.items()},
        "diagnosis": encode(assessment.diagnosis, defaults=True),
        "readings": encode(assessment.usage),
        "models": [
            {"endpoint": endpoint, "model": key[1], **encode(assessment.runs[key])}
            for key, endpoint in stored_endpoints.items()
        ],
    }


def line_of(report: FinishedRequest, service: str, bundle: str | None, objective: Objective | None) -> Json:
    header = service, bundle, f"{report.trace.trace_id:032x}", objective
    if report.assessment is None:
        return unexplained_to_json(report.timeline, *header)
    return to_json(Entry(report.assessment, *header))


def unexplained_to_json(
    timeline: Timeline, service: str, bundle: str | None, trace_id: str | None, objective: Objective | None
) -> Json:
    """The line of a request that the analyser counted, but had no time to explain."""
    return _facts(timeline, service, bundle, trace_id, objective) | {"unexplained": True}


def _facts(
    timeline: Timeline, service: str, bundle: str | None, trace_id: str | None, objective: Objective | None
) -> Json:
    root = timeline.root
    started = datetime.fromtimestamp(timeline.started_unix_ns / NS_PER_S, timezone.utc)
    stamp = started.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    endpoints = _without_paths([span.call.endpoint for span in timeline.spans if span.call])
    line = {
        "schema": SCHEMA,
        "name": root.name,
        "service": service,
        "trace_id": trace_id,
        "started_at": stamp if timeline.started_unix_ns else None,
        "bundle": bundle,
        "outcome": root.outcome,
        "duration_s": root.duration_s,
        "first_useful_s": timeline.first_useful_s,
        "spans": [_span_to_json(span, root.start_ns, endpoints) for span in timeline.spans],
        "clock_ns": root.start_ns,
    }
    if objective:
        line["objective"] = encode(objective)
    if root.error_type:
        line["error_type"] = root.error_type
    others: Json = encode(replace(timeline, spans=(), started_unix_ns=0, first_useful_ns=None))
    return line | {name: value for name, value in others.items() if name not in line}


def _without_paths(endpoints: Sequence[str]) -> dict[str, str]:
    """A gateway's prefix may hold a key. Endpoints that differ only in it are told apart by a number."""
    shown = {IN_PROCESS: IN_PROCESS}
    for endpoint in endpoints:
        if endpoint not in shown:
            parts = urlsplit(endpoint)
            origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            shown[endpoint] = f"{origin}#{len(shown)}" if origin in shown.values() else origin
    return shown


def _span_to_json(span: Span, origin_ns: int, endpoints: Mapping[str, str]) -> Json:
    """Writes the fields of `_SpanTimes` directly, as this runs for every span of every request."""
    stored: Json = encode(replace(span, pauses=()) if span.pauses else span)
    del stored["start_ns"], stored["end_ns"]
    stored["parent"] = span.parent
    stored["start_s"] = (span.start_ns - origin_ns) / NS_PER_S
    stored["duration_s"] = span.duration_s
    if stored.pop("unlisted_pauses_ns", 0) or span.pauses:
        stored["paused_s"] = span.paused_s
    if span.pauses:
        longest = heapq.nlargest(_MOST_PAUSES, span.pauses, key=lambda pause: pause[1] - pause[0])
        stored["pauses_s"] = [[(at_ns - origin_ns) / NS_PER_S for at_ns in one] for one in sorted(longest)]
    if call := span.call:
        stored["call"] |= {"split": call.split, "endpoint": endpoints[call.endpoint]}
        if server := _server(call.endpoint):
            stored["call"]["server"] = server
    return stored


@lru_cache(maxsize=256)
def _server(endpoint: str) -> str | None:
    parts = urlsplit(endpoint)
    return parts.hostname and f"{parts.hostname}:{parts.port}"


def _context_tokens(call: ModelCall) -> float:
    return (call.input_tokens or 0) + (call.output_tokens or 0) / 2


class Line:
    """A line that has been read. Only its header is decoded at once, because most readers need no more.

    Everything here raises DecodeError, and nothing else, for a bad line.
    """

    __slots__ = ("_stored", "header")

    def __init__(self, stored: Json) -> None:
        self._stored = stored
        self.header = header = decode(Header, stored)
        if header.outcome not in _OUTCOMES:
            raise DecodeError(f"is not one of {', '.join(_OUTCOMES)}", "outcome")
        _check_times("duration_s", header.duration_s)
        _check_times("first_useful_s", header.first_useful_s or 0)
        _check_times("phases_s", 0, *header.phases_s.values())

    def to_json(self) -> Json:
        return self._stored

    def readings(self, names: tuple[str, ...] = ()) -> tuple[Usage, ...]:
        """Those with these names, or all."""
        stored = self._stored.get("readings") or []
        if names and type(stored) is list:
            stored = [one for one in stored if type(one) is not dict or one.get("name") in names]
        return decode(tuple[Usage, ...], stored, "readings")

    def tool_names(self) -> set[str]:
        """As far as its spans can be read, and at a fraction of the cost of `entry`."""
        return {str(one.get("name")) for one in children(self._stored, "spans") if one.get("kind") == "tool"}

    def tokens(self) -> Tokens:
        """As cheap as `tool_names`."""
        tokens = Tokens()
        for span in children(self._stored, "spans"):
            if "call" in span and (call := child(span, "call")).get("operation") not in (EMBEDDINGS, PULL):
                given = count(call, "input_tokens")
                tokens.calls += 1
                tokens.counted_calls += given is not None
                tokens.input += given or 0
                tokens.cached += count(call, "cached_tokens") or 0
                tokens.output += count(call, "output_tokens") or 0
                prompt = given or count(call, "estimated_input_tokens") or 0
                tokens.longest_prompt = max(tokens.longest_prompt, prompt)
        return tokens

    def entry(self) -> Entry:
        """Where the line has no spans, its phases stand for them, one after another."""
        stored, header = self._stored, self.header
        if header.unexplained:
            raise DecodeError("was left out, because the analyser had fallen behind", "its explanation")
        if header.diagnosis is None:
            raise DecodeError("is missing", "diagnosis")
        timeline, critical_ns, listed = self._timeline()
        phases_ns: dict[Phase, int] = {}
        for phase, spent_s in header.phases_s.items():
            phases_ns[known_phase(phase)] = phases_ns.get(known_phase(phase), 0) + to_ns(spent_s)
        described = stored["diagnosis"] | {
            key: blank for key, blank in _OPTIONAL_IN_A_DIAGNOSIS.items() if not stored["diagnosis"].get(key)
        }
        diagnosis, usage = decode(Diagnosis, described, "diagnosis"), self.readings()
        runs = dict(
            _runs(stored["models"]) if "models" in stored else _released_runs(timeline.spans, listed, usage)
        )
        assessment = Assessment(timeline, critical_ns, phases_ns, diagnosis, usage, runs)
        return Entry(assessment, header.service, header.bundle, header.trace_id, header.objective)

    def timeline(self) -> Timeline:
        """Also of a request that was left unexplained."""
        return self._timeline()[0]

    def _timeline(self) -> tuple[Timeline, tuple[int, ...], list[Json]]:
        stored, header = self._stored, self.header
        origin_ns = decode(int, stored.get("clock_ns", 0), "clock_ns")
        listed = decode(list[Json], stored.get("spans") or list(_phases_as_spans(header)), "spans")
        spans, critical_ns = zip(*(_span(one, at, origin_ns) for at, one in enumerate(listed)), strict=True)
        started_at, useful_s = unix_time(header.started_at), header.first_useful_s
        timeline = replace(
            decode(Timeline, stored | {"spans": []}),
            spans=spans,
            started_unix_ns=0 if math.isnan(started_at) else round(started_at * 1000) * 10**6,
            first_useful_ns=None if useful_s is None else origin_ns + to_ns(useful_s),
        )
        return timeline, critical_ns, listed


def known_phase(phase: Phase) -> Phase:
    """A later release's phase counts as `other`."""
    return phase if phase in PHASES else "other"


def unix_time(stamp: object) -> float:
    """From ISO 8601, in UTC unless it has a zone, or from s, ms, µs or ns. NaN for what is not a time."""
    if type(stamp) is not str:
        number = stamp if isinstance(stamp, int | float) else 0
        scales = (scale for scale in (1, 1e3, 1e6, 1e9) if 1e8 * scale < number < 1e10 * scale)
        return next((number / scale for scale in scales), math.nan)
    try:
        moment = datetime.fromisoformat(stamp)
    except ValueError:
        try:  # Python 3.10 takes neither "Z" nor every number of decimals.
            whole = re.sub(r"\.(\d+)", lambda found: f".{found[1][:6]:0<6}", stamp)
            moment = datetime.fromisoformat(whole.replace("Z", "+00:00"))
        except ValueError:
            return math.nan
    at = (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()
    return at if 0 <= at < 1e11 else math.nan


def _check_times(name: str, *times_s: float) -> None:
    if min(times_s) < 0 or max(times_s) >= _LONGEST_S:
        raise DecodeError("is negative, or too long to be a time", name)


def _phases_as_spans(header: Header) -> Iterator[Json]:
    left_s, start_s = max(header.duration_s - sum(header.phases_s.values()), 0), 0.0
    root = {"name": header.name, "kind": "request", "phase": "other", "outcome": header.outcome}
    yield root | encode(_SpanTimes(0, header.duration_s, left_s))
    for phase, spent_s in header.phases_s.items():
        marker = {"name": phase, "kind": "marker", "phase": phase, "parent": 0}
        yield marker | encode(_SpanTimes(start_s, spent_s, spent_s))
        start_s += spent_s


def _span(stored: Json, index: int, origin_ns: int) -> tuple[Span, int]:
    """Also gives its time on the critical path."""
    name = f"spans[{index}]"
    times = decode(_SpanTimes, stored, name)
    _check_times(name, times.duration_s, times.critical_s, times.paused_s)
    start_ns = origin_ns + to_ns(times.start_s)
    span = decode(Span, stored | {"start_ns": 0, "end_ns": 0}, name)
    if span.parent is not None if index == 0 else span.parent not in range(index):
        raise DecodeError("is not an earlier span", f"{name}.parent")
    call = span.call
    if call and "endpoint" not in stored["call"]:
        server = decode(_CallExtras, stored["call"], f"{name}.call").server
        call = replace(call, endpoint=f"http://{server}" if server else IN_PROCESS)
    pauses = tuple(
        (origin_ns + to_ns(start_s), origin_ns + to_ns(end_s)) for start_s, end_s in times.pauses_s
    )
    return replace(
        span,
        phase=known_phase(span.phase),
        start_ns=start_ns,
        end_ns=start_ns + to_ns(times.duration_s),
        pauses=pauses,
        unlisted_pauses_ns=max(to_ns(times.paused_s) - sum(end - start for start, end in pauses), 0),
        call=call,
    ), to_ns(times.critical_s)


def _runs(stored: object) -> Iterator[tuple[ModelKey, ModelRun]]:
    for index, one in enumerate(decode(list[Json], stored, "models")):
        name = f"models[{index}]"
        endpoint, model = (decode(str, one.get(key), f"{name}.{key}") for key in ("endpoint", "model"))
        yield (endpoint, model), decode(ModelRun, one, name)


def _released_runs(
    spans: Sequence[Span], listed: Sequence[Json], usage: Sequence[Usage]
) -> Iterator[tuple[ModelKey, ModelRun]]:
    """The first release kept only a step's bytes, and the readings of the model that decoded longest."""
    calls = [(span.call, at) for at, span in enumerate(spans) if span.call]
    longest = max((call for call, _ in calls), key=lambda call: call.decode_s or 0, default=None)
    for call, at in calls:
        extras = decode(_CallExtras, listed[at]["call"], f"spans[{at}].call")
        tokens = _context_tokens(call)
        kv = (KvLayers(extras.kv_bytes / tokens),) if extras.kv_bytes and tokens > 0 else ()
        read = longest is not None and call.key == longest.key
        conditions: dict[Phase, Conditions] = {"decode": _released_conditions(usage)} if read else {}
        yield call.key, ModelRun(ModelFacts(extras.weight_bytes, kv=kv), conditions)


def _released_conditions(usage: Sequence[Usage]) -> Conditions:
    measured = {one.name: one.value for one in usage if one.source == "measured"}
    named = {one.name: one for one in usage}
    if hbm := named.get("hbm_bandwidth"):
        uuids, ceiling = tuple(hbm.device.split(",")), named.get("hbm_ceiling")
        gpu = GpuConditions(
            uuids, hbm_bytes_per_s=measured.get("hbm_bandwidth"), busy=measured.get("gpu_busy")
        )
        if ceiling and len(uuids) == 1:  # That of several GPUs may be one's, or their sum.
            calibrated = measured.get("hbm_ceiling")
            gpu = replace(
                gpu, ceiling_bytes_per_s=calibrated, peak_bytes_per_s=None if calibrated else ceiling.value
            )
        return Conditions("sampled", "gpu", gpu=gpu)
    if "dram_bandwidth" in named:
        cpu = CpuConditions(
            dram_bytes_per_s=measured.get("dram_bandwidth"),
            dram_ceiling_bytes_per_s=measured.get("dram_ceiling"),
        )
        return Conditions("sampled", "cpu", 0, cpu=cpu)
    return Conditions()
