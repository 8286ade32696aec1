"""The dashboards."""

from dashboards.generate.panels import against_ceiling, bars, board, figure, over_time
from dashboards.generate.queries import grown, on_each_host
from meshtrace.report.wording import MISS_REASONS

_SERVICE = 'service_name=~"$service"'
_AGENT = f'{_SERVICE}, agent=~"$agent"'
_ACCEPTED = f'{_AGENT}, outcome="accepted"'
_STEP, _RANGE = "$__rate_interval", "$__range"
_DURATION = "meshtrace_request_duration_seconds"
_VERDICT = "{{phase}}, {{domain}}: {{cause}}"
_ENGINE = "server_address, server_port"
_ENGINE_NAME = "{{server_address}}:{{server_port}}"


def _count(series, window, by):
    return f"sum by ({by}) {grown(series, window)}"


def _count_by_engine(series, window, by=_ENGINE):
    return f"sum by ({by}) ({on_each_host(grown(series, window))})"


def _rate(series, selector, by):
    return f"sum by ({by}) (rate({series}{{{selector}}}[{_STEP}]))"


def _quantile(share, histogram, selector, by="le"):
    return f"histogram_quantile({share}, {_rate(f'{histogram}_bucket', selector, by)})"


def what_is_slow(objective_s):
    requests, seconds = (f"meshtrace_bottleneck_{unit}_total{{{_AGENT}}}" for unit in ("requests", "seconds"))
    causes, verdict = f"meshtrace_cause_seconds_total{{{_AGENT}}}", "phase, domain, cause"
    judged = f"meshtrace_objective_requests_total{{{_AGENT}}}"
    met = f'meshtrace_objective_requests_total{{{_AGENT}, met="true"}}'
    failed = f'gen_ai_client_operation_duration_seconds_count{{{_SERVICE}, error_type!~"|cancelled"}}'
    attempts = f"sum {grown(f'meshtrace_requests_total{{{_AGENT}}}', _RANGE)}"
    accepted = f"sum {grown(f'meshtrace_requests_total{{{_ACCEPTED}}}', _RANGE)}"
    lost_now = _count(seconds, "10m", verdict)
    explained_rate = f"sum(rate({requests}[{_STEP}]))"
    rows = [
        [
            figure(
                "The main cause now",
                "The verdict that cost most seconds in the last 10 minutes, with its share of them.",
                "percentunit",
                _VERDICT,
                f"topk(1, {lost_now} > 0) / scalar(sum({lost_now}))",
            ),
            figure(
                "Attempts",
                "In the time range, whatever their outcome.",
                "short",
                "attempts",
                f"round({attempts})",
            ),
            figure(
                "Accepted",
                "The share of those attempts.",
                "percentunit",
                "accepted",
                f"({accepted} or vector(0)) / ({attempts} > 0)",
            ),
            figure(
                "Explained",
                "Below 100%, the analyser fell behind. Verdicts, causes, phases and warnings are then of the explained requests. Counts and latencies are of all.",
                "percentunit",
                "explained",
                f"clamp_max((sum {grown(requests, _RANGE)} or vector(0)) / ({attempts} > 0), 1)",
            ),
        ],
        [
            bars(
                "What to change first",
                "Requests by their first action, over the time range. A setting costs a restart, code a change in the app, a tradeoff quality, and hardware money. Empty while there is nothing to change.",
                "short",
                "{{agent}}: {{fix}} ({{kind}})",
                f"sort_desc(topk(6, round({_count(f'meshtrace_fix_requests_total{{{_AGENT}}}', _RANGE, 'agent, kind, fix')}) > 0))",
            ).height(6)
        ],
        [
            over_time(
                "Seconds by cause",
                "The mean explained request, with every second under its cause. A growing cause shows here before it becomes the verdict.",
                "s",
                {
                    "{{cause}}": f"({_count(causes, _STEP, 'cause')} > 0) / scalar(sum {grown(requests, _STEP)})"
                },
                stacked=True,
            ),
            over_time(
                "The verdict over time",
                "The share of explained requests with each verdict. Each has one, so decode alone is no fault.",
                "percentunit",
                {
                    _VERDICT: f"({_count(requests, _STEP, verdict)} > 0) / scalar(sum {grown(requests, _STEP)})"
                },
                stacked=True,
            ).max(1),
            over_time(
                "Time by phase",
                "The mean explained request. Phases count along the critical path, so they add up to its wall time.",
                "s",
                {
                    "{{phase}}": f"{_rate('meshtrace_phase_duration_seconds_sum', _AGENT, 'phase')} / scalar({explained_rate} > 0)"
                },
                stacked=True,
            ),
        ],
        [
            over_time(
                "Requests in flight",
                "Across all workers. A request counts elsewhere only once it has ended.",
                "short",
                {"{{agent}}": f"sum by (agent) (meshtrace_requests_in_flight{{{_AGENT}}})"},
                stacked=True,
            ),
            over_time(
                "What open requests wait for",
                "The age of the oldest open request, and the longest wait for each engine, tool or service with nothing received.",
                "s",
                {
                    "oldest request": f"max(meshtrace_oldest_request_age_seconds{{{_AGENT}}})",
                    "{{waits_for}} {{target}}": f"max by (waits_for, target) (meshtrace_longest_wait_seconds{{{_AGENT}}})",
                },
            ),
            over_time(
                "Failed model calls",
                "Also those that the app caught, or tried again. Empty while all is well.",
                "short",
                {
                    f"{_ENGINE_NAME} {{{{error_type}}}}": _count_by_engine(
                        failed, _STEP, f"{_ENGINE}, error_type"
                    )
                },
            ),
        ],
        [
            over_time(
                "Objectives met",
                "For agents that set objectives, with `init(objectives=)` or MESHTRACE_OBJECTIVES.",
                "percentunit",
                {
                    "{{agent}}: {{objective}}": f"{_count(met, _STEP, 'agent, objective')} / ({_count(judged, _STEP, 'agent, objective')} > 0)"
                },
            ).max(1),
            over_time(
                "Latency of all attempts and of accepted ones",
                f"Fast failures lower the latency of all attempts, but not that of accepted ones. An agent that sets no objective is held to {objective_s:g} s. A dot opens its trace, if that was kept.",
                "s",
                {
                    f"p{percent} {name}": _quantile(percent / 100, _DURATION, selector)
                    for percent in (95, 50)
                    for name, selector in (("all attempts", _AGENT), ("accepted", _ACCEPTED))
                },
                exemplars=True,
            ),
            over_time(
                "Time to first useful content",
                "Until a person could use something. A fragment of JSON does not count.",
                "s",
                {
                    f"p{percent}": _quantile(percent / 100, "meshtrace_first_useful_seconds", _AGENT)
                    for percent in (95, 50)
                },
                exemplars=True,
            ),
        ],
        [
            bars(
                "Seconds by phase and cause",
                "All of the explained requests' time, over the time range. Fix the longest first.",
                "s",
                _VERDICT,
                f"sort_desc({_count(causes, _RANGE, verdict)} > 0)",
            ),
            bars(
                "Tools, services and agents at fault",
                "Requests by the tool, service, function, model or agent that their verdict is about.",
                "short",
                "{{cause}}: {{subject}}",
                f"topk(10, round({_count(f'meshtrace_bottleneck_subject_requests_total{{{_AGENT}}}', _RANGE, 'cause, subject')}) > 0)",
            ),
            bars(
                "Warnings",
                "Requests with each, over the time range.",
                "short",
                "{{warning}}",
                f"round({_count(f'meshtrace_warnings_total{{{_AGENT}}}', _RANGE, 'warning')})",
            ),
        ],
        [
            over_time(
                "Outcomes",
                "Attempts a minute.",
                "reqpm",
                {"{{outcome}}": f"60 * {_rate('meshtrace_requests_total', _AGENT, 'outcome')}"},
                stacked=True,
            ),
            over_time(
                "Tools",
                "The p95 latency of a call, for the whole service.",
                "s",
                {"{{tool}}": _quantile(0.95, "meshtrace_tool_duration_seconds", _SERVICE, "le, tool")},
                exemplars=True,
            ),
            over_time(
                "What meshtrace dropped",
                "Empty while all is well. A dropped verdict is a request that was counted but not explained.",
                "short",
                {"{{reason}}": _count(f"meshtrace_dropped_total{{{_SERVICE}}}", _STEP, "reason")},
            ),
        ],
    ]
    return board("What is slow", "meshtrace-slow", rows)


