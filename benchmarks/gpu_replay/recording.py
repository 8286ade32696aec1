"""A run on a real GPU, in one form for every source."""

from dataclasses import dataclass, field
from typing import NamedTuple

from meshtrace.records.hardware import EngineLoad, GpuReading
from meshtrace.records.model import ModelFacts

ENGINE_PID = 100


class Request(NamedTuple):
    """Times are seconds on the run's own clock."""

    start_s: float
    end_s: float
    prompt_tokens: int
    output_tokens: int
    timings_s: tuple[float, float, float] | None = None  # The engine's queue, prefill and decode.
    token_times_s: tuple[float, ...] = ()  # Where they were not recorded, the reply is replayed whole.
    truth: tuple[str, ...] = ()  # The causes that are right for it. Empty where that is not known.


class Tick(NamedTuple):
    at_s: float
    gpus: tuple[GpuReading, ...]
    engine_cores: float = 1
    load: EngineLoad | None = None


@dataclass
class Recording:
    name: str
    command: str  # The engine's, from which its file reads the layout and the settings.
    shape: ModelFacts  # What its weights' files would give.
    requests: list[Request]
    ticks: list[Tick]
    environment: dict[str, str] = field(default_factory=dict)
