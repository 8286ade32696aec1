"""Time that no cause has evidence for: what is missing, and how to get it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from meshtrace import units
from meshtrace.diagnosis import gpu_step
from meshtrace.diagnosis.causes import cpu_decode, prefill
from meshtrace.diagnosis.rule import Cause, Claims, Finding, Proposal, Rule, Turn
from meshtrace.diagnosis.stretch import Bandwidth, Stretch
from meshtrace.records.timeline import IN_PROCESS, PHASES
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


class _Gap(NamedTuple):
    missing: str
    step: str  # The one that supplies it.


class UnexplainedStalls(Rule):
    """Keeps them out of the steady work, whose causes need an engine that was working."""

    cause = UNKNOWN
    phases = ("decode",)
    domains = ("unknown",)
    turn = Turn.UNEXPLAINED_STALLS

    def claim(self, stretch: Stretch) -> float:
        return max(stretch.stall_share - stretch.disturbed, 0)

    def explain(self, claims: Claims) -> Finding:
        longest_ns = max(
            (end - start for claim in claims for (start, end), _ in claim.stretch.stalls), default=0
        )
        longest = units.seconds(longest_ns / units.NS_PER_S)
        return Finding(
            f"its tokens stopped for up to {longest} at a time, and no other prompt or preemption was seen",
            [Evidence("stalled_time", claims.seconds, "s", "measured")],
        )

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        if claims.main.conditions.load.running is None and claims.main.engine.load_series:
            yield Proposal("get_evidence", f"{_DOCTOR}: its metrics would show other processes' calls")
        else:
            yield Proposal("get_evidence", "Look for a pause in the engine's log")


class Rest(Rule):
    cause = UNKNOWN
    phases = PHASES
    domains = ("unknown",)
    turn = Turn.REST

    def claim(self, stretch: Stretch) -> float:
        return stretch.left

    def subject(self, stretch: Stretch) -> object:
        return stretch.model if stretch.call else stretch.span.name

    def explain(self, claims: Claims) -> Finding:
        stretch, gap = claims.main, _gap(claims)
        known = Finding("")
        if stretch.phase == "prefill" and stretch.call:
            known = prefill.describe(claims)
        elif stretch.phase == "decode":
            step_s = stretch.steady_step_s
            if used := stretch.bandwidth(step_s):
                known = Finding(stretch.describe_bandwidth(used, step_s), used.evidence())
            elif step_s:
                known = Finding(f"{units.number(1 / step_s)} tokens/s")
            known = Finding(known.detail, [*known.evidence, *stretch.decode_evidence()])
        elif stretch.span.generates and stretch.phase == "other":
            known = Finding("", [Evidence("call_overhead", claims.seconds, "s", "derived")])
        elif stretch.phase == "other" and stretch.timeline.dropped_spans:
            known = Finding(
                "", [Evidence("dropped_spans", stretch.timeline.dropped_spans, "{span}", "measured")]
            )
        return Finding("; ".join(filter(None, (known.detail, gap.missing))), known.evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        yield Proposal("get_evidence", _gap(claims).step)


def _gap(claims: Claims) -> _Gap:
    stretch = claims.main
    if stretch.phase == "model_unsplit":
        return _unsplit(stretch)
    if stretch.phase == "engine_queue":
        return _Gap(
            "the engine's timings leave this wait over, but little other work was seen there", _DOCTOR
        )
    if stretch.phase == "prefill":
        return _of_prefill(stretch)
    if stretch.phase == "decode":
        return _of_hardware(stretch) or _of_inputs(stretch) or _of_readings(stretch)
    return _of_the_app(stretch)


def _unsplit(stretch: Stretch) -> _Gap:
    span = stretch.span if stretch.call_index is None else stretch.timeline.spans[stretch.call_index]
    if span.outcome != "accepted":
        ending = span.error_type or span.outcome
        return _Gap(f"a model call ended without a whole reply ({ending})", "Look for it in the engine's log")
    if stretch.call and stretch.call.endpoint == IN_PROCESS:
        return _Gap("a model call marked no tokens", "Call token() for each token")
    if stretch.call and stretch.call.split == "engine":
        return _Gap(
            "the engine's timings leave this over: it may be the link, a gateway or other processes' calls",
            _DOCTOR,
        )
    streamed = stretch.call and stretch.call.streamed
    return _Gap(
        "this part of a model call could be load, queue, prefill or decode, and the engine did not say",
        _DOCTOR if streamed else f"Stream the reply, or {_DOCTOR[0].lower()}{_DOCTOR[1:]}",
    )


def _of_the_app(stretch: Stretch) -> _Gap:
    if stretch.span.generates:
        return _Gap(
            "this time lies outside the engine's timings: the fixed work of each call, at either end",
            "Make fewer and larger calls",
        )
    if count := stretch.timeline.dropped_spans:
        return _Gap(
            f"{count:,} spans beyond the limit for one request were not recorded",
            "Mark the loop rather than each turn of it, or split the work into several requests",
        )
    if stretch.timeline.remote:
        return _Gap(
            "the client was busy between two calls, which a proxy cannot see into",
            "Trace or profile the client",
        )
    functions = stretch.span.profile.functions if stretch.span.profile else ()
    if (waiter := max(functions, key=lambda one: one.waiting_s, default=None)) and waiter.waiting_s:
        return _Gap(
            f"{waiter.function} was waiting, not running: in a sleep, a lock, a read or an untraced client",
            f"Look at what {waiter.function} waits for, or mark it as a tool",
        )
    name = stretch.span.name
    did = "spent this time in" if stretch.span.cpu_ns is None else "was not running, but waiting for"
    return _Gap(f"{name} {did} something that no marker covers", f"Mark what {name} waits for as a tool")


def _of_prefill(stretch: Stretch) -> _Gap:
    if stretch.may_hold_a_wait:
        return _Gap("the engine gave no timings, so this may also hold a model load or a wait", _DOCTOR)
    if gap := _of_hardware(stretch):
        return gap
    if prefill.enough_tokens(stretch) < 1:
        return _Gap("so short a prompt is mostly the engine's fixed cost", "Make fewer and larger calls")
    return _of_readings(stretch)


def _of_hardware(stretch: Stretch) -> _Gap | None:
    conditions = stretch.conditions
    if stretch.call is None:
        return _Gap(
            "a bare marker says nothing of the model", "Use model_call(model, weight_bytes=, device=)"
        )
    if conditions.sight == "hidden":
        return _Gap("the engine's hardware cannot be seen from this process", _DOCTOR)
    if conditions.sight == "unsampled":
        return _Gap(
            "no hardware readings cover it", "Leave sample_interval above 0, and run `meshtrace doctor`"
        )
    if conditions.processor == "unknown":
        step = "Pass device= to model_call" if stretch.call.endpoint == IN_PROCESS else _DOCTOR
        return _Gap("it is not known which device runs the model", step)
    if conditions.processor == "gpu" and conditions.gpu is None:
        return _Gap("the engine's GPU could not be read or picked out", "Run `meshtrace doctor` on its host")
    return None


def _of_inputs(stretch: Stretch) -> _Gap | None:
    used: Bandwidth | None = stretch.bandwidth(stretch.steady_step_s)
    if used is None and stretch.step_s is None:
        return _Gap(
            "too few steps were timed to give a rate", "Look at a longer answer that is read promptly"
        )
    if used is None:
        declared = stretch.call and stretch.call.endpoint == IN_PROCESS
        step = "Pass weight_bytes= to model_call" if declared else _DOCTOR
        return _Gap("the bytes that a step reads are not known", step)
    if used.ceiling_bytes_per_s is None:
        return _Gap(
            f"the ceiling of {used.domain.upper()} is not known", "Run `meshtrace calibrate` on its host"
        )
    on_cpu = used.domain == "dram"
    if on_cpu and cpu_decode.beyond_the_cache(stretch) < 1 and (used.share or 0) > 0.5:
        return _Gap("a model this small is read largely from the CPU's cache", "Profile the engine")
    if used.plausible < 1 or (on_cpu and cpu_decode.within_calibration(stretch) < 1):
        return _Gap(
            "the ceiling cannot be right for this work, so an input is wrong",
            "Check the model's size, and run `meshtrace calibrate` again while the host is idle",
        )
    return None


def _of_readings(stretch: Stretch) -> _Gap:
    gpu = stretch.conditions.gpu
    if gpu is None:
        if stretch.conditions.cpu.run_queue_s_per_s is None:
            return _Gap(
                "its wait for a core could not be read", "Run `meshtrace doctor` on the engine's host"
            )
        return _Gap("the engine's cores were mostly idle", "Profile the engine: it waits for something else")
    if gpu.shared:
        return _Gap("another process shares the GPU", "Give the engine a GPU of its own, and measure again")
    if gpu.busy is None and gpu.partitioned:
        return _Gap("a partitioned GPU reports no utilisation", "Measure once on a whole GPU")
    if gpu.busy is None:
        return _Gap("the phase was too short for the GPU's utilisation to settle", "Look at a longer call")
    if gpu.busy < _IDLE_GPU_SHARE:
        return _Gap("the GPU was idle, so the work ran elsewhere", "Check which device the engine uses")
    if stretch.phase == "decode" and stretch.call and stretch.call.drafted:
        return _Gap("each step also drafts and checks tokens", "Measure once without speculative decoding")
    if stretch.phase == "decode" and gpu_step.may_hide_a_batch(stretch):
        return _Gap("other processes' calls may have shared each step", "Turn on the engine's /metrics")
    return _Gap(f"kernels ran for {gpu.busy:.0%} of the time, and no one limit stands out", "Profile the GPU")


RULES = (UnexplainedStalls(), Rest())
