"""A request makes the choice of each token dear: on one core, over the whole vocabulary."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from meshtrace import units
from meshtrace.diagnosis import gpu_step
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal, Rule
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.timeline import Extra
from meshtrace.records.verdict import Basis, Evidence

CONSTRAINED = Cause(
    "constrained_sampling",
    "a grammar or a schema is checked on the CPU for each token",
    "The request has a grammar, a JSON schema, JSON mode or a forced tool call. The seconds are what the "
    "engine's timings leave between tokens, the time in which its GPU waited, or on a CPU the step's excess "
    "over the baseline, which only calls without these teach.",
    "Simplify the schema, or ask for the format in the prompt and validate the answer in the app.",
    "#d6336c",
    "real engines",
    Alert("ConstrainedSampling", "Look for a new or changed schema.", only_when_slow=True),
)
COSTLY = Cause(
    "costly_sampling",
    "log-probabilities or a sampler go through the whole vocabulary for each token",
    "The request asks for log-probabilities, turns top_k off, or uses the DRY or Mirostat sampler. The "
    "seconds are worked out as for `constrained_sampling`.",
    "Leave that option out of the request.",
    "#f783ac",
    "real engines",
)
_VALIDATE = "ask for JSON in the prompt and validate it in the app"
# What it is called, and what to do. Where a request has several, the first is the dearest.
_WORDS: Mapping[Extra, tuple[str, str]] = {
    "grammar": ("the grammar", "Simplify the grammar, with few alternatives and no long bounded repetitions"),
    "schema": (
        "the JSON schema",
        f"Drop length limits, patterns and long enums from the schema, or {_VALIDATE}",
    ),
    "forced_tool": (
        "the forced tool call's schema",
        'Use tool_choice="auto", or simplify the tool\'s schema',
    ),
    "json": ("JSON mode", f"In place of JSON mode, {_VALIDATE}"),
    "logprobs": ("log-probabilities", "Ask for log-probabilities only in the calls that use them"),
    "no_top_k": ("sorting every token", "Send top_k=40, so that only the likely tokens are sorted"),
    "mirostat": ("the Mirostat sampler", "Use top_k and top_p in place of Mirostat"),
    "dry": ("the DRY sampler", "Turn the DRY sampler off, or lower dry_penalty_last_n"),
}
_CONSTRAINTS = ("grammar", "schema", "forced_tool", "json")
# Undisturbed calls differ from their baseline by a fifth. Half as long again is `slower_than_usual`.
_SLOWER_THAN_USUAL = (1.2, 1.5)


def _dearest(interval: PhaseInterval) -> Extra | None:
    extras = interval.call.extras if interval.call else ()
    return next((one for one in _WORDS if one in extras), None)


def _timed_share(interval: PhaseInterval) -> float | None:
    call = interval.call
    return clamp(call.sampling_s / interval.duration_s) if call and call.sampling_s else None


def share_on_a_gpu(interval: PhaseInterval) -> float:
    """The part of the GPU's wait for the host that is sampling."""
    if interval.conditions.processor != "gpu" or not _dearest(interval):
        return 0
    if (timed := _timed_share(interval)) is not None:
        return timed
    waited, engine = gpu_step.waits(interval).host, interval.engine
    if interval.usual:
        return min(waited, _excess_share(interval))
    # Such engines replay CUDA graphs, so that their GPU hardly waits for anything else.
    has_graphs = (engine.batches or engine.offloads_to_cpu) and not engine.is_off("graphs", interval.served)
    return waited if has_graphs else 0


def _excess_share(interval: PhaseInterval) -> float:
    usual, step_s = interval.usual, interval.steady_step_s
    if not (usual and step_s and interval.was_alone) or interval.step.batch > 1:
        return 0
    ratio = step_s / usual.at(interval.context_tokens)
    sure = ramp(ratio - 3 * usual.spread, *_SLOWER_THAN_USUAL) * interval.context_is_usual
    return (1 - interval.disturbed) * (1 - 1 / ratio) * sure


class _Sampling(Rule):
    phases = ("decode",)

    def __init__(self, cause: Cause, order: int, *, on_a_gpu: bool) -> None:
        self.cause, self.order, self._on_a_gpu = cause, order, on_a_gpu

    def claim(self, interval: PhaseInterval) -> float:
        extra, processor = _dearest(interval), interval.conditions.processor
        if extra is None or (extra in _CONSTRAINTS) != (self.cause is CONSTRAINED):
            return 0
        if self._on_a_gpu or processor == "gpu":
            return self._on_a_gpu and share_on_a_gpu(interval)
        if (timed := _timed_share(interval)) is not None:
            return timed * interval.left
        # Where the engine's cores cannot be seen, other work on them would look the same.
        return _excess_share(interval) if interval.conditions.cpu.run_queue_s_per_s is not None else 0

    def subject(self, interval: PhaseInterval) -> object:
        return interval.model, _dearest(interval)

    def explain(self, claims: Claims) -> Finding:
        interval, gpu = claims.main, claims.main.conditions.gpu
        what, detail = _WORDS[_dearest(interval) or "json"][0], ""
        evidence = [Evidence("sampling_time", claims.seconds, "s", "derived"), *interval.decode_evidence()]
        if step_s := interval.step_s:
            detail = f"{units.seconds(claims.largest.share * step_s)} of each token's {units.seconds(step_s)}"
        detail = f"{what} took {detail or units.seconds(claims.seconds)}, on the CPU"
        if gpu and gpu.busy is not None:
            detail += f"; the GPU was busy for only {gpu.busy:.0%} of the time"
            evidence.append(Evidence("gpu_busy", gpu.busy, "1", "measured"))
        return Finding(detail, evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        interval = claims.main
        basis: Basis = "measured" if _timed_share(interval) else "baseline" if interval.usual else "modelled"
        action = "simpler_format" if self.cause is CONSTRAINED else "simpler_sampling"
        yield claims.removal(action, _WORDS[_dearest(interval) or "json"][1], basis)


# On a CPU, sampling comes off the step before the ceiling judges it. On a GPU, it is one of the waits.
RULES = (
    _Sampling(CONSTRAINED, Order.SHARING + 7, on_a_gpu=False),
    _Sampling(COSTLY, Order.SHARING + 8, on_a_gpu=False),
    _Sampling(CONSTRAINED, Order.AVOIDABLE + 3, on_a_gpu=True),
    _Sampling(COSTLY, Order.AVOIDABLE + 4, on_a_gpu=True),
)
