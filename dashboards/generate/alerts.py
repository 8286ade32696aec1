"""Every alert, defined once. Prometheus' rules, Grafana's rules and the runbook are all written from here."""

from dataclasses import dataclass

from dashboards.generate.queries import AGENT, count, slow_count, slow_share
from meshtrace.diagnosis.causes import CAUSES

_WINDOW = "10m"
_FEWEST = 5  # Requests. An agent may serve only a few a minute, and one slow request is no trend.
_VERDICT = f"{AGENT}, phase, domain, cause"
_WHO = "{{ .Labels.service_name }}, {{ .Labels.agent }}"


@dataclass(frozen=True)
class Condition:
    query: str
    test: str
    labels: str = AGENT  # All of them are among those of the first condition.


@dataclass(frozen=True)
class Alert:
    name: str
    summary: str
    evidence: str  # VALUE stands for the first condition's value.
    lever: str
    fires_when: str
    check: str
    conditions: tuple[Condition, ...]
    severity: str = "warning"
    pending: str = "2m"
    trace_tags: str | None = None  # What finds the traces that show it.


def alerts(objective_s, target):
    yield from (_cause(cause, objective_s, target) for cause in CAUSES.values() if cause.alert)
    yield _phase_changed()
    yield _warning(
        "HbmNearlyFull",
        "hbm_nearly_full",
        "the GPU's memory is nearly full",
        "Free memory, or shorten the context, before the next longer prompt no longer fits.",
        "`nvidia-smi` lists the processes that hold it. vLLM claims its memory at start, and never raises this.",
    )
    yield _warning(
        "PromptsTruncated",
        "prompt_truncated",
        "the engine silently cuts prompts",
        "Raise num_ctx, or send less.",
        "These answers were made without a part of their prompt, so treat them as wrong.",
    )
    yield _burn("LatencyBurnsFast", "1h", "5m", 14.4, "critical", objective_s, target)
    yield _burn("LatencyBurnsSlowly", "6h", "30m", 6, "warning", objective_s, target)
    yield _outcomes(
        "Failures", "error|timeout", "fail", 5, "critical", "The traces' error.type names the error."
    )
    yield _outcomes(
        "Rejections", "rejected", "are rejected", 20, "warning", "The traces give the reject_reason."
    )
    yield from _own_health()


def _cause(registered, objective_s, target):
    cause, alert = registered.name, registered.alert
    requests, seconds = (
        count(f'meshtrace_bottleneck_{unit}_total{{cause="{cause}"}}', _WINDOW, _VERDICT)
        for unit in ("requests", "seconds")
    )
    everything = count("meshtrace_bottleneck_requests_total", _WINDOW)
    conditions = [
        Condition(f"{seconds} / ({requests} > 0)", ">= 1", _VERDICT),
        Condition(requests, f">= {_FEWEST}", _VERDICT),
        Condition(f"{requests} / on ({AGENT}) group_left () ({everything} > 0)", "> 0.3", _VERDICT),
    ]
    when = f"In 10 minutes, `{cause}` is the verdict of over 30% of requests and of at least {_FEWEST}, at 1 s or more each"
    if alert.only_when_slow:
        conditions.append(Condition(slow_share(objective_s, _WINDOW), f"> {1 - target:.4g}"))
        when += ", and the latency objective is missed"
    return Alert(
        alert.name,
        f"{_WHO}: {{{{ .Labels.phase }}}} is slow: {registered.meaning}",
        "Over 30% of the last 10 minutes' requests had this verdict. Each spent VALUE s in {{ .Labels.phase }}.",
        registered.advice,
        when,
        alert.check,
        tuple(conditions),
        trace_tags=f'{{"meshtrace.bottleneck.cause":"{cause}"}}',
    )


def _phase_changed():
    series, by = "meshtrace_bottleneck_requests_total", f"{AGENT}, phase"
    now, all_now = count(series, "30m", by), count(series, "30m")
    then, all_then = (f"sum by ({labels}) (increase({series}[6h] offset 30m))" for labels in (by, AGENT))
    earlier_share = f"({then} / on ({AGENT}) group_left () ({all_then} > 0)) or 0 * {now}"
    return Alert(
        "BindingPhaseChanged",
        f"{_WHO}: {{{{ .Labels.phase }}}} now binds most requests",
        "It was the bottleneck of VALUE% of the last 30 minutes' requests, and under 20% in the 6 hours before.",
        "Find what changed: the Releases dashboard compares bundles.",
        "One phase binds over 60% of 30 minutes' requests and at least 20, after under 20% in the 6 hours before",
        "It may be an improvement: when the worst phase shrinks, the next one binds.",
        (
            Condition(f"100 * {now} / on ({AGENT}) group_left () ({all_now} > 0)", "> 60", by),
            Condition(now, ">= 20", by),
            Condition(earlier_share, "< 0.2", by),
            Condition(f"{all_then} or 0 * {all_now}", ">= 20"),
        ),
        severity="info",
        pending="5m",
    )


