"""Every alert, defined once. Prometheus' rules, Grafana's rules and the runbook are all written from here."""

from dataclasses import dataclass

from dashboards.generate.queries import (
    AGENT,
    count,
    grown,
    missed_count,
    missed_share,
    on_each_host,
    slow_count,
    slow_share,
    unless_called_by_a_traced_service,
    without_own_objective,
)
from meshtrace.diagnosis.causes import CAUSES

_WINDOW = "10m"
_FEWEST = 5  # Requests. An agent may serve only a few a minute, and one slow request is no trend.
_VERDICT = f"{AGENT}, phase, domain, cause"
_SERVER = "service_name, server_address, server_port"
_ENGINE = "{{ .Labels.service_name }}: the engine at {{ .Labels.server_address }}:{{ .Labels.server_port }}"
_WHO = "{{ .Labels.service_name }}, agent {{ .Labels.agent }}"
_FIX = "{{ with .Labels.fix }}. {{ . }}{{ end }}"
_SPANS = {"1h": "hour", "6h": "6 hours"}
_OPEN_THE_DASHBOARD = 'Open the dashboard "What is slow". Its panel "What to change first" has the fixes.'
_ABOUT_ENGINES = ("overload", "batching", "prefill_interference", "kv_cache_full", "prefix_cache_miss")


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
    dashboard: str = "meshtrace-slow"
    has_a_fix: bool = False  # Its `fix` label, where there is one, takes the place of `lever`.
    figures: tuple[tuple[str, str], ...] = ()  # More sentences with a VALUE, and their queries by agent.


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
        "the engine cuts prompts that do not fit its context",
        "Raise the context size (num_ctx on Ollama), or send a shorter prompt.",
        "These answers were made without a part of their prompt, so treat them as wrong.",
    )
    yield _warning(
        "StreamsBuffered",
        "stream_buffered",
        "streamed tokens reach the app long after the engine made them",
        "Turn off buffering and compression in the proxy in front of the engine: `proxy_buffering off` in nginx.",
        "Call the engine directly with `curl --no-buffer`, and then through the proxy.",
    )
    yield _burn("LatencyBurnsFast", "1h", "5m", 14.4, "critical", objective_s, target)
    yield _burn("LatencyBurnsSlowly", "6h", "30m", 6, "warning", objective_s, target)
    yield _own_burn("ObjectiveBurnsFast", "1h", "5m", 14.4, "critical", target)
    yield _own_burn("ObjectiveBurnsSlowly", "6h", "30m", 6, "warning", target)
    yield _outcomes(
        "Failures",
        "error|timeout",
        "fail",
        "failed or timed out",
        5,
        "critical",
        "The traces' error.type names the error.",
    )
    yield _outcomes(
        "Rejections",
        "rejected",
        "are rejected",
        "were rejected by the app's own check",
        20,
        "warning",
        "The traces give the reject_reason.",
    )
    yield from _own_health()


def _cause(registered, objective_s, target):
    cause, alert = registered.name, registered.alert
    requests, seconds = (
        count(f'meshtrace_bottleneck_{unit}_total{{cause="{cause}"}}', _WINDOW, _VERDICT)
        for unit in ("requests", "seconds")
    )
    everything = count("meshtrace_bottleneck_requests_total", _WINDOW)
    each = f"{seconds} / ({requests} > 0)"
    # A tradeoff is open to any request, so it says nothing about this cause.
    for series, labels in (
        (f'meshtrace_bottleneck_subject_requests_total{{cause="{cause}"}}', "subject"),
        (f'meshtrace_fix_requests_total{{cause="{cause}", kind!="tradeoff"}}', "kind, fix"),
    ):
        each += _with_commonest(
            series, labels, count(f'meshtrace_bottleneck_requests_total{{cause="{cause}"}}', _WINDOW)
        )
    its_own, all_time = (
        count(f"meshtrace_cause_seconds_total{which}", _WINDOW) for which in (f'{{cause="{cause}"}}', "")
    )
    figures = [("In all, this cause took VALUE% of the agent's time.", f"100 * {its_own} / ({all_time} > 0)")]
    conditions = [
        Condition(each, ">= 1", _VERDICT),
        Condition(requests, f">= {_FEWEST}", _VERDICT),
        Condition(f"{requests} / on ({AGENT}) group_left () ({everything} > 0)", "> 0.3", _VERDICT),
    ]
    when = f"In 10 minutes, `{cause}` is the verdict of over 30% of the explained requests and of at least {_FEWEST}, at 1 s or more each"
    if alert.only_when_slow:
        common = without_own_objective(slow_share(objective_s, _WINDOW))
        missed = f"max by ({AGENT}) (label_replace({common}, 'objective', 'common', '', '') or ({missed_share(_WINDOW)}))"
        conditions.append(Condition(missed, f"> {1 - target:.4g}"))
        when += ", and the agent's objective is missed"
    return Alert(
        alert.name,
        f"{_WHO}: {registered.meaning}" + "{{ with .Labels.subject }} ({{ . }}){{ end }}" + _FIX,
        "This was the main cause in over 30% of the requests that were explained in the last 10 minutes. On average, each spent VALUE s in {{ .Labels.phase }}.",
        registered.advice,
        when,
        alert.check,
        tuple(conditions),
        trace_tags=f'{{"meshtrace.bottleneck.cause":"{cause}"}}',
        dashboard="meshtrace-engines" if cause in _ABOUT_ENGINES else "meshtrace-slow",
        has_a_fix=True,
        figures=(*figures, *(_cache_figures() if cause == "prefix_cache_miss" else ())),
    )


