"""PromQL that the alerts and the dashboards share."""

AGENT = "service_name, agent"


def grown(series, window, *, cautious=False):
    """How much each counter grew. `increase` misses the first count of a new series, which a rare cause is."""
    born = _new(series, window)
    if cautious:  # A process that Prometheus has only just met may bring weeks of counts with it.
        born = f"{born} unless on (job, instance) ({_new('meshtrace_info', window)})"
    return f"(({born}) or increase({series}[{window}]))"


def on_each_host(query):
    """Every replica's sidecar calls its engine on loopback. Such an engine is named by its pod or its host."""
    joined = f'label_join({query}, "place", " ", "server_address", "pod", "instance")'
    loopback = "(?:127[.][0-9.]+|localhost|::1) (?:([^ ]+) .*| (.+):[^:]*| (.+))"
    return f'label_replace({joined}, "server_address", "$1$2$3", "place", "{loopback}")'


def count(series, window, by=AGENT):
    """For alerts."""
    return f"sum by ({by}) {grown(series, window, cautious=True)}"


def slow_count(objective_s, window, selector=""):
    # A bound is spelt "10" or "10.0", by route and by the version of Prometheus.
    bound = f"{objective_s:g}".replace(".", "[.]") + ("([.]0)?" if objective_s == int(objective_s) else "")
    labels = ", ".join(filter(None, (selector, f'le=~"{bound}"')))
    within = count(f"meshtrace_request_duration_seconds_bucket{{{labels}}}", window)
    return f"({timed_count(window, selector)} - {within})"


def timed_count(window, selector=""):
    return count(f"meshtrace_request_duration_seconds_count{{{selector}}}".removesuffix("{}"), window)


def slow_share(objective_s, window, selector=""):
    return f"{slow_count(objective_s, window, selector)} / ({timed_count(window, selector)} > 0)"


def _new(series, window):
    return f"last_over_time({series}[{window}]) unless last_over_time({series}[10m] offset {window})"


def judged_count(window, selector="", by=f"{AGENT}, objective"):
    return count(f"meshtrace_objective_requests_total{{{selector}}}".removesuffix("{}"), window, by)


def missed_count(window, by=f"{AGENT}, objective"):
    return judged_count(window, 'met="false"', by)


def missed_share(window):
    return f"{missed_count(window)} / ({judged_count(window)} > 0)"


def unless_called_by_a_traced_service(query, window):
    """The caller is at least as slow, and pages for itself."""
    inner, everything = (count(f"meshtrace_{name}_total", window) for name in ("inner_requests", "requests"))
    return f"({query}) unless on ({AGENT}) ({inner} > 0.9 * {everything})"


def without_own_objective(query):
    own = 'last_over_time(meshtrace_objective_requests_total{objective="duration"}[1h])'
    return f"({query}) unless on ({AGENT}) {own}"
