"""What an analyser tells a probe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meshtrace.records.events import SpanPlace, Trace

Attributes = Mapping[str, Any]


class Instrument(NamedTuple):
    name: str
    kind: str
    unit: str
    description: str
    buckets: tuple[float, ...]


class Welcome(NamedTuple):
    pid: int
    scope: tuple[str, str, str]  # Of our tracer and our meter: a name, a version and a schema's URL.
    instruments: Sequence[Instrument]


class Progress(NamedTuple):
    """The worker's requests up to this number have been counted. It is also the sign of life."""

    number: int


class Notice(NamedTuple):
    """A warning for the app's log."""

    topic: str
    message: str


class ConsoleText(NamedTuple):
    text: str


class Verdict(NamedTuple):
    number: int
    diagnosis: bytes  # Pickled, since the app may never look at it.


class RequestReport(NamedTuple):
    finished: Any  # A `FinishedRequest`, whose module a probe need not import.


class ReadySpan(NamedTuple):
    span_id: int
    parent_id: int | None
    name: str
    attributes: Attributes
    is_client: bool
    failed: bool
    start_unix_ns: int
    end_unix_ns: int


class Spans(NamedTuple):
    trace: Trace
    spans: Sequence[ReadySpan]  # The request's own comes first.


class Points(NamedTuple):
    """Each point's instrument, attributes and value, and the span that it is an example of."""

    points: Sequence[tuple[str, Attributes, float, SpanPlace | None]]


class Flushed(NamedTuple):
    delivered: bool
    lost: Sequence[str] = ()  # What will not be delivered if the worker ends now.
    answered: bool = True


class Answer(NamedTuple):
    ask_id: int
    value: Any


AnalyserReply = Welcome | Progress | Notice | ConsoleText | Verdict | RequestReport | Spans | Points | Answer
