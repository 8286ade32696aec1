"""An engine's own Prometheus page: batch size, queue, KV use and preemptions."""

from __future__ import annotations

import math

from prometheus_client.parser import text_string_to_metric_families

from meshtrace.engines import ENGINES
from meshtrace.records.hardware import EngineLoad

_FIELDS = {series: field for engine in ENGINES.values() for series, field in engine.load_series.items()}
_LARGEST_WANTED_CHARS = 2**17  # Room for dozens of replicas. Parsing more would take the app's CPU.


def parse_load(page: str) -> EngineLoad | None:
    names = tuple(series.partition("{")[0] for series in _FIELDS)
    # vLLM's page is mostly histograms, and the parser is slow.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(names))
    if len(wanted) > _LARGEST_WANTED_CHARS:
        return None
    totals: dict[str, float] = {}
    try:
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (ValueError, IndexError):
        return None
    for sample in samples:
        selectors = (f'{sample.name}{{{label}="{value}"}}' for label, value in sample.labels.items())
        field = next(filter(None, map(_FIELDS.get, (sample.name, *selectors))), None)
        if field and 0 <= sample.value < math.inf:
            so_far = totals.get(field, 0.0)
            # With data parallelism there is a series for each replica: counts add up, and shares do not.
            totals[field] = max(so_far, sample.value) if field == "kv_used_share" else so_far + sample.value
    return EngineLoad(**totals) if totals else None


def has_restarted(before: EngineLoad, after: EngineLoad) -> bool:
    """Whether a running total fell."""
    pairs = (
        (before.preemptions, after.preemptions),
        (before.prompt_tokens, after.prompt_tokens),
        (before.finished, after.finished),
    )
    return any(first is not None and last is not None and last < first for first, last in pairs)
