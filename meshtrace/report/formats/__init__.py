"""Reads each kind of input as lines of a journal. A new kind is one file and one branch here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from meshtrace.errors import InputError
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import SCHEMA, Line
from meshtrace.report import files
from meshtrace.report.formats import jaeger, load_tests, otlp_json
from meshtrace.report.formats.latencies import Latencies
from meshtrace.report.formats.ollama_replies import OllamaReplies
from meshtrace.report.formats.outcomes import UnknownOutcomeError
from meshtrace.report.formats.traces import Traces
from meshtrace.report.older_waits import corrected

# Takes a line, and its JSON if that is at hand. It may raise DecodeError, before it changes anything.
Consumer = Callable[[Line, "str | None"], object]

_MOST_BAD_VALUES_AT_THE_START = 500_000


def read(
    paths: Sequence[str],
    consume: Consumer,
    field: str | None = None,
    unit: str | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> files.Skipped:
    skipped, traces = files.Skipped(), Traces(otlp_json.spans_in, jaeger.spans_in)
    for path in paths:
        name, found, skipped_before = files.shown_name(path), False, skipped.count
        replies, latencies, agent = OllamaReplies(), Latencies(name, field, unit), None
        for number, value, text in files.values(path, skipped, advance):
            try:
                if field is None and _is_journal_line(name, number, value):
                    again = corrected(stored := Line(value))
                    consume(again or stored, None if again else text)
                elif field is not None or not traces.collect(value, name, number):
                    lines = latencies.convert(value) if field else _convert(value, name, replies, latencies)
                    for line in lines:
                        consume(line, None)
                        agent = line.header.name
                found = True
            except DecodeError as error:
                skipped.add(name, number, str(error))
                skipped.unknown_outcomes += isinstance(error, UnknownOutcomeError) or error.path == "outcome"
                if not found and skipped.count - skipped_before > _MOST_BAD_VALUES_AT_THE_START:
                    raise InputError(
                        f"{name} has no request at its start, so reading stopped after "
                        f"{_MOST_BAD_VALUES_AT_THE_START:,} values: {_first_problem(skipped, name)}"
                    ) from None
        if problem := latencies.problem(found) or (not found and _first_problem(skipped, name)):
            raise InputError(f"{name} has no request that can be read: {problem}")
        for line in latencies.finish(agent):
            consume(line, None)
    for line in traces.finish(skipped):  # A trace's spans may be anywhere, in any of the files.
        consume(line, None)
    return skipped


def _convert(value: Any, file: str, replies: OllamaReplies, latencies: Latencies) -> Iterable[Line]:
    if replies.takes(value):
        return replies.convert(value)
    if load_tests.is_result(value):
        return load_tests.convert(value, file)
    return latencies.convert(value)


def _is_journal_line(name: str, number: int, value: Any) -> bool:
    if type(value) is not dict:
        return False
    schema = value.get("schema")
    if not isinstance(schema, int | float):  # Another program may have rewritten a journal's numbers as text.
        return schema is not None and "phases_s" in value
    if schema > SCHEMA:
        raise InputError(
            f"{name}, line {number}, has schema {schema}, and this meshtrace reads up to {SCHEMA}: upgrade it"
        )
    return "phases_s" in value or "duration_s" in value


def _first_problem(skipped: files.Skipped, name: str) -> str:
    first = next((one for one in skipped.listed if one["file"] == name), None)
    return f"at line {first['line']}, {first['reason']}" if first else "it holds no JSON lines"
