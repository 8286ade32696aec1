"""Every alert, defined once. Prometheus' rules, Grafana's rules and the runbook are all written from here."""

from dataclasses import dataclass

from dashboards.generate.queries import (
    AGENT,
    count,
    missed_count,
    missed_share,
    slow_count,
    slow_share,
    without_own_objective,
)
from meshtrace.diagnosis.causes import CAUSES

_WINDOW = "10m"
_FEWEST = 5  # Requests. An agent may serve only a few a minute, and one slow request is no trend.
_VERDICT = f"{AGENT}, phase, domain, cause"
_SERVER = "service_name, server_address, server_port"
_ENGINE = "{{ .Labels.service_name }}: the engine at {{ .Labels.server_address }}:{{ .Labels.server_port }}"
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
    yield from _stuck()
    yield _calls_fail()
    yield from (_cause(cause, objective_s, target) for cause in CAUSES.values() if cause.alert)
    yield _phase_changed()
    yield _release_slower()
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
    yield _own_burn("ObjectiveBurnsFast", "1h", "5m", 14.4, "critical", target)
    yield _own_burn("ObjectiveBurnsSlowly", "6h", "30m", 6, "warning", target)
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
    subjects = count(
        f'meshtrace_bottleneck_subject_requests_total{{cause="{cause}"}}', _WINDOW, f"{AGENT}, subject"
    )
    each = f"({seconds} / ({requests} > 0))"
    named = f"{each} * on ({AGENT}) group_left (subject) (topk by ({AGENT}) (1, {subjects} > 0) ^ 0)"
    conditions = [
        Condition(f"({named}) or on ({_VERDICT}) {each}", ">= 1", _VERDICT),
        Condition(requests, f">= {_FEWEST}", _VERDICT),
        Condition(f"{requests} / on ({AGENT}) group_left () ({everything} > 0)", "> 0.3", _VERDICT),
    ]
    when = f"In 10 minutes, `{cause}` is the verdict of over 30% of requests and of at least {_FEWEST}, at 1 s or more each"
    if alert.only_when_slow:
        common = without_own_objective(slow_share(objective_s, _WINDOW))
        missed = f"max by ({AGENT}) (label_replace({common}, 'objective', 'common', '', '') or ({missed_share(_WINDOW)}))"
        conditions.append(Condition(missed, f"> {1 - target:.4g}"))
        when += ", and the agent's objective is missed"
    return Alert(
        alert.name,
        f"{_WHO}: {{{{ .Labels.phase }}}} is slow: {registered.meaning}"
        + "{{ with .Labels.subject }} ({{ . }}){{ end }}",
        "Over 30% of the last 10 minutes' requests had this verdict. Each spent VALUE s in {{ .Labels.phase }}.",
        registered.advice,
        when,
        alert.check,
        tuple(conditions),
        trace_tags=f'{{"meshtrace.bottleneck.cause":"{cause}"}}',
    )


def _stuck():
    silence = f"min by ({_SERVER}) (meshtrace_engine_silence_seconds > 0)"
    usual = f"max by ({_SERVER}) (meshtrace_engine_usual_silence_seconds) or {silence} * 0 + 150"
    yield Alert(
        "EngineHung",
        f"{_ENGINE} accepts calls and answers none",
        "It has sent nothing for VALUE s, while calls were waiting for it.",
        "Restart the engine, after saving its log. Give the app's model calls a timeout.",
        "An engine has sent nothing on any call for 45 s, and for twice as long as any of its last 256 answers took to begin. Before its first answer, the limit is 5 minutes",
        "`ps` shows whether its process is stopped or waits for a disk, and `nvidia-smi` whether its GPU answers.",
        (Condition(silence, ">= 45", _SERVER), Condition(f"{silence} / ({usual})", "> 2", _SERVER)),
        "critical",
        "30s",
    )
    by = f"{AGENT}, waits_for, target"
    waits = f"max by ({by}) (meshtrace_longest_wait_seconds)"
    usual = f"histogram_quantile(0.99, sum by ({AGENT}, le) (rate(meshtrace_request_duration_seconds_bucket[6h])))"
    yield Alert(
        "RequestsStuck",
        f"{_WHO}: a request is stuck in {{{{ .Labels.waits_for }}}} {{{{ .Labels.target }}}}",
        "It has had no sign of life from that for VALUE s.",
        "Check what it waits for, and give that wait a timeout.",
        "An open request has waited 5 minutes for one thing, and twice as long as 99% of the agent's requests take in all",
        "The alert's `waits_for` and `target` say where. The request has no trace until it ends.",
        (
            Condition(waits, ">= 300", by),
            Condition(f"{waits} / on ({AGENT}) group_left () ({usual} > 0)", "> 2", by),
        ),
    )


