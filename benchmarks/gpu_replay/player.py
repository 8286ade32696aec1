"""Plays a recording to the analyser: the probe's events go in, and verdicts come out.

It runs the explainer's own steps on the recording's clock. Only discovery is replaced.
"""

import json
import tempfile
from bisect import bisect_left
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from benchmarks.gpu_replay.recording import ENGINE_PID
from meshtrace import engines
from meshtrace.analyser import call_analyser
from meshtrace.analyser.baseline_store import BaselineStore
from meshtrace.analyser.explainer import Explainer
from meshtrace.analyser.ledger import Ledgers
from meshtrace.analyser.request_history import RequestHistory
from meshtrace.analyser.timeline_builder import build
from meshtrace.engines.metadata import Metadata
from meshtrace.records import events
from meshtrace.records.hardware import ProcessReading, Readings, Sample
from meshtrace.records.model import ModelFacts
from meshtrace.units import to_ns

_ENDPOINT, _ROUTE, _MODEL = "http://127.0.0.1:8000", "/completions", "m"
_TOKEN = b'data: {"choices": [{"index": 0, "text": " a"}]}\n\n'
_MARGIN_NS = to_ns(3)  # Of samples around a request.


class _NoPages(Metadata):
    def _fetch(self, path, body, timeout_s):
        raise OSError("no page was recorded")


class _RecordedHost:
    """Answers for discovery."""

    def __init__(self, recording, origin_s):
        self.engine, self._facts = _engine_and_facts(recording)
        self._samples = list(_samples(recording, origin_s))

    def engine_at(self, *_):
        return self.engine

    def known_facts(self, *_):
        return self._facts

    def facts(self, *_):
        return {(_ENDPOINT, _MODEL): self._facts}

    def samples(self, _, start_ns, end_ns):
        return [(one.at_ns, one.processes[_ENDPOINT]) for one in self._near(start_ns, end_ns)]

    def readings(self, timeline, _):
        samples = self._near(timeline.root.start_ns, timeline.root.end_ns)
        return {_ENDPOINT: Readings(tuple(samples), engine=_ENDPOINT)}

    def __getattr__(self, question):
        """No recording holds the rest."""
        return lambda *_: () if question == "new_prompts" else None

    def _near(self, start_ns, end_ns):
        bounds_ns = start_ns - _MARGIN_NS, end_ns + _MARGIN_NS
        first, last = (bisect_left(self._samples, at, key=lambda one: one.at_ns) for at in bounds_ns)
        return self._samples[first:last]


def play(recording, wanted):
    """Yields each request whose index is wanted, with its assessment. The analyser sees all of them."""
    origin_s = min(recording.ticks[0].at_s, *(one.start_s for one in recording.requests)) - 1
    host, ledgers, history, calls, now_ns = (
        _RecordedHost(recording, origin_s),
        Ledgers(),
        RequestHistory(),
        {},
        0,
    )
    updates = [
        update
        for index, request in enumerate(recording.requests)
        for update in _updates(index + 1, request, origin_s, host.engine.native_protocol == "llama.cpp")
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(call_analyser, "monotonic_ns", lambda: now_ns),
    ):
        baselines = BaselineStore(Path(folder, "baselines.json"), "replay")
        analyser = call_analyser.CallAnalyser(host, baselines)
        explainer = SimpleNamespace(
            _discovery=host, _baselines=baselines, _requests=history
        )  # With no thread.
        for now_ns, update in sorted(updates, key=lambda one: one[0]):
            if update.body is not None:
                calls[update.call_id] = ledgers.open(update)
            (call := calls[update.call_id]).update(update, ledgers.digests)
            if update.ending:
                analyser.settle(call, explain=True)
            if update.ending and update.call_id - 1 in wanted:
                analyser.add_sharing(call)
                built = build(_ended(update, now_ns), calls, history)
                found = Explainer._assess(explainer, SimpleNamespace(pid=0), built, learn=True)
                yield recording.requests[update.call_id - 1], found