def _with_commonest(series, labels, requests):
    """A factor of 1 for each agent, which adds the commonest labels if a fifth of `requests` had them."""
    commonest = f"topk by ({AGENT}) (1, {count(series, _WINDOW, f'{AGENT}, {labels}')})"
    factor = f"({commonest} > on ({AGENT}) group_left () 0.2 * {requests}) ^ 0 or on ({AGENT}) {requests} ^ 0"
    return f" * on ({AGENT}) group_left ({labels}) ({factor})"


def _cache_figures():
    sentences = {
        "hit": "The cache had VALUE prompt tokens (hit).",
        "miss": "VALUE had been sent before and were evaluated again (miss).",
        "new": "VALUE were new.",
    }
    return tuple(
        (sentence, count(f'meshtrace_prompt_tokens_total{{cache="{kind}"}}', _WINDOW))
        for kind, sentence in sentences.items()
    )


def _stuck():
    silence = f"min by ({_SERVER}) ({on_each_host('meshtrace_engine_silence_seconds > 0')})"
    usual = f"max by ({_SERVER}) ({on_each_host('meshtrace_engine_usual_silence_seconds')}) or {silence} * 0 + 150"
    yield Alert(
        "EngineHung",
        f"{_ENGINE} is hung: it accepts calls and answers none",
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
        f"{_WHO}: a request is stuck, waiting for {{{{ .Labels.waits_for }}}} {{{{ .Labels.target }}}}",
        "Nothing has come back for VALUE s.",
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
    failed, ended = (
        f"sum by ({by}) ({on_each_host(grown(series, '5m', cautious=True))})"
        for series in (f'{calls}{{error_type!~"|cancelled"}}', calls)
    )
    return Alert(
        "ModelCallsFail",
        f"{_ENGINE} fails calls to {{{{ .Labels.gen_ai_request_model }}}}",
        "VALUE% of the calls in the last 5 minutes failed. If the app catches these errors, its own error rate does not show them.",
        "Start the engine if it is down. If it is up, the traces give the status and the type of its error.",
        f"In 5 minutes, over half of the calls to one model at one engine fail, and at least {_FEWEST}. A call counts when it ends, even if the app catches the error or its request is still open",
        'The panel "Failed model calls" has the error. A connection error means that nothing listens there.',
        (
            Condition(f"100 * {failed} / ({ended} > 0)", "> 50", by),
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
        f"{_WHO}: bundle {{{{ .Labels.bundle }}}} is slower than the previous release",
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
        f"VALUE% of the requests in the last {_SPANS[long]} missed the {{{{ .Labels.objective }}}} objective. The target allows {100 * (1 - target):.4g}%.",
        _OPEN_THE_DASHBOARD,
        f"Over {percent}% of an agent's requests miss one of its own objectives, both in {long} and in {short}, and at least {_FEWEST} do",
        "A failed request counts as a miss. An alert about a cause usually comes with it.",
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
        f"{_WHO}: {{{{ .Labels.phase }}}} is now the bottleneck of most requests",
        "It was the bottleneck of VALUE% of the requests that were explained in the last 30 minutes, and of under 20% in the 6 hours before.",
        "Find what changed: the Releases dashboard compares bundles.",
        "In 30 minutes, one phase is the bottleneck of over 60% of the explained requests and of at least 20, after under 20% in the 6 hours before",
        "It may be an improvement: when the worst phase shrinks, the next one becomes the bottleneck.",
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
        f"VALUE% of the requests in the last {_SPANS[long]} took over {objective_s:g} s. The target allows {100 * (1 - target):.4g}%.",
        _OPEN_THE_DASHBOARD,
        f"For an agent that sets no objective on its duration, over {percent}% of requests take over {objective_s:g} s, both in {long} and in {short}, and at least {_FEWEST} do. An agent whose requests come from another traced service is left to that service's alert",
        "Every attempt counts, whatever its outcome. An alert about a cause usually comes with it.",
        (
            Condition(without_own_objective(f"100 * {slow_share(objective_s, long)}"), f"> {percent}"),
            Condition(f"100 * {slow_share(objective_s, short)}", f"> {percent}"),
            Condition(
                unless_called_by_a_traced_service(slow_count(objective_s, long), short), f">= {_FEWEST}"
            ),
        ),
        severity,
    )


def _outcomes(name, outcomes, verb, past, percent, severity, check):
    bad = count(f'meshtrace_requests_total{{outcome=~"{outcomes}"}}', _WINDOW)
    share, has_a_fix = (
        f"100 * {bad} / ({count('meshtrace_requests_total', _WINDOW)} > 0)",
        "error" in outcomes,
    )
    if has_a_fix:
        share += _with_commonest('meshtrace_fix_requests_total{cause="call_failed"}', "kind, fix", bad)
    return Alert(
        name,
        f"{_WHO}: requests {verb}" + _FIX * has_a_fix,
        f"VALUE% of the requests in the last 10 minutes {past}.",
        "Open the traces, and fix the most common reason, or roll back the bundle that brought it.",
        f"In 10 minutes, over {percent}% of the requests {verb}, and at least {_FEWEST}",
        check,
        (
            Condition(share, f"> {percent}"),
            Condition(bad, f">= {_FEWEST}"),
        ),
        severity,
        trace_tags='{"error":"true"}' if "error" in outcomes else '{"meshtrace.outcome":"rejected"}',
        has_a_fix=has_a_fix,
    )


def _own_health():
    by = "service_name"
    unexplained = count('meshtrace_dropped_total{reason="verdict"}', _WINDOW, by)
    yield Alert(
        "Unexplained",
        "{{ .Labels.service_name }}: meshtrace's analyser has fallen behind, and explains only some requests",
        "VALUE% of the requests in the last 10 minutes have no explanation. They are still counted, and the app is not affected.",
        "Give the analyser more CPU time, or spread the traffic over more hosts.",
        f"In 10 minutes, over 20% of the requests are counted but not explained, and at least {_FEWEST}",
        "Alerts about failures, latency and objectives are still exact. Alerts about a cause or a warning see only the explained requests, so they may stay silent.",
        (
            Condition(
                f"100 * {unexplained} / ({count('meshtrace_requests_total', _WINDOW, by)} > 0)", "> 20", by
            ),
            Condition(unexplained, f">= {_FEWEST}", by),
        ),
        pending="5m",
    )
    by = "service_name, reason"
    yield Alert(
        "Drops",
        "{{ .Labels.service_name }}: meshtrace is dropping data ({{ .Labels.reason }})",
        "It dropped VALUE items in the last 5 minutes. The app is not affected.",
        "Run `meshtrace doctor` beside the app.",
        "`meshtrace_dropped_total` keeps growing for 10 minutes, for any reason but `verdict`",
        "With `analyser_lost`, the analyser's process died or stalled. With `worker_lost`, one of the app's processes ended without saying how its requests did. For both, look for kills in the kernel's log. The manual's page on limits explains the other reasons.",
        (Condition(count('meshtrace_dropped_total{reason!="verdict"}', "5m", by), "> 0", by),),
        pending="10m",
    )
    by = "service_name, instance, sampler"
    yield Alert(
        "SamplerDown",
        "{{ .Labels.service_name }}: no readings from {{ .Labels.sampler }} on {{ .Labels.instance }}",
        "Verdicts that need these readings say unknown (meshtrace_sampler_up is VALUE). The app is not affected.",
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