def engines():
    used, delays = (f"meshtrace_{name}_seconds_total{{{_SERVICE}}}" for name in ("engine", "delay_caused"))
    by_agent, who = f"{_ENGINE}, agent", f"{{{{agent}}}} at {_ENGINE_NAME}"

    def busy(by):
        return f"sum by ({by}) ({on_each_host(f'rate({used}[{_STEP}])')})"

    def share(series, window, parts, whole):
        part, total = (_count_by_engine(series, window, by) for by in (f"{whole}, {parts}", whole))
        return f"{part} / on ({whole}) group_left () ({total} > 0)"

    tokens, missed = (f"meshtrace_{name}_tokens_total{{{_AGENT}}}" for name in ("prompt", "cache_miss"))
    hits = f'meshtrace_prompt_tokens_total{{{_AGENT}, cache="hit"}}'
    moved = f'meshtrace_cache_miss_tokens_total{{{_AGENT}, reason="moved"}}'
    calls_s = f"gen_ai_client_operation_duration_seconds_sum{{{_SERVICE}}}"
    rows = [
        [
            bars(
                "Each agent's share of each engine",
                "Of the engine's time that meshtrace saw, over the time range. It shows all agents, whichever is chosen.",
                "percentunit",
                who,
                f"sort_desc({share(used, _RANGE, 'agent', _ENGINE)})",
            ).max(1),
            bars(
                "What each agent cost the others",
                "The time that other agents' requests lost to its calls, in the queue or in the same batch. Limit the first, or move it to another engine.",
                "s",
                who,
                f"sort_desc({_count_by_engine(delays, _RANGE, by_agent)} > 0)",
            ),
        ],
        [
            over_time(
                "Engine time by agent",
                "100% is one engine that is busy all the time. A call counts when it ends.",
                "percentunit",
                {who: busy(by_agent)},
                stacked=True,
            ),
            over_time(
                "Time lost to other agents",
                "By the agent that was ahead.",
                "s",
                {who: f"{_count_by_engine(delays, _STEP, by_agent)} > 0"},
            ),
        ],
        [
            over_time(
                "Prompt cache: hit, miss and new tokens",
                "A hit came from the cache. A miss had been sent before, and was evaluated again. New tokens could not have been cached.",
                "percentunit",
                {"{{cache}}": f"{_count(tokens, _STEP, 'cache')} / scalar(sum {grown(tokens, _STEP)} > 0)"},
                stacked=True,
            ).max(1),
            over_time(
                "Cache hits by agent",
                "The share of its prompt tokens. It is low also where prompts are all new, which is no fault.",
                "percentunit",
                {"{{agent}}": f"{_count(hits, _STEP, 'agent')} / ({_count(tokens, _STEP, 'agent')} > 0)"},
            ).max(1),
            bars(
                "Why the cache missed",
                "Tokens that were evaluated again. "
                + " ".join(f"{name}: {meaning}." for name, meaning in MISS_REASONS.items()),
                "short",
                "{{agent}}: {{reason}}",
                f"sort_desc(round({_count(missed, _RANGE, 'agent, reason')}) > 0)",
            ).height(9),
        ],
        [
            over_time(
                "Each replica's share of its model's load",
                "By the time of the calls. Replicas of one model should lie together. An engine on loopback is named by its pod or its host.",
                "percentunit",
                {
                    f"{{{{gen_ai_request_model}}}} at {_ENGINE_NAME}": share(
                        calls_s, _STEP, _ENGINE, "gen_ai_request_model"
                    )
                },
            ).max(1),
            over_time(
                "Calls in flight at each engine",
                "Running or waiting, from all services.",
                "short",
                {
                    _ENGINE_NAME: f"sum by ({_ENGINE}) ({on_each_host(f'meshtrace_model_calls_in_flight{{{_SERVICE}}}')})"
                },
            ),
            over_time(
                "Tokens lost by moving between replicas",
                "A conversation's earlier turns were cached on another replica. Route by the conversation's id. A sidecar sees only its own replica: `meshtrace report` over all their journals follows each conversation.",
                "short",
                {"{{agent}}": _count(moved, _STEP, "agent")},
            ),
        ],
    ]
    return board("Engines and prompt cache", "meshtrace-engines", rows)


