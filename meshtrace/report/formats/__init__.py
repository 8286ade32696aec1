"""Reads each kind of input as entries of a journal. A new kind is one file and one line here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from meshtrace.errors import InputError
from meshtrace.records.journal import SCHEMA
from meshtrace.report import SHAPE_ERRORS, Entry, files
from meshtrace.report.formats.latencies import Latencies
from meshtrace.report.formats.ollama_replies import OllamaReplies
from meshtrace.report.formats.otlp_json import OtlpJson

Consumer = Callable[[Entry, "str | None"], object]  # Takes an entry, and its JSON if that is at hand.


class Converter(Protocol):
    def takes(self, value: Any, /) -> bool: ...
    def convert(self, value: Any, /) -> Iterable[Entry]: ...


def read(
    paths: Sequence[str],
    consume: Consumer,
    field: str | None = None,
    unit: str | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> files.Skipped:
    skipped, traces = files.Skipped(), OtlpJson()
    for path in paths:
        name, found = files.shown_name(path), 0
        latencies = Latencies(name, field, unit)
        converters: list[Converter] = [latencies] if field else [traces, OllamaReplies(), latencies]
        for number, value, text in files.values(path, skipped, advance):
            try:
                if field is None and _is_journal_line(name, number, value):
                    consume(value, text)
                else:
                    for entry in next(one for one in converters if one.takes(value)).convert(value):
                        consume(entry, None)
                found += 1
            except InputError:
                raise
            except SHAPE_ERRORS as error:
                skipped.add(name, number, _reason(error))
        if not found and (problem := latencies.problem or _first_problem(skipped, name)):
            raise InputError(f"{name} has no request that can be read: {problem}")
    for entry in traces.finish():  # A trace's spans may be anywhere, in any of the files.
        consume(entry, None)
    return skipped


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


def _reason(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return str(error) if type(error) is ValueError else "a field has the wrong type"


def _first_problem(skipped: files.Skipped, name: str) -> str:
    first = next((one for one in skipped.listed if one["file"] == name), None)
    return f"at line {first['line']}, {first['reason']}" if first else "it holds no JSON lines"
