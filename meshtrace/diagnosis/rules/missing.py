"""Where no rule holds: what evidence is missing, and how to get it."""

from __future__ import annotations

from meshtrace import units
from meshtrace.diagnosis import thresholds
from meshtrace.diagnosis.bandwidth import Bandwidth, decode_bandwidth
from meshtrace.diagnosis.case import Case, Finding, unknown
from meshtrace.diagnosis.rules import cpu_decode, decode_levers
from meshtrace.diagnosis.rules import prefill as prefill_rules
from meshtrace.diagnosis.work import Work
from meshtrace.records.timeline import IN_PROCESS
from meshtrace.records.verdict import Evidence

Gap = tuple[str, str]  # What is missing, and the step that supplies it.
_LONGER = "a longer call, or a shorter sample_interval, gives enough readings"


def prefill(case: Case) -> Finding:
    work = case.work
    gap, step = _hardware_gap(work) or _prefill_gap(work)
    return unknown(
        f"{prefill_rules.describe(work)}; {gap}",
        prefill_rules.evidence(work),
        step,
        f"Whatever the cause, {prefill_rules.shorter_prompt(case)}",
    )


def decode(case: Case) -> Finding:
    work = case.work
    used = decode_bandwidth(work)
    gap, step = _hardware_gap(work) or _input_gap(work, used) or _reading_gap(work)
    if used:
        gap = f"{used.describe(work)}; {gap}"
    elif work.steps_per_s:
        gap = f"{units.number(work.steps_per_s)} tokens/s; {gap}"
    return unknown(
        gap,
        [*(used.evidence() if used else ()), *work.decode_evidence()],
        step,
        f"Whatever the cause, {decode_levers.shorter_output(case)}",
        *decode_levers.sampling(case),
    )


def unsplit(case: Case) -> Finding:
    longest, _ = max(case.binding_spans(), key=lambda owned: owned[1])
    call = longest if longest.call or longest.parent is None else case.spans[longest.parent]
    spent = units.seconds(case.phase_s)
    if call.outcome != "accepted":
        ending = call.error_type or call.outcome
        return unknown(
            f"a model call ended after {spent} without a whole reply ({ending})",
            [],
            "look in the engine's log for that call",
        )
    if call.call and call.call.endpoint == IN_PROCESS:
        return unknown(f"a model call took {spent} and marked no tokens", [], "call token() for each token")
    return unknown(
        f"{spent} of a model call could be load, queue, prefill or decode: the engine did not say",
        [],
        "stream the reply, or use a route with timings: Ollama's /api/chat, llama-server, "
        "or vLLM's per-request metrics",
    )


def call_overhead(case: Case) -> Finding | None:
    """What an engine's timings leave of a call is `other`, but it is not the app's code."""
    overhead_s = sum(owned_s for span, owned_s in case.binding_spans() if span.generates)
    if overhead_s * 2 <= case.phase_s:
        return None
    return unknown(
        f"{units.seconds(overhead_s)} of the model calls lie outside the engine's timings: "
        "the connection, a gateway, or the engine's fixed work for each call",
        [Evidence("call_overhead", overhead_s, "s", "derived")],
        "make fewer, larger calls, and reuse one client",
    )


def dropped_spans(case: Case) -> Finding | None:
    count = case.timeline.dropped_spans
    if not count:
        return None
    return unknown(
        f"{count:,} spans beyond the limit for one request were not recorded, and their time counts as other",
        [Evidence("dropped_spans", count, "{span}", "measured")],
        "mark the loop rather than each turn of it, or split the work into several requests",
    )


def _hardware_gap(work: Work) -> Gap | None:
    if not work.calls:
        return "a bare marker says nothing of the model", "use model_call(model, weight_bytes=, device=)"
    if work.window is None:
        return (
            "the engine's hardware cannot be seen from this process",
            "if the engine is yours, run `meshtrace monitor` beside it and set MESHTRACE_MONITOR_URL",
        )
    if not work.window.ticks:
        return "no hardware readings cover it", "leave sample_interval above 0, and run `meshtrace doctor`"
    if work.placement.processor == "unknown":
        return (
            "it is not known which device runs the model",
            "pass device= to model_call, or run `meshtrace doctor`",
        )
    if work.placement.processor == "gpu" and not work.placement.gpus:
        return (
            "the engine's GPU could not be read or picked out",
            "run `meshtrace doctor` where the engine runs",
        )
    return None


def _prefill_gap(work: Work) -> Gap:
    if prefill_rules.evaluated_tokens(work) < thresholds.FEWEST_COMPUTE_TOKENS * len(work.calls):
        return "so short a prompt is mostly the engine's fixed cost", "make fewer, larger calls"
    return _reading_gap(work)


def _input_gap(work: Work, used: Bandwidth | None) -> Gap | None:
    if used is None and work.steps_per_s is None:
        return "too few steps were timed to give a rate", "a longer answer, read promptly, gives one"
    if used is None:
        return (
            "the bytes that a step reads are not known",
            "pass weight_bytes= to model_call, or run `meshtrace monitor` where the model's file is",
        )
    if used.ceiling_bytes_per_s is None:
        return (
            f"the ceiling of {used.domain.upper()} is not known",
            "run `meshtrace calibrate` on the engine's host",
        )
    if used.domain == "dram" and cpu_decode.fits_the_cache(work):
        return (
            "a model this small is read largely from the CPU's cache",
            "no memory upgrade would speed it up",
        )
    if used.impossible or (used.domain == "dram" and cpu_decode.outgrew_calibration(work)):
        return (
            "the ceiling cannot be right for this work, so an input is wrong",
            "check the model's size and for speculative decoding; run `meshtrace calibrate` again while idle",
        )
    if used.domain == "dram" and (used.share or 0) > thresholds.DRAM_UNSATURATED_SHARE:
        return (
            "memory and arithmetic bind about equally",
            "expect a gain only from faster memory and cores together",
        )
    return None


def _reading_gap(work: Work) -> Gap:
    if work.placement.processor == "cpu":
        if work.process_rate("run_queue_s") is None:
            return "its wait for a core could not be read", "run `meshtrace doctor` where the engine runs"
        return "the engine's cores were mostly idle", "profile the engine: it waits for something else"
    if work.gpu_is_shared:
        return "another process shares the GPU", "give the engine a GPU of its own, and measure again"
    if any(gpu.partitioned for gpu in work.placement.gpus) and work.gpu_busy is None:
        return "a partitioned GPU reports no utilisation", "measure once on a whole GPU"
    if work.gpu_busy is None:
        return "the phase was too short for the GPU's utilisation to settle", _LONGER
    if work.gpu_busy < thresholds.GPU_IDLE_SHARE:
        return "the GPU was idle, so the work ran elsewhere", "check which device the engine uses"
    if work.steps_are_shared:
        return "other sequences or a draft model shared its steps", "measure one caller alone"
    return (
        f"kernels ran for {work.gpu_busy:.0%} of the time, and no one limit stands out",
        "profile it with Nsight",
    )