def four_domains():
    def gauge(series, domain, labels):
        return f'max by (instance, device{labels}) (meshtrace_{series}{{{_SERVICE}, domain="{domain}"}})'

    where = "{{instance}} {{device}}"

    def bandwidth(title, domain, description):
        used = {
            f"{where} {{{{direction}}}} ({{{{source}}}})": gauge(
                "bandwidth_bytes_per_second", domain, ", direction, source"
            )
        }
        ceiling = {
            f"{where} ceiling ({{{{source}}}})": gauge(
                "bandwidth_ceiling_bytes_per_second", domain, ", source"
            )
        }
        return against_ceiling(
            title,
            f"{description} Solid is measured; dashed is derived from the latest decode.",
            "Bps",
            used,
            ceiling,
        )

    def memory(title, domain):
        used, limit = (
            {f"{where} {kind}": gauge(f"memory_{kind}_bytes", domain, "")} for kind in ("used", "limit")
        )
        return against_ceiling(
            title,
            "For an app in a container, the limit is the container's. A monitor gives the host's.",
            "decbytes",
            used,
            limit,
        )

    bound = _rate("meshtrace_bottleneck_seconds_total", _AGENT, "domain")
    rows = [
        [
            over_time(
                "Which domain is the bottleneck",
                "Each domain's share of the time that requests spent in their longest phase.",
                "percentunit",
                {"{{domain}}": f"{bound} / scalar(sum({bound}) > 0)"},
                stacked=True,
            ).max(1)
        ],
        [
            bandwidth("HBM", "hbm", "Good kernels reach 55 to 85% of the specification."),
            bandwidth(
                "PCIe",
                "pcie",
                "Steady traffic into the GPU during decode means that weights are not resident. A virtualised link is full far below its rating.",
            ),
            bandwidth(
                "NVLink", "nvlink", "Between GPUs, in each direction. Empty where they have no NVLink."
            ),
        ],
        [
            bandwidth("DRAM", "dram", "The ceiling comes from `meshtrace calibrate`."),
            bandwidth("Network", "network", "Without loopback. Many virtual cards state no speed."),
        ],
        [memory("GPU memory", "hbm"), memory("RAM", "dram")],
    ]
    return board("Bandwidth and memory", "meshtrace-domains", rows)


