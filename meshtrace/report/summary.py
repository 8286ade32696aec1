"""One agent's requests as plain data. `--json` prints it; the terminal and the page only lay it out."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress, groupby

from meshtrace.json_fields import Json
from meshtrace.records.journal import Line, unix_time
from meshtrace.records.timeline import PHASES
from meshtrace.report.percentiles import spread
from meshtrace.report.requests import OUTCOMES, Requests, subject_of
from meshtrace.report.times import stamp
from meshtrace.report.unexplained import EXPLAINED, UNREPRESENTED

SCHEMA = 1
COLD_S = 0.1  # A `model_load` marker around a model that is already loaded takes far less.
_MOST_SUBJECTS = 20
_DOMAINS = {"hbm": "hbm_bandwidth", "pcie": "pcie_rx", "dram": "dram_bandwidth", "network": "network_rx"}


def summarise(requests: Requests) -> Json:
    durations_s, total = requests.durations_s, len(requests)
    total_s = sum(durations_s)
    loads_s: Sequence[float] = requests.phase_column("model_load")
    if requests.unexplained:  # Those requests are neither cold nor warm.
        pairs = zip(loads_s, requests.unexplained.states, strict=True)
        loads_s = [spent_s if state == EXPLAINED else math.nan for spent_s, state in pairs]
    cold = bytes(spent_s >= COLD_S for spent_s in loads_s)
    warm = (spent_s < COLD_S for spent_s in loads_s)
    latency = {
        "all_attempts": spread(durations_s),
        "accepted": spread(requests.accepted_durations_s()),
        "first_useful": spread(value for value in requests.first_useful_s if not math.isnan(value)),
        "cold": spread(compress(durations_s, cold)),
        "warm": spread(compress(durations_s, warm)) if any(cold) else None,
    }
    phases = {phase: spent_s for phase in PHASES if (spent_s := sum(requests.phase_column(phase)))}
    slowest = heapq.nlargest(math.ceil(total / 20), range(total), key=durations_s.__getitem__)
    counts = {
        name: requests.outcomes.count(code) + requests.untimed[name] for code, name in enumerate(OUTCOMES)
    }
    return {
        "name": requests.name,
        "attempts": requests.attempts,
        "attempts_without_latency": requests.untimed.total(),
        "from": stamp(min(_known(requests.started_at), default=None)),
        "to": stamp(max(_known(requests.started_at), default=None)),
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
        "unexplained": {
            "requests": len(requests.unexplained),
            "represented": requests.unexplained.represented,
            "mean_s": requests.unexplained.unrepresented_s / (total or 1),
            "share": requests.unexplained.unrepresented_s / (total_s or 1),
        },
        "verdicts": _verdicts(requests, range(total)),
        "typical": _commonest(requests, range(total)),
        "slowest_5_percent": _commonest(requests, slowest),
        "subjects": [
            {"cause": cause, "subject": subject, "requests": count}
            for (cause, subject), count in requests.subjects.most_common(_MOST_SUBJECTS)
        ],
        "warnings": dict(requests.warnings.most_common()),
        "objectives": [
            {"objective": kind, "limit_s": limit_s, "met": met, "of": count, "share": met / count}
            for (kind, limit_s), (met, count) in requests.objectives().items()
        ],
        "tokens": requests.conversations.tokens(),
        "cache": requests.cache.summary(),
        "turns": requests.conversations.turns(requests.started_at, durations_s),
        "slowest": [listed(line) for *_, line in sorted(requests.slowest_few, reverse=True)],
        "domains": list(_domains(requests)),
        **requests.levers.summary(total, total_s),
    }


def listed(line: Line) -> Json:
    request, verdict = line.header, line.header.diagnosis
    return {
        "trace_id": request.trace_id,
        "started_at": stamp(unix_time(request.started_at)),
        "duration_s": request.duration_s,
        "outcome": request.outcome,
        "unexplained": request.unexplained,
        "verdict": verdict and {"phase": verdict.phase, "domain": verdict.domain, "cause": verdict.cause},
        "subject": subject_of(line),
    }


def _breakdown(requests: Requests, total_s: float) -> Iterable[Json]:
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


def _verdicts(requests: Requests, indexes: Sequence[int]) -> list[Json]:
    """The most common first."""
    kinds = list(requests.verdicts)
    counts = Counter(map(requests.verdict_codes.__getitem__, indexes))
    return [
        dict(zip(("phase", "domain", "cause"), verdict, strict=True))
        | {"requests": count, "of": len(indexes), "share": count / len(indexes)}
        for code, count in counts.most_common()
        if (verdict := kinds[code])
    ]


def _commonest(requests: Requests, indexes: Sequence[int]) -> Json | None:
    """None where the requests that have no explanation could outnumber it."""
    states, verdicts = requests.unexplained.states, _verdicts(requests, indexes)
    unknown = sum(states[at] == UNREPRESENTED for at in indexes) if requests.unexplained else 0
    return verdicts[0] if verdicts and verdicts[0]["requests"] > unknown else None


def _domains(requests: Requests) -> Iterable[Json]:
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
