"""From timings to a cell's figures, and from the cells to the answer."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshtrace import units
from meshtrace.bench.runner import Cell, Timing
from meshtrace.json_fields import Json
from meshtrace.report import wording
from meshtrace.report.percentiles import spread
from meshtrace.units import NS_PER_S

_LENGTH_TOLERANCE = 0.1
_MOST_LAG_S, _MOST_LAG_SHARE = 0.01, 0.02  # A driver that is later than both distorts what it measures.
_MOST_DRIVER_CORES = 0.7  # It runs on one core, whatever the machine has.
_DRIFT_RATIO = 1.5
_FEWEST_FOR_DRIFT = 8
_SUMMED = ("attempted", "accepted", "rejected", "errors", "timeouts", "wall_s", "output_tokens_made")


@dataclass(frozen=True)
class Run:
    """One run of one cell, as `results.json` holds it."""

    cell: str
    input_tokens: int
    output_tokens: int | None
    load: str
    repeat: int
    attempted: int
    accepted: int
    rejected: int
    errors: int
    timeouts: int
    wall_s: float
    busy_s: float
    latencies_s: tuple[float, ...]
    accepted_latencies_s: tuple[float, ...]
    counted_input_tokens: int | None
    output_tokens_made: int
    decode_tokens: int
    decode_s: float
    peak_gpu_bytes: float | None
    peak_ram_bytes: float | None
    verdicts: tuple[tuple[str, str, str, int], ...]  # A phase, a domain, a cause, and their requests.
    invalid: str | None
    warnings: tuple[str, ...]
    engine_lost: bool = False
    breakdown: tuple[tuple[str, str, str, float], ...] = ()  # The same three, and their seconds.
    rejections: Mapping[str, int] = field(default_factory=dict)  # By reason.


def one_run(
    cell: Cell, repeat: int, timings: Sequence[Timing], driver_cores: float, *, sees_hardware: bool
) -> Run:
    measured = [timing for timing in timings if timing.measured]
    assessed = [one.assessment for one in measured if one.assessment]
    calls = [span.call for one in assessed for span in one.timeline.spans if span.call]
    timed = [(call.output_tokens, call.decode_s) for call in calls if call.decode_s and call.output_tokens]
    answered = [one.diagnosis for one in assessed if one.timeline.root.outcome in ("accepted", "rejected")]
    verdicts = Counter((one.phase, one.domain, one.cause) for one in answered)
    parts = [
        (part.phase, part.domain, part.cause, part.seconds) for one in answered for part in one.breakdown
    ]
    outcomes = Counter(one.outcome for one in measured)
    rejections = Counter(_rejection(one) for one in measured if one.outcome == "rejected")
    counted = [timing.input_tokens for timing in measured if timing.input_tokens]
    wall_s = max(one.due_ns / NS_PER_S + one.latency_s for one in measured) - measured[0].due_ns / NS_PER_S

    def peak(name: str) -> float | None:
        totals = (sum(reading.value for reading in one.usage if reading.name == name) for one in assessed)
        return (max(totals, default=0) or None) if sees_hardware else None

    return Run(
        cell.label,
        cell.input_tokens,
        cell.output_tokens,
        cell.load.label,
        repeat,
        attempted=len(measured),
        accepted=outcomes["accepted"],
        rejected=outcomes["rejected"],
        errors=outcomes["error"],
        timeouts=outcomes["timeout"],
        wall_s=wall_s,
        # In a closed loop each caller is always waiting, so this is the time in which they had just these.
        busy_s=sum(one.latency_s for one in measured) / cell.load.callers if cell.load.callers else wall_s,
        latencies_s=tuple(timing.latency_s for timing in measured),
        accepted_latencies_s=tuple(timing.latency_s for timing in measured if timing.outcome == "accepted"),
        counted_input_tokens=round(statistics.median(counted)) if counted else None,
        output_tokens_made=sum(call.output_tokens or 0 for call in calls),
        decode_tokens=sum(tokens for tokens, _ in timed),
        decode_s=sum(spent_s for _, spent_s in timed),
        peak_gpu_bytes=peak("hbm_peak"),
        peak_ram_bytes=peak("ram_peak"),
        verdicts=tuple((*verdict, count) for verdict, count in verdicts.most_common()),
        invalid=_invalid(cell, measured, counted),
        warnings=tuple(_warnings(cell, measured, counted, driver_cores)),
        breakdown=_totals(parts),
        rejections=dict(rejections.most_common()),
    )


def _totals(rows: Iterable[tuple[str, str, str, float]]) -> tuple[tuple[str, str, str, float], ...]:
    """The largest first."""
    totals: dict[tuple[str, str, str], float] = defaultdict(float)
    for phase, domain, cause, amount in rows:
        totals[phase, domain, cause] += amount
    return tuple((*key, totals[key]) for key in sorted(totals, key=lambda key: -totals[key]))


def _warned(timing: Timing, warning: str) -> bool:
    return timing.assessment is not None and warning in timing.assessment.diagnosis.warnings


def _rejection(timing: Timing) -> str:
    cut = ", and --output-tokens cut it off" if _warned(timing, "output_capped") else ""
    return f"{timing.reject_reason or 'the agent gave no reason'}{cut}"


def _invalid(cell: Cell, measured: Sequence[Timing], counted: Sequence[int]) -> str | None:
    too_few = counted and max(counted) < (1 - _LENGTH_TOLERANCE) * cell.input_tokens
    if too_few or any(_warned(one, "prompt_truncated") for one in measured):
        return f"the prompt was truncated: the engine counted {max(counted, default=0):,} tokens"
    if all(one.status in (400, 413) for one in measured):
        return "the engine refused the prompt; it may be longer than its context"
    return None


def _warnings(
    cell: Cell, measured: Sequence[Timing], counted: Sequence[int], driver_cores: float
) -> Iterator[str]:
    latencies_s = [timing.latency_s for timing in measured]
    lag_s = max(timing.lag_s for timing in measured)
    if lag_s > max(_MOST_LAG_S, _MOST_LAG_SHARE * statistics.median(latencies_s)):
        yield f"the load generator fell behind by up to {units.seconds(lag_s)}, which the latencies include"
    elif driver_cores > _MOST_DRIVER_CORES:
        yield f"the load generator used {driver_cores:.0%} of a core, so it may have fallen behind"
    half = len(latencies_s) // 2
    if len(latencies_s) >= _FEWEST_FOR_DRIFT:
        first_s, second_s = statistics.mean(latencies_s[:half]), statistics.mean(latencies_s[half:])
        if max(first_s, second_s) > _DRIFT_RATIO * min(first_s, second_s):
            yield f"not steady: latency went from {units.seconds(first_s)} to {units.seconds(second_s)}"
    if counted and statistics.median(counted) > (1 + _LENGTH_TOLERANCE) * cell.input_tokens:
        yield f"the prompts were too long: the engine counted {statistics.median(counted):,.0f} tokens"
    if errors := Counter(
        one.error.partition(":")[0] if one.status is None else f"status {one.status}"
        for one in measured
        if one.error
    ):
        yield "failures: " + ", ".join(f"{count} {kind}" for kind, count in errors.most_common(3))


def across_runs(runs: Sequence[Run]) -> list[Json]:
    labels = dict.fromkeys(run.cell for run in runs)
    return [_pooled([run for run in runs if run.cell == label]) for label in labels]


def _pooled(runs: list[Run]) -> Json:
    def total(name: str) -> Any:
        return sum(getattr(run, name) for run in runs)

    def rate(tokens: str, seconds: str) -> Any:
        return total(tokens) / total(seconds) if total(seconds) else None

    verdicts = _totals(verdict for run in runs for verdict in run.verdicts)
    parts = _totals(part for run in runs for part in run.breakdown)
    parts_s = sum(spent_s for *_, spent_s in parts) or 1
    each_p95 = [figures["p95"] for run in runs if (figures := spread(run.latencies_s))]
    same = ("cell", "input_tokens", "output_tokens", "load", "counted_input_tokens")
    return {
        **{name: getattr(runs[0], name) for name in same},
        "runs": len(runs),
        **{name: total(name) for name in _SUMMED},
        "latency_s": spread(value for run in runs for value in run.latencies_s),
        "accepted_latency_s": spread(value for run in runs for value in run.accepted_latencies_s),
        "p95_across_runs_s": [min(each_p95), max(each_p95)],
        "output_tokens_per_s": rate("output_tokens_made", "busy_s"),
        "decode_tokens_per_s": rate("decode_tokens", "decode_s"),
        "peak_gpu_bytes": max(run.peak_gpu_bytes or 0 for run in runs) or None,
        "peak_ram_bytes": max(run.peak_ram_bytes or 0 for run in runs) or None,
        "verdict": dict(zip(("phase", "domain", "cause"), verdicts[0], strict=False)) if verdicts else None,
        "breakdown": [
            {"phase": phase, "domain": domain, "cause": cause, "seconds": spent_s, "share": spent_s / parts_s}
            for phase, domain, cause, spent_s in parts
        ],
        "rejections": dict(sum((Counter(run.rejections) for run in runs), Counter[str]()).most_common()),
        "invalid": next(filter(None, (run.invalid for run in runs)), None),
        "warnings": list(dict.fromkeys(warning for run in runs for warning in run.warnings)),
    }


def answers(cells: Sequence[Json], slo_s: float, least_accepted: float) -> Iterator[Json]:
    """For each size of request: the highest load up to which every load meets the objective."""
    for size in dict.fromkeys((cell["input_tokens"], cell["output_tokens"]) for cell in cells):
        highest = beyond = None
        for cell in (one for one in cells if (one["input_tokens"], one["output_tokens"]) == size):
            if miss := _miss(cell, slo_s, least_accepted):
                beyond = {"load": cell["load"], "because": miss, "verdict": cell["verdict"]}
                break
            highest = cell["load"]
        yield {"input_tokens": size[0], "output_tokens": size[1], "highest_load": highest, "beyond": beyond}


def _miss(cell: Json, slo_s: float, least_accepted: float) -> str | None:
    if cell["invalid"]:
        return str(cell["invalid"])
    # Fast refusals must not bring a load under the objective.
    p95_s = max(figures["p95"] for figures in (cell["latency_s"], cell["accepted_latency_s"]) if figures)
    if p95_s > slo_s:
        return f"p95 is {units.seconds(p95_s)}" + (
            f", bound by {wording.verdict(cell['verdict'])}" if cell["verdict"] else ""
        )
    if cell["accepted"] < least_accepted * cell["attempted"] or cell["accepted"] + cell["rejected"] == 0:
        others = {"rejected": cell["rejected"], "failed": cell["errors"], "timed out": cell["timeouts"]}
        rest = ", ".join(f"{count} {what}" for what, count in others.items() if count)
        return f"{cell['accepted']} of {cell['attempted']} requests were accepted ({rest})"
    return None
