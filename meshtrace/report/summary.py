"""One agent's requests as plain data. `--json` prints it; the terminal and the page only lay it out."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from itertools import compress, groupby
from typing import Any

from meshtrace.records.journal import Header, unix_time
from meshtrace.records.timeline import PHASES
from meshtrace.report.percentiles import spread
from meshtrace.report.requests import OUTCOMES, Requests

SCHEMA = 1
COLD_S = 0.1  # A `model_load` marker around a model that is already loaded takes far less.
_DOMAINS = {"hbm": "hbm_bandwidth", "pcie": "pcie_rx", "dram": "dram_bandwidth", "network": "network_rx"}


def summarise(requests: Requests) -> dict[str, Any]:
    durations_s, total = requests.durations_s, len(requests)
    total_s = sum(durations_s)
    cold = bytes(spent_s >= COLD_S for spent_s in requests.phase_column("model_load"))
    latency = {
        "all_attempts": spread(durations_s),
        "accepted": spread(compress(durations_s, (code == 0 for code in requests.outcomes))),
        "first_useful": spread(value for value in requests.first_useful_s if not math.isnan(value)),
        "cold": spread(compress(durations_s, cold)),
        "warm": spread(compress(durations_s, (not one for one in cold))) if any(cold) else None,
    }
    phases = {phase: spent_s for phase in PHASES if (spent_s := sum(requests.phase_column(phase)))}
    verdicts = _verdicts(requests, range(total))
    slowest = heapq.nlargest(math.ceil(total / 20), range(total), key=durations_s.__getitem__)
    counts = {
        name: requests.outcomes.count(code) + requests.untimed[name] for code, name in enumerate(OUTCOMES)
    }
    return {
        "name": requests.name,
        "attempts": requests.attempts,
        "attempts_without_latency": requests.untimed.total(),
        "from": _stamp(min(_known(requests.started_at), default=None)),
        "to": _stamp(max(_known(requests.started_at), default=None)),
        "bundles": sorted(requests.bundles),
        "outcomes": {
            outcome: {"count": count, "share": count / requests.attempts}
            for outcome, count in counts.items()
            if count
        },
        "latency_s": latency,
        "phases": [
            {"phase": phase, "mean_s": spent_s / total, "share": spent_s / (total_s or 1)}
            for phase, spent_s in sorted(phases.items(), key=lambda item: -item[1])
        ],
        "breakdown": sorted(_breakdown(requests, total_s), key=lambda part: -part["seconds"]),
        "requests_with_breakdown": requests.with_breakdown,
        "verdicts": verdicts,
        "typical": verdicts[0] if verdicts else None,
        "slowest_5_percent": next(iter(_verdicts(requests, slowest)), None),
        "warnings": dict(requests.warnings.most_common()),
        "objectives": [
            {"objective": kind, "limit_s": limit_s, "met": met, "of": count, "share": met / count}
            for (kind, limit_s), (met, count) in requests.objectives().items()
        ],
        "tokens": requests.conversations.tokens(),
        "turns": requests.conversations.turns(requests.started_at, durations_s),
        "slowest": [_listed(request) for *_, request in sorted(requests.slowest_few, reverse=True)],
        "domains": list(_domains(requests)),
        **requests.levers.summary(total, total_s),
    }


def _listed(request: Header) -> dict[str, Any]:
    verdict = request.diagnosis
    return {
        "trace_id": request.trace_id,
        "started_at": _stamp(next(iter(_known([unix_time(request.started_at)])), None)),
        "duration_s": request.duration_s,
        "outcome": request.outcome,
        "verdict": verdict and {"phase": verdict.phase, "domain": verdict.domain, "cause": verdict.cause},
    }


def _breakdown(requests: Requests, total_s: float) -> Iterable[dict[str, Any]]:
    for (phase, domain, cause), column in requests.parts.items():
        spent_s = sum(column.seconds)
        yield {
            "phase": phase,
            "domain": domain,
            "cause": cause,
            "seconds": spent_s,
            "mean_s": spent_s / len(requests),
            "share": spent_s / (total_s or 1),
            "requests": sum(1 for _ in groupby(column.requests)),
        }


def _known(times: Iterable[float]) -> Iterable[float]:
    return (at for at in times if not math.isnan(at))


def _stamp(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def _verdicts(requests: Requests, indexes: Sequence[int]) -> list[dict[str, Any]]:
    """The most common first."""
    kinds = list(requests.verdicts)
    counts = Counter(map(requests.verdict_codes.__getitem__, indexes))
    return [
        dict(zip(("phase", "domain", "cause"), verdict, strict=True))
        | {"requests": count, "of": len(indexes), "share": count / len(indexes)}
        for code, count in counts.most_common()
        if (verdict := kinds[code])
    ]


def _domains(requests: Requests) -> Iterable[dict[str, Any]]:
    for domain, figure in _DOMAINS.items():
        for (name, device, source), (count, total, peak) in requests.figures.items():
            if name != figure:
                continue
            ceilings = [
                (totals[1] / totals[0], key[2])
                for key, totals in requests.figures.items()
                if key[:2] == (f"{domain}_ceiling", device) and totals[1]
            ]
            ceiling, ceiling_source = min(
                ceilings, key=lambda one: one[1] != "measured", default=(None, None)
            )
            yield {
                "domain": domain,
                "device": device,
                "n": count,
                "mean_bytes_per_s": total / count,
                "peak_bytes_per_s": peak,
                "source": source,
                "ceiling_bytes_per_s": ceiling,
                "ceiling_source": ceiling_source,
                "share": total / count / ceiling if ceiling else None,
            }
