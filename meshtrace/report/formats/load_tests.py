"""The results of llmperf, `vllm bench serve` and GuideLLM.

They give no phases: a client's time to the first token may be a queue as well as prefill.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from meshtrace.errors import InputError
from meshtrace.json_fields import Json, child, children, count, figure, name
from meshtrace.records.codec import decode
from meshtrace.records.journal import Line
from meshtrace.records.timeline import Outcome
from meshtrace.report.formats.outcomes import outcome_of

_GUIDELLM_OUTCOMES: dict[str, Outcome] = {
    "successful": "accepted",
    "errored": "error",
    "incomplete": "cancelled",
}


def is_result(value: Any) -> bool:
    return isinstance(value, dict) and _reader_for(value) is not None


def convert(value: Json, file: str) -> list[Line]:
    """All of a run or none of it, since a part would have another rate of failures."""
    read = _reader_for(value)
    assert read
    try:
        return list(read(value))
    except _UnusableError as error:
        raise InputError(f"{file} {error}") from None


class _UnusableError(Exception):
    """The file does not give every request."""


@dataclass(frozen=True)
class _VllmRun:
    """Each list has one item for each request."""

    completed: int
    latencies: tuple[float, ...] = ()  # Older versions have only the times between tokens.
    ttfts: tuple[float, ...] = ()
    itls: tuple[tuple[float, ...], ...] = ()
    input_lens: tuple[int, ...] = ()
    output_lens: tuple[int, ...] = ()
    errors: tuple[str | None, ...] = ()


def _reader_for(value: Json) -> Callable[[Json], Iterator[Line]] | None:
    if value.keys() >= {"end_to_end_latency_s", "error_code", "ttft_s"}:
        return _llmperf
    if "results_num_completed_requests" in value:
        return _llmperf_summary
    if value.keys() >= {"completed", "request_throughput", "total_input_tokens"}:
        return _vllm
    return _guidellm if any("requests" in one for one in children(value, "benchmarks")) else None


def _llmperf(row: Json) -> Iterator[Line]:
    outcome = outcome_of(row)
    tokens = count(row, "number_input_tokens"), count(row, "number_output_tokens")
    yield _line("llmperf", outcome, figure(row, "end_to_end_latency_s"), figure(row, "ttft_s"), *tokens)


def _llmperf_summary(_: Json) -> Iterator[Line]:
    raise _UnusableError("is llmperf's summary. Give the file that ends in _individual_responses.json")


def _vllm(result: Json) -> Iterator[Line]:
    run = decode(_VllmRun, result)
    latencies_s = run.latencies or tuple(
        first_s + sum(gaps_s) for first_s, gaps_s in zip(run.ttfts, run.itls, strict=False)
    )
    # A refused request may have no error's text. It has no tokens or no time.
    failed = [
        bool(_item(run.errors, at)) or _item(run.output_lens, at) == 0 or not latency_s
        for at, latency_s in enumerate(latencies_s)
    ]
    if not failed or (not run.errors and failed.count(False) != run.completed):
        raise _UnusableError("has only the summary of `vllm bench serve`. Run that with --save-detailed")
    title = _with_load("vllm bench", figure(result, "request_rate"), count(result, "max_concurrency"))
    for at, latency_s in enumerate(latencies_s):
        figures = (_item(column, at) for column in (run.ttfts, run.input_lens, run.output_lens))
        yield _line(
            title, "error" if failed[at] else "accepted", latency_s, *figures, bundle=name(result, "model_id")
        )


def _guidellm(report: Json) -> Iterator[Line]:
    for benchmark in children(report, "benchmarks"):
        # Before version 0.4, these two were in other places.
        strategy = child(child(benchmark, "config") or child(benchmark, "args"), "strategy")
        totals = child(child(benchmark, "metrics"), "request_totals") or child(benchmark, "request_totals")
        title = _with_load(
            f"guidellm {name(strategy, 'type_') or ''}".strip(),
            figure(strategy, "rate"),
            count(strategy, "streams"),
        )
        for group, outcome in _GUIDELLM_OUTCOMES.items():
            rows = children(child(benchmark, "requests"), group)
            if len(rows) < (count(totals, group) or 0):
                raise _UnusableError(
                    "has only a sample of GuideLLM's requests. Run that with no sampling of its output"
                )
            was_cut_off = group == "incomplete"  # By the end of the run.
            for row in rows:
                yield _line(
                    title,
                    outcome,
                    None if was_cut_off else figure(row, "request_latency"),
                    figure(row, "time_to_first_token_ms", 1e-3),
                    count(row, "prompt_tokens"),
                    count(row, "output_tokens"),
                    started_at=figure(row, "request_start_time") or figure(row, "start_time"),
                )


def _with_load(title: str, rate_per_s: float | None, concurrency: int | None) -> str:
    """Each load is an agent of its own, so that percentiles do not mix them."""
    return (
        title
        + (f", {rate_per_s:.3g}/s" if rate_per_s else "")
        + (f", {concurrency} at once" if concurrency else "")
    )


def _item(column: tuple[Any, ...], at: int) -> Any:
    return column[at] if at < len(column) else None


def _line(
    title: str,
    outcome: Outcome,
    duration_s: float | None,
    first_token_s: float | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    **header: Any,
) -> Line:
    header |= {
        "name": title,
        "outcome": outcome,
        "duration_s": duration_s or 0,
        "has_duration": bool(duration_s),
    }
    if outcome != "accepted":  # Its counts and its first token are placeholders.
        return Line(header)
    if not duration_s:
        raise _UnusableError("has a successful request whose latency is not a number above zero")
    call = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return Line(header | {"first_useful_s": first_token_s or None, "spans": [{"call": call}]})