def _warning(name, warning, summary, lever, check):
    return Alert(
        name,
        f"{_WHO}: {summary}",
        "VALUE requests had this warning in the last 10 minutes.",
        lever,
        f"At least 3 requests in 10 minutes carry `{warning}`",
        check,
        (Condition(count(f'meshtrace_warnings_total{{warning="{warning}"}}', _WINDOW), ">= 3"),),
    )


def _burn(name, long, short, rate, severity, objective_s, target):
    percent = f"{min(100 * rate * (1 - target), 90):.4g}"
    return Alert(
        name,
        f"{_WHO}: too many requests take over {objective_s:g} s",
        f"VALUE% of the requests in the last {long} did. The objective allows {100 * (1 - target):.4g}%.",
        "Open What is slow, and act on the cause that costs most seconds.",
        f"Over {percent}% of requests take over {objective_s:g} s, both in {long} and in {short}, and at least {_FEWEST} do",
        "Every attempt counts, whatever its outcome. An alert about a cause usually comes with it.",
        (
            Condition(f"100 * {slow_share(objective_s, long)}", f"> {percent}"),
            Condition(f"100 * {slow_share(objective_s, short)}", f"> {percent}"),
            Condition(slow_count(objective_s, long), f">= {_FEWEST}"),
        ),
        severity,
    )


def _outcomes(name, outcomes, verb, percent, severity, check):
    bad = count(f'meshtrace_requests_total{{outcome=~"{outcomes}"}}', _WINDOW)
    return Alert(
        name,
        f"{_WHO}: requests {verb}",
        "VALUE% of the last 10 minutes' requests ended that way.",
        "Fix the commonest reason, or roll back the bundle that brought it.",
        f"Over {percent}% of 10 minutes' requests {verb}, and at least {_FEWEST}",
        check,
        (
            Condition(f"100 * {bad} / ({count('meshtrace_requests_total', _WINDOW)} > 0)", f"> {percent}"),
            Condition(bad, f">= {_FEWEST}"),
        ),
        severity,
        trace_tags='{"error":"true"}' if "error" in outcomes else '{"meshtrace.outcome":"rejected"}',
    )


def _own_health():
    by = "service_name, reason"
    yield Alert(
        "Drops",
        "{{ .Labels.service_name }}: meshtrace is dropping data ({{ .Labels.reason }})",
        "It dropped VALUE items in the last 5 minutes. The app is not affected.",
        "Run `meshtrace doctor` beside the app.",
        "`meshtrace_dropped_total` keeps growing for 10 minutes",
        "[Limits](limits.md) explains each reason.",
        (Condition(count("meshtrace_dropped_total", "5m", by), "> 0", by),),
        pending="10m",
    )
    by = "service_name, instance, sampler"
    yield Alert(
        "SamplerDown",
        "{{ .Labels.service_name }}: no readings from {{ .Labels.sampler }} on {{ .Labels.instance }}",
        "meshtrace_sampler_up is VALUE, so verdicts that need these readings are unknown.",
        "Run `meshtrace doctor` on that host.",
        "A source of readings that exists has failed for 10 minutes",
        "For nvml, a GPU that has fallen off the bus, or a driver that was updated without a reboot.",
        (Condition(f"min by ({by}) (meshtrace_sampler_up)", "< 1", by),),
        pending="10m",
    )
    by = "service_name"
    minutes = f"count_over_time((group by ({by}) (meshtrace_info))[2h:1m])"
    yield Alert(
        "Silent",
        "{{ .Labels.service_name }}: meshtrace has stopped reporting",
        "No metrics have arrived for VALUE minutes. Until they do, no other alert can fire.",
        "Check that the service runs, then the Collector or the scrape.",
        "A service that reported for 30 minutes of the last 2 hours has sent nothing for 10",
        "An idle service still reports. One that was retired stops alerting within 2 hours.",
        (
            Condition(
                f"(time() - max by ({by}) (max_over_time(timestamp(meshtrace_info)[2h:1m]))) / 60", "> 10", by
            ),
            Condition(minutes, ">= 30", by),
        ),
    )