def _calls_fail():
    calls, by = "gen_ai_client_operation_duration_seconds_count", f"{_SERVER}, gen_ai_request_model"
    failed = count(f'{calls}{{error_type!~"|cancelled"}}', "5m", by)
    return Alert(
        "ModelCallsFail",
        f"{_ENGINE} fails calls to {{{{ .Labels.gen_ai_request_model }}}}",
        "VALUE% of the last 5 minutes' calls failed. The app may be hiding that from its own error rate.",
        "Start the engine if it is down. Otherwise, its log has the reason.",
        f"Over half of 5 minutes' calls to one model fail, and at least {_FEWEST}, whether or not the app catches the error",
        "The panel Failed model calls has the error: a connection error means that nothing listens there.",
        (
            Condition(f"100 * {failed} / ({count(calls, '5m', by)} > 0)", "> 50", by),
            Condition(failed, f">= {_FEWEST}", by),
        ),
        "critical",
        "1m",
        '{"error":"true"}',
    )


def _release_slower():
    by, info = f"{AGENT}, bundle", 'max by (service_name, job, instance, bundle) (meshtrace_info{bundle!=""})'
    new = f"topk by (job, instance) (1, {info} unless on (service_name, bundle) last_over_time(meshtrace_info[1h] offset 3h))"
    series = 'meshtrace_request_duration_seconds_%s{outcome="accepted"}'
    seconds, requests = (
        f"sum by ({by}) (increase({series % part}[30m]) * on (job, instance) group_left (bundle) {new})"
        for part in ("sum", "count")
    )
    seconds_then, requests_then = (
        f"sum by ({AGENT}) (increase({series % part}[3h] offset 3h))" for part in ("sum", "count")
    )
    mean = f"({seconds} / ({requests} > 0))"
    mean_then = f"({seconds_then} / ({requests_then} > 0) or max by ({AGENT}) {mean})"
    return Alert(
        "ReleaseSlower",
        f"{_WHO}: bundle {{{{ .Labels.bundle }}}} is slower than what ran before",
        "Its accepted requests take VALUE% longer on average than those of 3 to 6 hours ago.",
        "Compare the two bundles, and roll back if the new one is the cause.",
        "A bundle that is under 3 hours old has a mean latency over 50% above that of 3 to 6 hours ago, with 30 accepted requests on each side",
        "The Releases dashboard has the time by cause for each bundle. More traffic can look the same.",
        (
            Condition(f"100 * {mean} / on ({AGENT}) group_left () {mean_then} - 100", "> 50", by),
            Condition(requests, ">= 30", by),
            Condition(f"{requests_then} or 0 * max by ({AGENT}) ({requests})", ">= 30"),
        ),
        pending="15m",
    )


def _own_burn(name, long, short, rate, severity, target):
    percent, by = f"{min(100 * rate * (1 - target), 90):.4g}", f"{AGENT}, objective"
    return Alert(
        name,
        f"{_WHO}: too many requests miss the {{{{ .Labels.objective }}}} objective",
        f"VALUE% of the requests in the last {long} did. The target allows {100 * (1 - target):.4g}%.",
        "Open What is slow, and act on the cause that costs most seconds.",
        f"Over {percent}% of an agent's requests miss one of its own objectives, both in {long} and in {short}, and at least {_FEWEST} do",
        "A request that fails misses too. An alert about a cause usually comes with it.",
        (
            Condition(f"100 * {missed_share(long)}", f"> {percent}", by),
            Condition(f"100 * {missed_share(short)}", f"> {percent}", by),
            Condition(missed_count(long), f">= {_FEWEST}", by),
        ),
        severity,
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
        f"For an agent that sets no objective on its duration, over {percent}% of requests take over {objective_s:g} s, both in {long} and in {short}, and at least {_FEWEST} do",
        "Every attempt counts, whatever its outcome. An alert about a cause usually comes with it.",
        (
            Condition(without_own_objective(f"100 * {slow_share(objective_s, long)}"), f"> {percent}"),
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
        "The manual's page on limits explains each reason.",
        (
            Condition(
                count('meshtrace_dropped_total{reason!~"prompt_analysis|stage_span"}', "5m", by), "> 0", by
            ),
        ),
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
