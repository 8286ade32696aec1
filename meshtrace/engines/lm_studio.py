"""LM Studio. It is known only by its native API, and its process is not looked for."""

from __future__ import annotations

from meshtrace.engines.engine import Engine


class LmStudio(Engine):
    name = native_protocol = "lm_studio"
    title = "LM Studio"
    timed_by = "native_replies"
    batches = offloads_to_cpu = loads_on_demand = True
    serves_choices = False


ENGINE = LmStudio()
