"""An engine's own Prometheus page: batch size, queue, KV use and preemptions."""

from __future__ import annotations

import math

from prometheus_client.parser import text_string_to_metric_families

from meshtrace.engines import ENGINES
from meshtrace.records.hardware import EngineLoad

_FIELDS = {series: field for engine in ENGINES.values() for series, field in engine.load_series.items()}


def parse_load(page: str) -> EngineLoad | None:
    # vLLM's page is mostly histograms, and the parser is slow.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(tuple(_FIELDS)))
    totals: dict[str, float] = {}
    try:
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (ValueError, IndexError):
        return None
    for sample in samples:
        if (field := _FIELDS.get(sample.name)) and math.isfinite(sample.value):
            so_far = totals.get(field, 0.0)
            # With data parallelism there is a series for each replica: counts add up, and shares do not.
            totals[field] = max(so_far, sample.value) if field == "kv_used_share" else so_far + sample.value
    return EngineLoad(**totals) if totals else None
