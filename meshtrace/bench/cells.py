"""From timings to a cell's figures, and from the cells to the answer."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from meshtrace import units
from meshtrace.bench.runner import Cell, Timing
from meshtrace.report import wording
from meshtrace.report.percentiles import spread
from meshtrace.units import NS_PER_S

Plain = dict[str, Any]

_LENGTH_TOLERANCE = 0.1
_MOST_LAG_S, _MOST_LAG_SHARE = 0.01, 0.02  # A driver that is later than both distorts what it measures.
_MOST_DRIVER_CORES = 0.7  # It runs on one core, whatever the machine has.
_DRIFT_RATIO = 1.5
_FEWEST_FOR_DRIFT = 8
_OUTCOMES = {"accepted": "accepted", "rejected": "rejected", "errors": "error", "timeouts": "timeout"}
_SUMMED = ("attempted", *_OUTCOMES, "wall_s", "output_tokens_made", "decode_tokens", "decode_s", "busy_s")


def one_run(cell: Cell, timings: Sequence[Timing], driver_cores: float, *, sees_hardware: bool) -> Plain:
    measured = [timing for timing in timings if timing.measured]
    calls = [span["call"] for one in measured for span in one.entry.get("spans", ()) if "call" in span]
    timed = [call for call in calls if call.get("decode_s") and call.get("output_tokens")]
    verdicts = Counter(
        (found["phase"], found["domain"], found["cause"])
        for one in measured
        if one.outcome in ("accepted", "rejected") and (found := one.entry.get("diagnosis"))
    )
    counted = [timing.input_tokens for timing in measured if timing.input_tokens]
    wall_s = max(one.due_ns / NS_PER_S + one.latency_s for one in measured) - measured[0].due_ns / NS_PER_S

    def peak(name: str) -> float | None:
        totals = (
            sum(reading["value"] for reading in one.entry.get("readings", ()) if reading["name"] == name)
            for one in measured
        )
        return (max(totals) or None) if sees_hardware else None

    return {
        "cell": cell.label,
        "input_tokens": cell.input_tokens,
        "output_tokens": cell.output_tokens,
        "load": cell.load.label,
        "attempted": len(measured),
        **{key: sum(one.outcome == outcome for one in measured) for key, outcome in _OUTCOMES.items()},
        "wall_s": wall_s,
        # In a closed loop each caller is always waiting, so this is the time in which they had just these.
        "busy_s": sum(one.latency_s for one in measured) / cell.load.callers if cell.load.callers else wall_s,
        "latencies_s": [timing.latency_s for timing in measured],
        "accepted_latencies_s": [timing.latency_s for timing in measured if timing.outcome == "accepted"],
        "counted_input_tokens": round(statistics.median(counted)) if counted else None,
        "output_tokens_made": sum(call.get("output_tokens", 0) for call in calls),
        "decode_tokens": sum(call["output_tokens"] for call in timed),
        "decode_s": sum(call["decode_s"] for call in timed),
        "peak_gpu_bytes": peak("hbm_peak"),
        "peak_ram_bytes": peak("ram_peak"),
        "verdicts": [[*verdict, count] for verdict, count in verdicts.most_common()],
        "invalid": _invalid(cell, measured, counted),
        "warnings": list(_warnings(cell, measured, counted, driver_cores)),
    }


def _invalid(cell: Cell, measured: Sequence[Timing], counted: Sequence[int]) -> str | None:
    warned = any("prompt_truncated" in one.entry.get("diagnosis", {}).get("warnings", ()) for one in measured)
    if warned or (counted and max(counted) < (1 - _LENGTH_TOLERANCE) * cell.input_tokens):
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
        yield f"the driver fell behind by up to {units.seconds(lag_s)}, which is in the latencies"
    elif driver_cores > _MOST_DRIVER_CORES:
        yield f"the driver used {driver_cores:.0%} of its core, so it may have fallen behind the engine"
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


def across_runs(runs: Sequence[Plain]) -> list[Plain]:
    by_cell: dict[str, list[Plain]] = {}
    for run in runs:
        by_cell.setdefault(run["cell"], []).append(run)
    return [_pooled(group) for group in by_cell.values()]


def _pooled(runs: list[Plain]) -> Plain:
    totals = {key: sum(run[key] for run in runs) for key in _SUMMED}
    verdicts: Counter[tuple[str, ...]] = Counter()
    for *verdict, count in (one for run in runs for one in run["verdicts"]):
        verdicts[tuple(verdict)] += count
    each_p95 = [figures["p95"] for run in runs if (figures := spread(run["latencies_s"]))]
    decode_tokens, decode_s, busy_s = (totals.pop(key) for key in ("decode_tokens", "decode_s", "busy_s"))
    return {
        **{
            key: runs[0][key]
            for key in ("cell", "input_tokens", "output_tokens", "load", "counted_input_tokens")
        },
        "runs": len(runs),
        **totals,
        "latency_s": spread(value for run in runs for value in run["latencies_s"]),
        "accepted_latency_s": spread(value for run in runs for value in run["accepted_latencies_s"]),
        "p95_across_runs_s": [min(each_p95), max(each_p95)],
        "output_tokens_per_s": totals["output_tokens_made"] / busy_s if busy_s else None,
        "decode_tokens_per_s": decode_tokens / decode_s if decode_s else None,
        **{key: max(run[key] or 0 for run in runs) or None for key in ("peak_gpu_bytes", "peak_ram_bytes")},
        "verdict": dict(zip(("phase", "domain", "cause"), verdicts.most_common(1)[0][0], strict=True))
        if verdicts
        else None,
        "invalid": next(filter(None, (run["invalid"] for run in runs)), None),
        "warnings": list(dict.fromkeys(warning for run in runs for warning in run["warnings"])),
    }


def answers(cells: Sequence[Plain], slo_s: float, least_accepted: float) -> Iterator[Plain]:
    """For each size of request: the highest load up to which every load meets the objective."""
    for size in dict.fromkeys((cell["input_tokens"], cell["output_tokens"]) for cell in cells):
        highest = beyond = None
        for cell in (one for one in cells if (one["input_tokens"], one["output_tokens"]) == size):
            if miss := _miss(cell, slo_s, least_accepted):
                beyond = {"load": cell["load"], "because": miss, "verdict": cell["verdict"]}
                break
            highest = cell["load"]
        yield {"input_tokens": size[0], "output_tokens": size[1], "highest_load": highest, "beyond": beyond}


def _miss(cell: Plain, slo_s: float, least_accepted: float) -> str | None:
    if cell["invalid"]:
        return str(cell["invalid"])
    # Fast refusals must not bring a load under the objective.
    p95_s = max(figures["p95"] for figures in (cell["latency_s"], cell["accepted_latency_s"]) if figures)
    if p95_s > slo_s:
        return f"p95 is {units.seconds(p95_s)}" + (
            f", bound by {wording.verdict(cell['verdict'])}" if cell["verdict"] else ""
        )
    if cell["accepted"] < least_accepted * cell["attempted"] or cell["accepted"] + cell["rejected"] == 0:
        return f"{cell['accepted']} of {cell['attempted']} requests were accepted"
    return None
