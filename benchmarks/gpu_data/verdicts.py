"""Gives a published run to the real diagnosis, as the readings that it would have produced."""

from dataclasses import replace

from benchmarks.gpu_data import predictions
from meshtrace.diagnosis import assess
from meshtrace.diagnosis.what_if import Change, predict
from meshtrace.performance.estimate import Estimate
from meshtrace.records.conditions import Conditions, GpuConditions, LoadConditions, ModelRun
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import ModelCall, Span, Timeline
from meshtrace.units import NS_PER_S

_STEPS = 16
_QUIET_LINK_BYTES_PER_S = 2e7


def judge(run, busy=None, *, only_bytes=False):
    return _assessed(run, busy, only_bytes).diagnosis


def what_if(pairs):
    """Cases as in `predictions`: what `report --what-if` says of the second run's weights and card."""
    for before, after in pairs:
        other_card = after.device.hbm_bytes_per_s if after.row["gpu"] != before.row["gpu"] else None
        change = Change(weight_bytes=after.facts.step_bytes, bytes_per_s=other_card)
        duration_s = predict(_assessed(before, 0.93, False), change).duration_s
        yield after.source, Estimate(*(one / _STEPS for one in duration_s)), after.step_s


def _assessed(run, busy, only_bytes):
    facts = ModelFacts(run.facts.step_bytes) if only_bytes else run.facts
    if run.device.tensor_parallel:
        facts = replace(facts, settings={"--tensor-parallel-size": str(run.device.gpus)})
    call = ModelCall(
        "vllm" if run.device.tensor_parallel else run.row["engine"],
        "chat",
        run.row["model"],
        "http://127.0.0.1:8000",
        split="engine",
        input_tokens=round(run.step.context_tokens - _STEPS / 2),
        output_tokens=_STEPS + 1,
        decode_steps=_STEPS,
        decode_s=_STEPS * run.step_s,
    )
    end_ns = round(call.decode_s * NS_PER_S)
    spans = (
        Span("agent", "request", "other", 0, end_ns),
        Span("chat", "model_call", "other", 0, end_ns, 0, call=call),
        Span("decode", "stage", "decode", 0, end_ns, 1),
    )
    conditions = Conditions(
        "sampled", "gpu", _gpu_share(run), _gpus(run, busy), load=LoadConditions(running=run.step.batch)
    )
    return assess(Timeline(spans), {call.key: ModelRun(facts, {"decode": conditions})})


def _gpus(run, busy):
    device, clock_mhz = run.device, run.number("sm_mhz")
    if percent := run.number("gpu_util_pct"):  # Cards that take turns are each busy for their own part.
        busy = min(percent / 100 * device.gpus / device.parallel_gpus, 1)
    inward, outward = (
        (run.number(f"pcie_{way}_mb_s") or 0) * 1e6 * device.gpus or _QUIET_LINK_BYTES_PER_S
        for way in ("rx", "tx")
    )
    return GpuConditions(
        uuids=tuple(f"GPU-{index}" for index in range(device.gpus)),
        peak_bytes_per_s=device.hbm_bytes_per_s,
        pcie_rx_bytes_per_s=inward,
        pcie_tx_bytes_per_s=outward,
        busy=busy,
        clock_share=clock_mhz and predictions.at_its_clock(run)[1].clock_share,
        throttle="power_cap" if clock_mhz else None,
        throttled_share=1 if clock_mhz else 0,
    )


def _gpu_share(run):
    """Of the stored weights: by the memory that the engine held, or else by its flag."""
    facts, held_bytes = run.facts, run.number("vram_bytes")
    if "offload" not in run.row:
        return 1
    if held_bytes:
        return min(held_bytes / (facts.stored_bytes or facts.step_bytes), 1)
    kind, _, layers = run.row["offload"].partition(" ")
    if kind == "n-cpu-moe":
        return 1 - int(layers) / facts.layers * facts.expert_bytes / facts.stored_bytes
    return 1 - predictions.cpu_share(run)
