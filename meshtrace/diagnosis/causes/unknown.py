"""Time that no cause has evidence for: what is missing, and how to get it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from meshtrace import units
from meshtrace.diagnosis import gpu_prompt, gpu_step
from meshtrace.diagnosis.causes import cpu_decode, gpu_prefill, prefill
from meshtrace.diagnosis.phase_interval import Bandwidth, PhaseInterval
from meshtrace.diagnosis.rule import Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.records.timeline import IN_PROCESS, PHASES, Span
from meshtrace.records.verdict import Evidence

UNKNOWN = Cause(
    "unknown",
    "the evidence for a cause is missing",
    "Whatever the other causes leave. The detail says which evidence is missing.",
    "Take the step that the verdict names, or run `meshtrace doctor`.",
    "#adb5bd",
    "real engines",
)
_DOCTOR = "Run `meshtrace doctor` with the engine's URL"
_IDLE_GPU_SHARE = 0.02
_LONGEST_FIXED_COST_S = 0.25  # Ollama reads a model's header on every call, in up to 130 ms.
_PATIENCE_S = 10  # A user who cancels after so long a silence has given up, and not changed their mind.


class _Gap(NamedTuple):
    """A gap in the evidence, and what the user can do to close it."""

    missing: str
    next_step: str = ""


class UnexplainedStalls(Rule):
    """Keeps stalls out of the steady work, whose causes need an engine that was working."""

    cause = UNKNOWN
    phases = ("decode",)
    domains = ("unknown",)
    order = Order.UNEXPLAINED_STALLS

    def claim(self, interval: PhaseInterval) -> float:
        return max(interval.stall_share - interval.disturbed, 0)

    def explain(self, claims: Claims) -> Finding:
        longest_ns = max(
            (end - start for claim in claims for (start, end), _ in claim.interval.stalls), default=0
        )
        longest = units.seconds(longest_ns / units.NS_PER_S)
        return Finding(
            f"the tokens stopped for up to {longest} at a time, and no other prompt or preemption was seen",
            [Evidence("stalled_time", claims.seconds, "s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        if claims.main.conditions.load.running is None and claims.main.engine.load_series:
            yield _next_step(f"{_DOCTOR}: its metrics would show other processes' calls", claims.main)
        else:
            yield _next_step("Look for a pause in the engine's log", claims.main)


class UnexplainedTime(Rule):
    cause = UNKNOWN
    phases = PHASES
    domains = ("unknown",)
    order = Order.REST

    def claim(self, interval: PhaseInterval) -> float:
        return interval.left

    def subject(self, interval: PhaseInterval) -> object:
        return interval.model if interval.call else interval.span.name

    def explain(self, claims: Claims) -> Finding:
        interval, gap = claims.main, _gap(claims)
        known = Finding("")
        if interval.phase == "prefill" and interval.call:
            known = gpu_prefill.describe(claims)
        elif interval.phase == "decode":
            step_s = interval.steady_step_s
            if used := interval.bandwidth(step_s):
                known = Finding(interval.describe_bandwidth(used, step_s), used.evidence())
            elif step_s:
                known = Finding(f"{units.number(1 / step_s)} tokens/s")
            known = Finding(known.detail, [*known.evidence, *interval.decode_evidence()])
        elif interval.span.generates and interval.phase == "other":
            known = Finding("", [Evidence("call_overhead", claims.seconds, "s", "derived")])
        elif interval.phase == "other" and interval.timeline.dropped_spans:
            known = Finding(
                "", [Evidence("dropped_spans", interval.timeline.dropped_spans, "{span}", "measured")]
            )
        return Finding("; ".join(filter(None, (gap.missing, known.detail))), known.evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        if step := _gap(claims).next_step:
            yield _next_step(step, claims.main)


def _next_step(text: str, interval: PhaseInterval) -> Proposal:
    if interval.call and (scheme := urlsplit(interval.call.endpoint).scheme):  # Ready to be pasted.
        text = text.replace("doctor` with the engine's URL", f"doctor {scheme}://{interval.server}`")
    return Proposal("get_evidence", text, kind=None)


def is_fixed_cost(interval: PhaseInterval) -> bool:
    """Every call has some, and it is too short to divide among causes."""
    if interval.call is None or interval.critical_s > _LONGEST_FIXED_COST_S:
        return False
    is_short_prompt = interval.phase == "prefill" and prefill.enough_tokens(interval) < 1
    return is_short_prompt or (interval.phase == "other" and interval.span.generates)


def was_cancelled_early(interval: PhaseInterval) -> bool:
    span = interval.call_span
    if span.call is None or span.outcome != "cancelled":
        return False
    return (span.call.first_token_s or span.duration_s) < _PATIENCE_S


def _gap(claims: Claims) -> _Gap:
    interval = claims.main
    if interval.call and (span := interval.call_span).outcome != "accepted" and interval.phase != "decode":
        return _of_an_unfinished_call(span)
    if interval.call and interval.call.is_hosted:
        return _Gap("a hosted service ran the model, so its hardware cannot be seen")
    if interval.phase == "model_unsplit":
        return _unsplit(interval)
    if interval.phase == "engine_queue":
        return _Gap(
            "the engine's timings do not account for this wait, and little other work was seen there", _DOCTOR
        )
    if interval.phase == "prefill":
        return _of_prefill(interval)
    if interval.phase == "decode":
        return _of_hardware(interval) or _of_inputs(interval) or _of_readings(interval)
    return _of_the_app(interval)


def _of_an_unfinished_call(span: Span) -> _Gap:
    ending = {"cancelled": "cancelled the call", "timeout": "timed out"}.get(span.outcome, "got an error")
    step = _DOCTOR if span.call and span.call.endpoint != IN_PROCESS else "Look at a call that ran to its end"
    if span.outcome == "timeout":
        step = f"{step}, or raise the client's timeout so that a call can end and be explained"
    return _Gap(f"the client {ending} after {units.seconds(span.duration_s)}, before any timings came", step)


def _unsplit(interval: PhaseInterval) -> _Gap:
    if interval.call and interval.call.endpoint == IN_PROCESS:
        return _Gap("a model call marked no tokens", "Call token() for each token")
    if interval.call and interval.call.split == "engine":
        return _Gap(
            "the engine's timings do not account for this: it may be the link, "
            "a gateway or other processes' calls",
            _DOCTOR,
        )
    streamed = interval.call and interval.call.streamed
    return _Gap(
        "the engine gave no timings, so this may be a model load, a queue, prefill or decode",
        _DOCTOR if streamed else f"Stream the reply, or {_DOCTOR[0].lower()}{_DOCTOR[1:]}",
    )


def _of_the_app(interval: PhaseInterval) -> _Gap:
    if interval.span.generates:
        return _Gap("the fixed cost of a call, in the client and the server, which the engine does not time")
    if count := interval.timeline.dropped_spans:
        return _Gap(
            f"{count:,} spans beyond the limit for one request were not recorded",
            "Mark the loop rather than each turn of it, or split the work into several requests",
        )
    if interval.timeline.remote:
        return _Gap(
            "the client spent this time between two calls, where the proxy cannot see it",
            "Trace or profile the client",
        )
    functions = interval.span.profile.functions if interval.span.profile else ()
    if (waiter := max(functions, key=lambda one: one.waiting_s, default=None)) and waiter.waiting_s:
        return _Gap(
            f"{waiter.function} was waiting, not running: in a sleep, a lock, a read or an untraced client",
            f"Look at what {waiter.function} waits for, or mark it as a tool",
        )
    name = interval.span.name
    did = "spent this time in" if interval.span.cpu_ns is None else "was not running, but waiting for"
    return _Gap(f"{name} {did} something that no marker covers", f"Mark what {name} waits for as a tool")


def _of_prefill(interval: PhaseInterval) -> _Gap:
    if interval.may_hold_a_wait:
        return _Gap("the engine gave no timings, so this may also hold a model load or a wait", _DOCTOR)
    if gap := _of_hardware(interval):
        return gap
    if prefill.enough_tokens(interval) < 1:
        return _Gap("so short a prompt is mostly the engine's fixed cost")
    return _of_readings(interval)


def _of_hardware(interval: PhaseInterval) -> _Gap | None:
    conditions = interval.conditions
    if interval.call is None:
        return _Gap(
            "the marker does not say which model or device did this work",
            "Use model_call(model, weight_bytes=, device=)",
        )
    if conditions.sight == "hidden":
        return _Gap("the engine's hardware cannot be seen from here", _DOCTOR)
    if conditions.sight == "unsampled":
        return _Gap(
            "no hardware readings were taken in this time",
            "Leave sample_interval above 0, and run `meshtrace doctor`",
        )
    if conditions.processor == "unknown":
        step = "Pass device= to model_call" if interval.call.endpoint == IN_PROCESS else _DOCTOR
        return _Gap("it is not known which device runs the model", step)
    if conditions.processor == "gpu" and conditions.gpu is None:
        return _Gap(
            "the engine's GPU could not be read or identified", "Run `meshtrace doctor` on the engine's host"
        )
    if conditions.gpu and interval.layout is None:
        return _Gap(
            "it is not known how the engine divides the model among its GPUs",
            "Give the engine's parallel sizes on its command line",
        )
    return None


def _of_inputs(interval: PhaseInterval) -> _Gap | None:
    used: Bandwidth | None = interval.bandwidth(interval.steady_step_s)
    if interval.call and interval.call.drafted and interval.call.decode_steps is None:
        return _Gap(
            "with speculative decoding, the engine does not say how many steps it took",
            "Measure once without the draft model",
        )
    if used is None and interval.step_s is None:
        return _Gap(
            "too few steps were timed to give a rate", "Look at a longer answer that is read promptly"
        )
    if used is None:
        declared = interval.call and interval.call.endpoint == IN_PROCESS
        step = "Pass weight_bytes= to model_call" if declared else _DOCTOR
        return _Gap("the bytes that a step reads are not known", step)
    if used.ceiling_bytes_per_s is None and used.domain == "hbm":
        return _Gap("this GPU's memory bandwidth is not known", "Run `meshtrace doctor` on the engine's host")
    if used.ceiling_bytes_per_s is None:
        return _Gap(
            "the host's DRAM bandwidth has not been measured",
            "Run `meshtrace calibrate` on the engine's host",
        )
    on_cpu = used.domain == "dram"
    if on_cpu and cpu_decode.beyond_the_cache(interval) < 1 and (used.share or 0) > 0.5:
        return _Gap("a model this small is read largely from the CPU's cache", "Profile the engine")
    if used.plausible < 1 or (on_cpu and cpu_decode.within_calibration(interval) < 1):
        return _Gap(
            "the model's size or the ceiling is wrong, since no memory can exceed its bandwidth",
            "Check the model's size, and run `meshtrace calibrate` again while the host is idle",
        )
    least, most = cpu_decode.saturation(interval, used.share or 0)
    if on_cpu and least < most:
        return _Gap(
            "the rough DRAM ceiling cannot tell whether memory or arithmetic sets the pace",
            "Run `meshtrace calibrate` on the engine's host",
        )
    return None


def _of_readings(interval: PhaseInterval) -> _Gap:
    gpu = interval.conditions.gpu
    if gpu is None:
        if interval.conditions.cpu.run_queue_s_per_s is None:
            return _Gap(
                "the engine's run-queue time could not be read", "Run `meshtrace doctor` on the engine's host"
            )
        return _Gap("the engine's cores were mostly idle", "Profile the engine: it waits for something else")
    if gpu.has_unmeasured_neighbour:
        return _Gap("another process shares the GPU", "Give the engine a GPU of its own, and measure again")
    if interval.phase == "prefill" and gpu_prompt.least_token_s(interval):
        return _Gap(
            "this prefill was far slower than an ordinary one on this GPU",
            "Look for other callers' prompts, or profile the GPU",
        )
    if gpu.busy is None and gpu.partitioned:
        return _Gap("a partitioned GPU reports no utilisation", "Measure once on a whole GPU")
    if gpu.busy is None:
        return _Gap("the phase was too short for the GPU's utilisation to settle", "Look at a longer call")
    if gpu.busy < _IDLE_GPU_SHARE:
        return _Gap("the GPU was idle, so the work ran elsewhere", "Check which device the engine uses")
    if interval.phase == "decode" and interval.call and interval.call.drafted:
        return _Gap("each step also drafts and checks tokens", "Measure once without speculative decoding")
    if interval.phase == "decode" and gpu_step.may_hide_a_batch(interval):
        return _Gap("other processes' calls may have shared each step", "Turn on the engine's /metrics")
    return _Gap(f"kernels ran for {gpu.busy:.0%} of the time, and no one limit stands out", "Profile the GPU")


RULES = (UnexplainedStalls(), UnexplainedTime())
