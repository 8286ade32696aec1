"""What a replay came to, and the search for the highest load that meets the objectives."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from meshtrace import units
from meshtrace.bench.replay import Played
from meshtrace.bench.traffic import Traffic
from meshtrace.json_fields import Json
from meshtrace.records.objectives import Objective, of_agent
from meshtrace.report.percentiles import spread

_MET_SHARE = 0.95
_MOST_LOAD = 64
_PRECISION = 1.2  # The search ends once the load that failed is within this factor of one that passed.
_FEWEST_TOKENS_SHARE = 0.8


def recorded(traffic: Traffic) -> Json:
    requests, calls = traffic.requests, traffic.calls
    active_s = sum(one[-1].end_s - one[0].start_s for one in traffic.conversations)
    return {
        "requests": len(requests),
        "failed": sum(not one.accepted for one in requests),
        "conversations": active_s / traffic.duration_s if traffic.duration_s else 1,
        "latency_s": spread(one.end_s - one.start_s for one in requests if one.accepted),
        "cache_hit_share": _hit_share((one.cached_tokens, one.input_tokens) for one in calls),
        "output_tokens": sum(one.output_tokens for one in calls) / len(calls),
    }


def replayed(played: Played, objectives: Mapping[str, Objective]) -> Json:
    timelines = [one.timeline for one in played.finished]
    calls = [span.call for one in timelines for span in one.spans if span.call]
    # The waits between calls are only acted out, so they are no cause.
    seconds: Counter[tuple[str, str, str]] = Counter()
    waits_s = 0.0
    for one in played.finished:
        for part in one.assessment.diagnosis.breakdown if one.assessment else ():
            if part.phase in ("tool", "other"):
                waits_s += part.seconds
            else:
                seconds.update({(part.phase, part.domain, part.cause): part.seconds})
    figures = {
        "load": played.load,
        "requests": len(timelines),
        "failed": played.errors.total(),
        "errors": dict(played.errors.most_common(3)),
        "conversations": played.conversations,
        "latency_s": spread(one.root.duration_s for one in timelines if one.root.outcome == "accepted"),
        "cache_hit_share": _hit_share(
            (one.cache.hit_tokens if one.cache else None, one.input_tokens or 0) for one in calls
        ),
        "output_tokens": sum(one.output_tokens or 0 for one in calls) / max(len(calls), 1),
        "waits_share": waits_s / (waits_s + seconds.total() or 1),
        "breakdown": [
            {"phase": phase, "domain": domain, "cause": cause, "share": spent_s / seconds.total()}
            for (phase, domain, cause), spent_s in seconds.most_common(3)
            if spent_s
        ],
    }
    return figures | {"missed": list(_missed(played, objectives))}


def warnings(traffic: Traffic, runs: Iterable[Json]) -> Iterator[str]:
    if not traffic.has_prefixes:
        yield (
            "This journal is from an earlier release, which did not record which prompts share a prefix. "
            "No replayed prompt shares one, so prefill may take longer than it did."
        )
    if cut := sum(one.is_cut for one in traffic.requests):
        yield (
            f"Only the beginning of {cut} of the requests is replayed, so their latencies are too low. "
            "To replay them whole, raise --duration."
        )
    if guessed := sum(one.is_guessed for one in traffic.calls):
        yield f"{guessed:,} of the recorded calls had failed, so their lengths are estimates."
    endpoints = Counter(model for model, _ in {(one.model, one.endpoint) for one in traffic.calls})
    if (most := max(endpoints.values())) > 1:
        yield f"The recorded calls went to {most} endpoints, and this one engine gets all of them."
    wanted = recorded(traffic)["output_tokens"]
    for run in runs:
        if not run["failed"] and run["output_tokens"] < _FEWEST_TOKENS_SHARE * wanted:
            yield (
                f"At {run['load']:g}x the model ended its answers after {run['output_tokens']:.0f} tokens "
                f"on average, where the recorded ones had {wanted:.0f}, so the replay is too light."
            )
        if run["missed"] and run["waits_share"] > 0.5:
            yield (
                f"At {run['load']:g}x, {run['waits_share']:.0%} of the requests' time was the recorded waits "
                "for tools and the app, which no engine shortens. The causes here are those of the rest."
            )
        yield from (f"At {run['load']:g}x, {count} failed: {why}" for why, count in run["errors"].items())


def search(meets: Callable[[float], bool], conversations: int) -> None:
    """Doubles or halves the load until it has one that passes and one that fails, and then bisects."""
    passed, failed, wanted = 0, math.inf, conversations  # In conversations, which come whole.
    while passed < wanted < failed and 1 / _MOST_LOAD <= wanted / conversations <= _MOST_LOAD:
        if meets(float(f"{wanted / conversations:.3g}")):
            passed = wanted
        else:
            failed = wanted
        if failed <= _PRECISION * passed:
            return
        wanted = 2 * passed if failed == math.inf else round(math.sqrt(passed * failed) or failed / 2)


def capacity(runs: Iterable[Json]) -> Json:
    ordered = sorted(runs, key=lambda run: run["load"])
    beyond = next((run for run in ordered if run["missed"]), None)
    within = [run for run in ordered if beyond is None or run["load"] < beyond["load"]]
    return {
        "load": within[-1]["load"] if within else None,
        "conversations": within[-1]["conversations"] if within else None,
        "beyond": beyond and {key: beyond[key] for key in ("load", "missed", "breakdown")},
    }


def _hit_share(prompts: Iterable[tuple[int | None, int]]) -> float | None:
    known = [(hit, tokens) for hit, tokens in prompts if hit is not None and tokens]
    return sum(hit for hit, _ in known) / sum(tokens for _, tokens in known) if known else None


def _missed(played: Played, objectives: Mapping[str, Objective]) -> Iterator[str]:
    judged: dict[tuple[str, str, float], list[bool]] = {}
    for timeline in (one.timeline for one in played.finished):
        root = timeline.root
        if objective := of_agent(objectives, root.name):
            for kind, met in objective.judge(root.outcome, root.duration_s, timeline.first_useful_s):
                judged.setdefault((root.name, kind, getattr(objective, f"{kind}_s")), []).append(met)
    for (agent, kind, limit_s), met_each in judged.items():
        if sum(met_each) < _MET_SHARE * len(met_each):
            what = "ended" if kind == "duration" else "gave their first useful output"
            limit = units.seconds(limit_s)
            yield f"{sum(met_each) or 'none'} of {agent}'s {len(met_each)} requests {what} within {limit}"
