"""Journals of made-up requests, written by the real diagnosis and the real journal's code."""

import json

from meshtrace.diagnosis import assess
from meshtrace.records import journal
from meshtrace.records.conditions import Conditions, CpuConditions, GpuConditions, LoadConditions, ModelRun
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import ModelCall, Span, Timeline

S = 1_000_000_000
NOON_NS = 1_798_200_000 * S  # 2026-12-25T12:00:00Z


def request(*steps, name="answer", outcome="accepted", at_s=0, bundle=None, trace_id=1, run=None, **more):
    """Each step is a phase or `tool:NAME`, its start, and its end. A decode has 100 steps of 8 GB."""
    spans = [Span(name, "request", "other", 0, round(max(end for *_, end in steps) * S), outcome=outcome)]
    runs = {}
    for what, start_s, end_s in steps:
        phase, _, tool = what.partition(":")
        times = round(start_s * S), round(end_s * S)
        if phase == "decode":
            counts = {"output_tokens": 101, "decode_steps": 100, "decode_s": end_s - start_s}
            call = ModelCall("ollama", "chat", "m", split="engine", **counts)
            runs[call.key] = run or ModelRun(ModelFacts(8 * 10**9))
            spans.append(Span("chat m", "model_call", "other", *times, 0, call=call))
            spans.append(Span(phase, "stage", phase, *times, len(spans) - 1))
        else:
            spans.append(Span(tool or phase, "tool" if tool else "marker", phase, *times, 0))
    useful_ns = spans[0].end_ns if outcome == "accepted" else None
    timeline = Timeline(tuple(spans), NOON_NS + round(at_s * S), useful_ns)
    return journal.to_json(journal.Entry(assess(timeline, runs), "test", bundle, f"{trace_id:032x}")) | more


def unexplained(line):
    """The same request, as an analyser that has fallen behind writes it."""
    entry = journal.Line(line).entry()
    return journal.unexplained_to_json(
        entry.assessment.timeline, entry.service, entry.bundle, entry.trace_id, entry.objective
    )


def on_a_cpu(ceiling_bytes_per_s):
    cpu = CpuConditions(4, usable_cores=4, run_queue_s_per_s=0, dram_ceiling_bytes_per_s=ceiling_bytes_per_s)
    return ModelRun(ModelFacts(8 * 10**9), {"decode": Conditions("sampled", "cpu", 0, cpu=cpu)})


def on_a_gpu(peak_bytes_per_s, batch=1):
    gpu = GpuConditions(("GPU-1",), peak_bytes_per_s=peak_bytes_per_s, busy=0.95)
    conditions = Conditions("sampled", "gpu", 1, gpu, load=LoadConditions(running=batch))
    return ModelRun(ModelFacts(8 * 10**9, bits_per_weight=16, layers=32), {"decode": conditions})


def as_the_first_release_wrote(line, **verdict):
    diagnosis = {
        key: value for key, value in line["diagnosis"].items() if key not in ("breakdown", "actions")
    }
    return {key: value for key, value in line.items() if key != "models"} | {"diagnosis": diagnosis | verdict}


def dram(bytes_per_s, ceiling):
    figures = (("dram_bandwidth", bytes_per_s, "derived"), ("dram_ceiling", ceiling, "measured"))
    return [
        {"name": name, "device": "host", "value": value, "unit": "By/s", "source": source}
        for name, value, source in figures
    ]


def write(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path
