"""One model call on a clock of our own, read by the real sampler from the stand-in driver."""

from collections import Counter
from dataclasses import replace
from unittest import mock

from meshtrace.diagnosis import assess
from meshtrace.diagnosis.readings.observe import observe
from meshtrace.hardware.gpu import nvidia
from meshtrace.hardware.sampler import Sampler
from meshtrace.hardware.source import Source
from meshtrace.records.hardware import Ceilings, EngineLoad, ProcessReading, Readings
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import ModelCall, Span, Timeline

PID = 4242
ENDPOINT = "http://127.0.0.1:11434"
S = 1_000_000_000
_TICK_S = 0.25


class Host(Source):
    """Counters that grow at the given rates: those of the engine's process, and of the host."""

    name = "scripted"

    def __init__(
        self, cores=1.0, accelerated=True, quota_cores=None, usable_cores=8, host=None, load=None, **rates
    ):
        self.now_s = 0.0
        self._rates = {"cpu_s": cores, "run_queue_s": 0.01, "major_faults": 0, **rates}
        self._fixed = {"accelerated": accelerated, "quota_cores": quota_cores, "usable_cores": usable_cores}
        self._fixed["physical_cores"] = self._rates.pop("physical_cores", usable_cores)
        self._host = {"cpu_busy_s": cores, "cpu_steal_s": 0, "network_rx_bytes": 2e3, **(host or {})}
        self._load = load

    def read(self):
        def grown(rates):
            return {name: None if rate is None else rate * self.now_s for name, rate in rates.items()}

        process = ProcessReading(pids=(PID,), **grown(self._rates), **self._fixed)
        # Unless a test says otherwise, no other process is connected to the engine.
        loads = {ENDPOINT: self._load(self.now_s) if self._load else EngineLoad(connections=0)}
        return {"processes": {ENDPOINT: process}, "loads": loads, **grown(self._host)}


def judge(*arguments, **keywords):
    return assess(*scene(*arguments, **keywords)).diagnosis


def scene(
    phase, duration_s, facts=None, host=None, ceilings=None, steps_per_s=None, baseline=None, **figures
):
    """The timeline and its model's run. The phase begins at 1 s."""
    host = host or Host()
    source = nvidia.NvidiaSource()
    sampler, samples = Sampler([host, source], _TICK_S), []
    with mock.patch.object(nvidia, "time", mock.Mock(monotonic=lambda: host.now_s)):
        for tick in range(2, round(duration_s / _TICK_S) + 7):
            host.now_s = tick * _TICK_S
            samples.append(replace(sampler.sample(), at_ns=round(host.now_s * S)))
    source.close()

    if steps_per_s:
        steps = max(round(steps_per_s * duration_s), 1)
        figures = {
            "decode_steps": steps,
            "decode_s": steps / steps_per_s,
            "output_tokens": steps + 1,
            **figures,
        }
    figures = {"engine": "llama.cpp", "split": "engine", "input_tokens": 100, **figures}
    call = ModelCall(operation="chat", model="m", endpoint=ENDPOINT, **figures)
    start_ns, end_ns = S, round((1 + duration_s) * S)
    spans = (
        Span("agent", "request", "other", start_ns, end_ns),
        Span("chat m", "model_call", "other", start_ns, end_ns, 0, call=call),
        Span(phase, "stage", phase, start_ns, end_ns, 1),
    )
    readings = Readings(tuple(samples), ceilings or Ceilings(), ENDPOINT)
    run = observe(Timeline(spans), {ENDPOINT: readings}, {call.key: facts or ModelFacts()})[call.key]
    return Timeline(spans), {call.key: replace(run, baseline=baseline or run.baseline)}


def verdict(diagnosis):
    return diagnosis.phase, diagnosis.domain, diagnosis.cause


def seconds(diagnosis):
    """By cause."""
    totals = Counter()
    for part in diagnosis.breakdown:
        totals[part.cause] += part.seconds
    return totals


def action(diagnosis, name):
    return next((one for one in diagnosis.actions if one.id == name), None)
