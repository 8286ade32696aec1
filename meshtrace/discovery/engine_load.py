"""An engine's own Prometheus page: batch size, queue, KV use and preemptions."""

from __future__ import annotations

import math
from collections.abc import Mapping

from prometheus_client.parser import text_string_to_metric_families

from meshtrace.engines import ENGINES
from meshtrace.records.hardware import EngineLoad

_FIELDS = {series: field for engine in ENGINES.values() for series, field in engine.load_series.items()}
_OVERLAPPING = {label for engine in ENGINES.values() for label in engine.overlapping_labels}
_LARGEST_WANTED_CHARS = 2**17  # Room for dozens of replicas. The parser is slow.


def parse_load(page: str) -> EngineLoad | None:
    totals = read_totals(page, _FIELDS)
    return EngineLoad(**totals) if totals else None


def read_totals(page: str, fields: Mapping[str, str]) -> dict[str, float]:
    """`fields` names what each series counts for. Empty for a page that cannot be read."""
    names = tuple(series.partition("{")[0] for series in fields)
    # vLLM's page is mostly histograms.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(names))
    if len(wanted) > _LARGEST_WANTED_CHARS:
        return {}
    largest: dict[tuple[str, object], float] = {}
    try:
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (ValueError, IndexError):
        return {}
    for sample in samples:
        selectors = (f'{sample.name}{{{label}="{value}"}}' for label, value in sample.labels.items())
        field = next(filter(None, map(fields.get, (*selectors, sample.name))), None)
        if field and 0 <= sample.value < math.inf:
            # With data parallelism there is a series for each replica: counts add up, and shares do not.
            apart = sorted(pair for pair in sample.labels.items() if pair[0] not in _OVERLAPPING)
            part = field, field != "kv_used_share" and (sample.name, *apart)
            largest[part] = max(largest.get(part, 0.0), sample.value)
    totals: dict[str, float] = {}
    for (field, _), value in largest.items():
        totals[field] = totals.get(field, 0.0) + value
    return totals


def has_restarted(before: EngineLoad, after: EngineLoad) -> bool:
    """Whether a running total fell."""
    pairs = (
        (before.preemptions, after.preemptions),
        (before.prompt_tokens, after.prompt_tokens),
        (before.finished, after.finished),
    )
    return any(first is not None and last is not None and last < first for first, last in pairs)
