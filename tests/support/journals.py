"""Journals of made-up requests, written by the real classifier and the real journal's code."""

import json

from meshtrace.diagnosis import assess
from meshtrace.diagnosis.readings.observe import observe
from meshtrace.records import journal
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import ModelCall, Span, Timeline

S = 1_000_000_000
NOON_NS = 1_798_200_000 * S  # 2026-12-25T12:00:00Z


def request(*steps, name="answer", outcome="accepted", at_s=0, bundle=None, trace_id=1, **more):
    """Each step is a phase or `tool:NAME`, its start, and its end."""
    spans, facts = (
        [Span(name, "request", "other", 0, round(max(end for *_, end in steps) * S), outcome=outcome)],
        {},
    )
    for what, start_s, end_s in steps:
        phase, _, tool = what.partition(":")
        times = round(start_s * S), round(end_s * S)
        if phase == "decode":
            call = ModelCall(
                "ollama",
                "chat",
                "m",
                split="engine",
                output_tokens=101,
                decode_steps=100,
                decode_s=end_s - start_s,
            )
            facts[call.key] = ModelFacts(8 * 10**9)
            spans.append(Span("chat m", "model_call", "other", *times, 0, call=call))
            spans.append(Span(phase, "stage", phase, *times, len(spans) - 1))
        else:
            spans.append(Span(tool or phase, "tool" if tool else "marker", phase, *times, 0))
    timeline = Timeline(
        tuple(spans), NOON_NS + round(at_s * S), spans[0].end_ns if outcome == "accepted" else None
    )
    return (
        journal.to_json(
            journal.Entry(assess(timeline, observe(timeline, {}, facts)), "test", bundle, f"{trace_id:032x}")
        )
        | more
    )


def dram(bytes_per_s, ceiling):
    figures = (("dram_bandwidth", bytes_per_s, "derived"), ("dram_ceiling", ceiling, "measured"))
    return [
        {"name": name, "device": "host", "value": value, "unit": "By/s", "source": source}
        for name, value, source in figures
    ]


def write(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path
