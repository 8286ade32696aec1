"""A panel's range, step and variables, as Grafana's Prometheus data source works them out.

The data source has default settings, so it takes the scrape interval to be 15 s.
"""

_DEFAULT_SCRAPE_S = 15
_POINTS = 900  # A panel's width in pixels.


def request(panel, target, now_s, range_s=3600):
    """Gives the API's route and its arguments."""
    own_s = _seconds(target.get("interval"))
    panel_s = max(round(range_s / _POINTS), _seconds(panel.get("interval")) or _DEFAULT_SCRAPE_S)
    step_s = own_s or panel_s
    scrape_s = own_s or _DEFAULT_SCRAPE_S  # The panel's interval does not count here.
    query = target["expr"].replace("$__rate_interval", f"{max(panel_s + scrape_s, 4 * scrape_s)}s")
    query = query.replace("$__range", f"{range_s}s")
    if target.get("instant"):
        return "query", {"query": query, "time": now_s}
    start_s, end_s = (at_s // step_s * step_s for at_s in (now_s - range_s, now_s))
    return "query_range", {"query": query, "start": start_s, "end": end_s, "step": step_s}


def _seconds(interval):
    return int(interval[:-1]) * {"s": 1, "m": 60}[interval[-1]] if interval else 0