def _engine_and_facts(recording):
    command = tuple(recording.command.split())
    engine = next(one for one in engines.ENGINES.values() if command[0] in one.programs)
    metadata = _NoPages(_ENDPOINT, command=command, environment=recording.environment)
    with mock.patch("meshtrace.engines.weights.gguf_file", return_value=recording.shape):
        served = engine.look_up(metadata, _MODEL) or ModelFacts()
    shape = {one.name: value for one in fields(ModelFacts) if (value := getattr(recording.shape, one.name))}
    return engine, replace(served, **shape)


def _samples(recording, origin_s):
    cpu_s, last_s = 0, recording.ticks[0].at_s
    for at_s, gpus, cores, load in recording.ticks:
        cpu_s, last_s = cpu_s + cores * (at_s - last_s), at_s
        process = ProcessReading((ENGINE_PID,), cpu_s, accelerated=True)
        loads = {_ENDPOINT: load} if load else {}
        yield Sample(to_ns(at_s - origin_s), gpus=gpus, processes={_ENDPOINT: process}, loads=loads)


def _updates(number, request, origin_s, is_llama_cpp):
    """What a probe sends of one call, each with its time: its start, its first token and its end."""
    start_ns, end_ns = to_ns(request.start_s - origin_s), to_ns(request.end_s - origin_s)
    streamed = bool(request.token_times_s)
    prompt = f"{number} " * request.prompt_tokens  # The recorded prompts share no prefix.
    body = json.dumps({"model": _MODEL, "prompt": prompt, "stream": streamed}).encode()
    blank = events.CallUpdate(
        number,
        number,
        _ENDPOINT,
        _ROUTE,
        False,
        start_ns,
        start_ns,
        None,
        len(body),
        False,
        None,
        0,
        [],
        None,
    )
    yield start_ns, blank._replace(body=body)

    head = events.ResponseHead(200, "text/event-stream" if streamed else "application/json", "", None)
    reads, last_ns = [], start_ns
    for at_s in request.token_times_s:
        reads += last_ns, (last_ns := min(max(to_ns(at_s - origin_s), last_ns + 1), end_ns)), _TOKEN
    if reads:
        yield reads[1], blank._replace(head=head, reads=reads[:3])
    closing = json.dumps(_closing(request, is_llama_cpp)).encode()
    reads += last_ns, end_ns, b"data: %s\n\ndata: [DONE]\n\n" % closing if streamed else closing
    ending = events.CallEnding(end_ns, "accepted", None, False, False), events.WireEnding(True, (), (), True)
    yield end_ns + 1, blank._replace(head=head, reads=reads, ending=ending)


def _closing(request, is_llama_cpp):
    """With the engine's timings, where the recording has them."""
    choice = {"index": 0, "text": "" if request.token_times_s else "a", "finish_reason": "stop"}
    usage = {"prompt_tokens": request.prompt_tokens, "completion_tokens": request.output_tokens}
    frame = {"model": _MODEL, "choices": [choice], "usage": usage}
    if request.timings_s is None:
        return frame
    queue_ms, prefill_ms, decode_ms = (1e3 * one for one in request.timings_s)
    if is_llama_cpp:
        counts = {"prompt_n": request.prompt_tokens, "predicted_n": request.output_tokens}
        return frame | {"timings": counts | {"prompt_ms": prefill_ms, "predicted_ms": decode_ms}}
    times = {"queue_time_ms": queue_ms, "time_to_first_token_ms": prefill_ms, "generation_time_ms": decode_ms}
    return frame | {"metrics": times}


def _ended(call, end_ns):
    root = events.SpanRecord()
    root.kind, root.phase, root.name = "request", "other", "agent"
    span = root.new_child("model_call", "other", "completion")
    span.call_id = call.call_id
    for one in (root, span):
        one.start_ns, one.end_ns = call.start_ns, end_ns
    given = {"number": call.call_id, "request_id": call.request_id, "spans": [root, span], "foreign": {}}
    given |= {"trace": events.Trace(1, False, (), False), "origin": "marker"}
    given |= {"started_unix_ns": 0, "dropped_spans": 0}
    return events.RequestEnded(**dict.fromkeys(events.RequestEnded._fields) | given)
