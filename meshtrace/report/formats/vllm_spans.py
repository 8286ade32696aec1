"""The `llm_request` span that vLLM itself exports, with its own timings of a call."""

from __future__ import annotations

from meshtrace.json_fields import Json, figure
from meshtrace.records.timeline import Phase, Stage
from meshtrace.units import to_ns

_PREFIX = "gen_ai.latency."


def is_request(attributes: Json) -> bool:
    return all(figure(attributes, _PREFIX + key) is not None for key in ("e2e", "time_in_queue"))


def stages(attributes: Json, start_ns: int, end_ns: int) -> list[Stage]:
    """Laid back from the call's end, since the engine's clock may not be its caller's."""

    def seconds(key: str, otherwise: float = 0) -> float:
        found = figure(attributes, _PREFIX + key)
        return max(otherwise, 0) if found is None else found

    queue_s, first_token_s = seconds("time_in_queue"), seconds("time_to_first_token")
    durations_s: dict[Phase, float] = {  # Older versions give neither of the model's own times.
        "decode": seconds("time_in_model_decode", seconds("e2e") - first_token_s),
        "prefill": seconds("time_in_model_prefill", first_token_s - queue_s),
        "engine_queue": queue_s,
    }
    found: list[Stage] = []
    for phase, duration_s in durations_s.items():
        began_ns = max(end_ns - to_ns(duration_s), start_ns)
        found.insert(0, (phase, began_ns, end_ns))
        end_ns = began_ns
    return [stage for stage in found if stage[1] < stage[2]]
