"""Two sets of requests: what moved, by how much, and whether that is more than chance.

All the intervals of one comparison hold together at 95% (Bonferroni), so that looking at many rows does not
raise false alarms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import compress
from statistics import NormalDist

from meshtrace.errors import InputError
from meshtrace.json_fields import Json
from meshtrace.records.timeline import PHASES
from meshtrace.report.percentiles import fewest_for, nearest_rank
from meshtrace.report.requests import ACCEPTED, Agents, Requests
from meshtrace.report.unexplained import UNREPRESENTED

SCHEMA = 1
_FALSE_ALARMS = 0.05
_LEAST_MOVE = 0.005  # Of a request's time. With enough requests, any small change is significant.
_MOST_WITHOUT_A_CAUSE = 0.1  # Of a side's time. With more, the rest would say little of the whole.

Row = Json
Bounds = tuple[float, float, float]  # An estimate, and its lower and upper bound.


def compare(before: Agents, after: Agents, max_regression: float | None = None) -> Json:
    pairs = [(before[name], after[name]) for name in before if name in after]
    if not pairs and len(before) == len(after) == 1:
        pairs = [(*before.values(), *after.values())]  # type: ignore[list-item]
    if not pairs:
        raise InputError(f"no agent is on both sides. A has {', '.join(before)}. B has {', '.join(after)}")
    rows = sum(
        5 + len(_phases(*pair)) + len(_causes(*pair)) + len(pair[0].objectives()) + len(_cache_kinds(*pair))
        for pair in pairs
    )
    z = NormalDist().inv_cdf(1 - _FALSE_ALARMS / 2 / rows)
    agents = [_agent(*pair, z, max_regression) for pair in pairs]
    if max_regression is not None and all(agent["verdict"] == "too few requests" for agent in agents):
        raise InputError("--max-regression needs at least 2 accepted requests on each side")
    paired = {requests.name for pair in pairs for requests in pair}
    return {
        "schema": SCHEMA,
        "agents": agents,
        "on_one_side_only": sorted((before.keys() | after.keys()) - paired),
        "max_regression": max_regression,
        "failed": any(agent["failures"] for agent in agents),
    }


def _agent(before: Requests, after: Requests, z: float, max_regression: float | None) -> Json:
    sides = before, after
    rates = (_rate(side.outcomes.count(ACCEPTED), side.attempts, z) for side in (before, after))
    acceptance = _row("acceptance", *rates)
    durations = [sorted(side.accepted_durations_s()) for side in sides]
    latency, phases, causes = [], [], []
    if min(map(len, durations)) >= 2:
        latency.append(_means("mean, accepted", durations[0], durations[1], z))
        for percent in (50, 95):
            if min(map(len, durations)) >= fewest_for(percent):
                latency.append(
                    _row(f"p{percent}, accepted", *(_percentile(side, percent, z) for side in durations))
                )
        phases = _explained_means(sides, _phases(*sides), Requests.phase_column, z)
        causes = _explained_means(sides, _causes(*sides), Requests.cause_column, z)
    of_accepted = list(latency)
    if min(len(before), len(after)) >= 2:
        latency.append(_means("mean, all attempts", before.durations_s, after.durations_s, z))
    for row in (*latency, *phases, *causes):
        row["moved"] = row["moved"] and abs(row["change"]) >= _LEAST_MOVE * latency[0]["before"]

    slower = [row for row in latency if row["moved"] and row["change"] > 0]
    refuses_all = acceptance["before"] >= 0.5 and not acceptance["after"]
    acceptance["fell"] = refuses_all or (acceptance["moved"] and acceptance["change"] < 0)
    # Refusing is fast, so only accepted requests can show a gain, and only if no fewer are accepted.
    faster = acceptance["change"] > -0.01 and any(row["moved"] and row["change"] < 0 for row in of_accepted)
    accepts_more = acceptance["moved"] and acceptance["change"] > 0
    if accepts_more:  # Then all attempts take longer merely because fewer are refused.
        slower = [row for row in slower if row in of_accepted]
    objectives = _objectives(before, after, z)
    missed = [row["objective"] for row in objectives if row["moved"] and row["change"] < 0]
    if acceptance["fell"] or slower or missed:
        verdict = "worse"
    elif faster or accepts_more:
        verdict = "better"
    else:
        verdict = "no clear change" if of_accepted else "too few requests"
    failures = []
    if max_regression is not None:
        failures += ["the acceptance rate fell"] if acceptance["fell"] else []
        failures += [f"fewer requests met the {kind} objective" for kind in missed]
        failures += [
            f"{row['name']} rose by more than {max_regression * 100:g}%"
            for row in slower
            if row["change"] > max_regression * row["before"]
        ]
    return {
        "name": before.name,
        "attempts": [before.attempts, after.attempts],
        "unexplained": [len(before.unexplained), len(after.unexplained)],
        "verdict": verdict,
        "failures": failures,
        "acceptance": acceptance,
        "objectives": objectives,
        "latency_s": latency,
        "phases_s": sorted(phases, key=_largest_move_first),
        "causes_s": sorted(causes, key=_largest_move_first),
        "cache_tokens": [
            _means(kind, before.cache.tokens[kind], after.cache.tokens[kind], z)
            for kind in _cache_kinds(*sides)
        ],
    }


def _cache_kinds(*sides: Requests) -> list[str]:
    return list(sides[0].cache.tokens) if min(len(side.cache) for side in sides) >= 2 else []


def _objectives(before: Requests, after: Requests, z: float) -> list[Row]:
    """Those that are the same on both sides."""
    earlier, later = before.objectives(), after.objectives()
    return [
        _row(f"{kind} within {limit_s:g} s", *(_rate(*side[kind, limit_s], z) for side in (earlier, later)))
        | {"objective": kind, "limit_s": limit_s}
        for kind, limit_s in earlier
        if (kind, limit_s) in later
    ]


def _phases(*sides: Requests) -> list[str]:
    if not all(side.has_phases for side in sides):
        return []
    return [phase for phase in PHASES if any(any(side.phase_column(phase)) for side in sides)]


def _causes(*sides: Requests) -> list[str]:
    if any(side.with_breakdown + len(side.unexplained) < len(side) for side in sides):
        return []
    return sorted({cause for side in sides for _, _, cause in side.parts})


def _explained_means(
    sides: Sequence[Requests], names: list[str], column: Callable[[Requests, str], Sequence[float]], z: float
) -> list[Row]:
    """Of accepted requests. An explanation that stands for several requests is still one observation."""
    sizes = [side.unexplained.effective_accepted for side in sides]
    if min(sizes) < 2 or any(
        side.unexplained.unrepresented_s > _MOST_WITHOUT_A_CAUSE * sum(side.durations_s) for side in sides
    ):
        return []
    masks = [
        bytes(
            code == ACCEPTED and state != UNREPRESENTED
            for code, state in zip(side.outcomes, side.unexplained.states, strict=True)
        )
        for side in sides
    ]
    rows = []
    for name in names:
        first, second = (
            list(compress(column(side, name), mask)) for side, mask in zip(sides, masks, strict=True)
        )
        rows.append(_means(name, first, second, z, sizes))
    return rows


def _largest_move_first(row: Row) -> tuple[bool, float]:
    return not row["moved"], -abs(row["change"])


def _row(name: str, before: Bounds, after: Bounds) -> Row:
    """The interval of a difference from those of its two terms (Newcombe's method)."""
    change = after[0] - before[0]
    low = change - math.hypot(after[0] - after[1], before[2] - before[0])
    high = change + math.hypot(after[2] - after[0], before[0] - before[1])
    bounds = {"low": low if math.isfinite(low) else None, "high": high if math.isfinite(high) else None}
    return {
        "name": name,
        "before": before[0],
        "after": after[0],
        "change": change,
        **bounds,
        "moved": low > 0 or high < 0,
    }


def _rate(hits: int, count: int, z: float) -> Bounds:
    """Wilson's interval, which holds at 0% and at 100% too."""
    middle = (hits + z * z / 2) / (count + z * z)
    half = z * math.sqrt(hits * (count - hits) / count + z * z / 4) / (count + z * z)
    return hits / count, middle - half, middle + half


def _percentile(ordered: Sequence[float], percent: int, z: float) -> Bounds:
    """From the ranks alone. A small sample does not bound a high percentile from above."""
    count, share = len(ordered), percent / 100
    reach = z * math.sqrt(count * share * (1 - share))
    low, high = math.floor(count * share - reach), math.ceil(count * share + reach) + 1
    return (
        nearest_rank(ordered, percent),
        ordered[low - 1] if low >= 1 else 0,
        ordered[high - 1] if high <= count else math.inf,
    )


def _means(
    name: str, before: Sequence[float], after: Sequence[float], z: float, sizes: Sequence[float] = ()
) -> Row:
    """Welch's interval. `sizes` are the numbers of independent observations, if not all of them are."""
    sizes = sizes or (len(before), len(after))
    means = [math.fsum(side) / len(side) for side in (before, after)]
    errors = [
        math.fsum((value - mean) ** 2 for value in side) / len(side) / (size - 1)
        for side, mean, size in zip((before, after), means, sizes, strict=True)
    ]
    spread = errors[0] ** 2 / (sizes[0] - 1) + errors[1] ** 2 / (sizes[1] - 1)
    t = _student(z, sum(errors) ** 2 / spread) if spread else z
    first, second = (
        (mean, mean - t * math.sqrt(error), mean + t * math.sqrt(error))
        for mean, error in zip(means, errors, strict=True)
    )
    return _row(name, first, second)


def _student(z: float, freedom: float) -> float:
    """The t that leaves the same tail as z, by Wallace's approximation."""
    exponent = (z * (8 * freedom + 3) / (8 * freedom + 1)) ** 2 / freedom
    return math.sqrt(freedom * math.expm1(exponent))