def releases():
    # An instance that has just changed bundle has two of these for a while, and a join needs one.
    bundles = f'topk by (job, instance) (1, max by (job, instance, bundle) (timestamp(meshtrace_info{{{_SERVICE}, bundle!=""}}))) ^ 0'

    def rate(series, selector, by="bundle"):
        return f"sum by ({by}) (rate({series}{{{selector}}}[5m]) * on (job, instance) group_left (bundle) ({bundles}))"

    def in_range(*arguments):
        return f"sum_over_time(({rate(*arguments)})[{_RANGE}:1m])"

    def p95(histogram, selector):
        return f"histogram_quantile(0.95, {in_range(f'{histogram}_bucket', selector, 'bundle, le')})"

    attempts = in_range("meshtrace_requests_total", _AGENT)
    accepted = in_range("meshtrace_requests_total", _ACCEPTED)
    explained = in_range("meshtrace_bottleneck_requests_total", _AGENT)
    name, each = "{{bundle}}", f"on (bundle) group_left () ({explained} > 0)"
    rows = [
        [
            bars(
                "Attempts",
                "About how many each bundle served. Name a bundle with MESHTRACE_BUNDLE.",
                "short",
                name,
                f"round(60 * {attempts})",
            ),
            bars(
                "Accepted",
                "A bundle that refuses more may only look faster.",
                "percentunit",
                name,
                f"({accepted} or 0 * {attempts}) / ({attempts} > 0)",
            ).max(1),
        ],
        [
            bars("p95, all attempts", "Over the time range.", "s", name, p95(_DURATION, _AGENT)),
            bars("p95, accepted", "Over the time range.", "s", name, p95(_DURATION, _ACCEPTED)),
            bars(
                "p95, first useful content",
                "Over the time range.",
                "s",
                name,
                p95("meshtrace_first_useful_seconds", _AGENT),
            ),
        ],
        [
            bars(
                "Time by phase",
                "The mean explained request. `meshtrace compare` adds confidence intervals.",
                "s",
                "{{phase}}, {{bundle}}",
                f"{in_range('meshtrace_phase_duration_seconds_sum', _AGENT, 'phase, bundle')} / {each}",
            ).height(12),
            bars(
                "Time by cause",
                "The mean explained request.",
                "s",
                "{{cause}}, {{bundle}}",
                f"({in_range('meshtrace_cause_seconds_total', _AGENT, 'cause, bundle')} > 0) / {each}",
            ).height(12),
            bars(
                "Verdicts",
                "The share of each bundle's explained requests.",
                "percentunit",
                "{{cause}}, {{bundle}}",
                f"({in_range('meshtrace_bottleneck_requests_total', _AGENT, 'cause, bundle')} > 0) / {each}",
            ).height(12),
        ],
        [
            over_time(
                "p95 over time",
                "All attempts.",
                "s",
                {name: f"histogram_quantile(0.95, {rate(f'{_DURATION}_bucket', _AGENT, 'bundle, le')})"},
            )
        ],
    ]
    return board("Releases", "meshtrace-releases", rows)
