"""One span of a request, with all that is known about it, while its time is shared out among causes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from meshtrace import engines, units
from meshtrace.diagnosis.readings.observe import NO_MODEL
from meshtrace.engines.options import PROTOCOL, Setting
from meshtrace.performance.prompt_cache import CacheUse, cache_use
from meshtrace.performance.shares import clamp, ramp
from meshtrace.performance.step_cost import Device, Step
from meshtrace.records.conditions import Conditions, ModelRun, ModelRuns
from meshtrace.records.gpu_layout import GpuLayout
from meshtrace.records.model import ModelFacts, SettingChange
from meshtrace.records.timeline import IN_PROCESS, Interval, Sharing, Span, Timeline
from meshtrace.records.verdict import Evidence, Provenance
from meshtrace.units import NS_PER_S

# Fewer steps than this are dominated by warm-up and by the granularity of the engine's timer.
_FEWEST_STEPS = 4
# With less work than this, a call's fixed cost would distort its rate.
_FEWEST_COMPARED_STEPS, _FEWEST_COMPARED_TOKENS = 8, 64
# Steps of one decode differ by up to twice. A gap of four is surely a stall.
_STALL_RATIOS = (2, 4)
# Caches hold some of the weights, and a calibration is good to about a tenth. Beyond, an input is wrong.
_IMPOSSIBLE_SHARES = {"measured": (1.15, 1.3), "spec": (0.97, 1.1)}
_MOST_OTHER_SEQUENCES = 0.05  # On average. So few change a step by less than its own spread.
_T = TypeVar("_T")
_NOTHING_KNOWN = Conditions()
_NO_RUN = ModelRun()
_ALONE = Sharing()


class Bandwidth(NamedTuple):
    """What decode drew from the memory that held the weights."""

    domain: Literal["dram", "hbm"]
    bytes_per_s: float
    source: Provenance
    ceiling_bytes_per_s: float | None
    ceiling_source: Literal["measured", "spec"]

    @property
    def share(self) -> float | None:
        return self.bytes_per_s / self.ceiling_bytes_per_s if self.ceiling_bytes_per_s else None

    @property
    def plausible(self) -> float:
        """Falls to 0 where a derived figure exceeds what the memory can give."""
        fine, impossible = _IMPOSSIBLE_SHARES[self.ceiling_source]
        return ramp(self.share or 0, impossible, fine) if self.source == "derived" else 1

    def evidence(self) -> list[Evidence]:
        found = [Evidence(f"{self.domain}_bandwidth", self.bytes_per_s, "By/s", self.source)]
        if ceiling := self.ceiling_bytes_per_s:
            found.append(Evidence(f"{self.domain}_ceiling", ceiling, "By/s", self.ceiling_source))
        return found


class PhaseInterval:
    def __init__(
        self, timeline: Timeline, index: int, critical_ns: int, call_index: int | None, runs: ModelRuns
    ) -> None:
        self.timeline = timeline
        self.index = index
        self.span = span = timeline.spans[index]
        self.phase = span.phase
        self.is_stage = span.kind == "stage"
        self.critical_s = critical_ns / NS_PER_S
        self.call_index = call_index
        self.call = call = None if call_index is None else timeline.spans[call_index].call
        self.model = call.key if call else NO_MODEL
        run = runs.get(self.model, _NO_RUN)
        self.facts, self.baseline = run.facts, run.baseline
        self.usual = run.baseline.step if span.phase == "decode" else run.baseline.prefill
        self.conditions = run.conditions.get(span.phase, _NOTHING_KNOWN)
        # In every phase: an engine that is deep in a step reports it only afterwards.
        self.loads = [one.load for one in run.conditions.values()] or [self.conditions.load]
        self.engine = engines.named(call.engine if call else None)
        self.sharing = (call and call.sharing) or _ALONE

        self.prompt_tokens = (call and (call.input_tokens or call.estimated_input_tokens)) or 0
        decode_s = (call and call.decode_s) or 0
        self.steps = call.decode_steps or 0 if call and decode_s else 0
        self.step_s = decode_s / self.steps if self.steps >= _FEWEST_STEPS else None  # With stalls and all.
        # Of the engine's work, which goes on while a consumer holds the stream.
        is_timed = decode_s and span.phase == "decode" and self.is_stage
        self.duration_s = decode_s if is_timed else max(span.duration_s, 1e-9)

        # Shares of the span's own time. The rules take theirs in turn, out of what is left.
        self.left = 1.0
        self.stalled = 0.0  # Taken by causes that stop the work, and do not grow with it.
        self.disturbed = 0.0  # Taken by causes that stop the work or slow it.
        self.batched = 0.0  # The part of that which other sequences added.
        self.figures: dict[object, Any] = {}  # See `remembered`.

    @cached_property
    def tool(self) -> Span:
        """The tool that this is, or that runs it as a sub-agent."""
        span = self.span
        while span.kind != "tool" and span.parent is not None:
            span = self.timeline.spans[span.parent]
        return span if span.kind == "tool" else self.span

    @property
    def call_span(self) -> Span:
        """The model call that this is a part of, or else this span."""
        return self.span if self.call_index is None else self.timeline.spans[self.call_index]

    @property
    def server(self) -> str:
        """The host and port of the call that this is, or is a stage of."""
        span = self.timeline.spans[self.span.parent or 0] if self.is_stage else self.span
        return urlsplit(span.call.endpoint).netloc or span.name if span.call else span.name

    @cached_property
    def served(self) -> ModelFacts:
        """The facts, with this call's own options among the engine's settings."""
        if self.call is None:
            return self.facts
        settings = {**self.facts.settings, **self.call.options, PROTOCOL: self.call.protocol or ""}
        return replace(
            self.facts,
            settings=settings,
            context_tokens=self.call.context_tokens or self.facts.context_tokens,
        )

    def change(self, setting: Setting, amount: float | None = None) -> SettingChange | None:
        return self.engine.change(setting, amount, self.served)

    @cached_property
    def was_alone(self) -> bool:
        """Whether evidence shows that no other call shared the engine's steps. It may have queued."""
        call = self.call
        if call is None or call.endpoint == IN_PROCESS or self.facts.slots == 1:
            return True
        in_turn = self.engine.serves_in_turn and not self.facts.slots
        if call.sharing:
            return in_turn and not call.sharing.decoding
        if running := [load.running for load in self.loads if load.running is not None]:
            return max(running) <= call.sequences + _MOST_OTHER_SEQUENCES
        return in_turn or {load.connections for load in self.loads} - {None} == {0}

    # Decode

    @property
    def left_step_s(self) -> float | None:
        """The step without what the earlier rules have explained."""
        return self.step_s and self.step_s * self.left

    @property
    def working_step_s(self) -> float | None:
        """The step without its stalls."""
        return self.step_s and self.step_s * (1 - self.stalled)

    @property
    def steady_step_s(self) -> float | None:
        """The step of a lone, undisturbed call. It is final once `Order.SHARING` has claimed."""
        return self.step_s and self.step_s * (1 - self.disturbed)

    @cached_property
    def answer_tokens(self) -> float:
        """Of one sequence. Engines differ in whether their count is of one choice or of all."""
        if self.call is None:
            return 0
        counted = (self.call.output_tokens or 0) / self.call.sequences
        return max(counted, self.call.decode_steps + 1 if self.call.decode_steps else 0)

    @cached_property
    def context_tokens(self) -> float:
        """Of one sequence, on average over the phase."""
        if self.call is None:
            return 0
        if self.phase == "prefill":
            return self.prompt_tokens - self.evaluated_tokens / 2
        return self.prompt_tokens + self.answer_tokens / 2

    @cached_property
    def other_sequences(self) -> float:
        """Other calls' sequences in each step, on average."""
        slots = self.facts.slots
        if self.call is None or slots == 1:
            return 0
        # A call whose phase we could not see is decoding only if the engine had a slot for it.
        seen = self.sharing.decoding + (self.sharing.unplaced if self.engine.batches or slots else 0)
        reported = (self.conditions.load.running or 0) - self.call.sequences
        # Each data parallel rank has a batch of its own, and the least busy one takes the next call.
        ranks = self.layout.data if self.layout else 1
        others = (max(seen, reported) + 1) / ranks - 1 if ranks > 1 else max(seen, reported)
        return clamp(others, 0, slots - 1 if slots else float("inf"))

    @cached_property
    def own_step(self) -> Step:
        """What a step would read for this call alone."""
        return Step(self.facts, self.context_tokens, self.call.sequences if self.call else 1)

    @cached_property
    def step(self) -> Step:
        return Step(self.facts, self.context_tokens, self.own_step.batch + self.other_sequences)

    @cached_property
    def stalls(self) -> list[tuple[Interval, float]]:
        """The stream's long gaps, each with the share of it in which the engine stood still."""
        rhythm = self.call.rhythm if self.call and self.phase == "decode" and self.is_stage else None
        if rhythm is None or not rhythm.usual_gap_s:
            return []
        ratios = ((gap, (gap[1] - gap[0]) / NS_PER_S / rhythm.usual_gap_s) for gap in rhythm.long_gaps)
        return [(gap, ramp(ratio, *_STALL_RATIOS) * (1 - 1 / ratio)) for gap, ratio in ratios if ratio > 1]

    @cached_property
    def stall_share(self) -> float:
        if not self.stalls or self.call is None or self.call.rhythm is None:
            return 0
        rhythm = self.call.rhythm
        gaps_s = sum((end - start) * share for (start, end), share in self.stalls) / NS_PER_S
        # A gap may hold tokens that were kept back: a tool call, or a proxy's buffer. Then no time is spare.
        spare_s = self.duration_s - self.steps * rhythm.usual_gap_s
        return clamp(min(gaps_s + rhythm.more_long_gaps_s, spare_s) / self.duration_s)

    @cached_property
    def layout(self) -> GpuLayout | None:
        gpu = self.conditions.gpu
        return self.engine.layout(self.facts, len(gpu.uuids)) if gpu else None

    @cached_property
    def device(self) -> Device | None:
        """The engine's GPUs, as the cost model takes them."""
        gpu = self.conditions.gpu
        rate = gpu and (gpu.ceiling_bytes_per_s or gpu.peak_bytes_per_s)
        if gpu and gpu.unified and not rate:  # It reads the memory that the CPU's calibration read.
            rate = self.conditions.cpu.dram_ceiling_bytes_per_s
        if gpu is None or not rate or self.layout is None:
            return None
        offloads = self.engine.offloads_to_cpu and not gpu.unified
        cpu_share = 1 - (self.conditions.gpu_share or 1) if offloads else 0
        # An engine that reports its share moves whole layers. Otherwise experts leave first, as in `plan`.
        if self.facts.gpu_share is None and (experts := self.facts.expert_bytes):
            cpu_share = self.step.share_read_outside(cpu_share * (self.step.dense_bytes + experts))
        return Device(
            rate,
            calibrated=bool(gpu.ceiling_bytes_per_s or not gpu.peak_bytes_per_s),
            cpu_share=cpu_share,
            dram_bytes_per_s=self.conditions.cpu.dram_ceiling_bytes_per_s,
            link="network" if self.layout.tensor > len(gpu.uuids) else gpu.link,
            learnt_share=self.baseline.attained_share,
        ).laid_out(self.layout)

    def bandwidth(self, step_s: float | None, step: Step | None = None) -> Bandwidth | None:
        """With steps of this length. A counter is preferred where it counts the engine alone."""
        cpu, gpu = self.conditions.cpu, self.conditions.gpu
        derived = (step or self.step).size_bytes / step_s if step_s and self.facts.step_bytes else None
        faster = (self.step_s or 1) / (step_s or self.step_s or 1)  # A counter's rate is of the whole phase.
        if self.conditions.processor == "cpu":
            # The host's counters hold every process's traffic, so they only bound the engine's.
            counted = None if cpu.dram_bytes_per_s is None else cpu.dram_bytes_per_s * faster
            if counted is not None and (counted < derived if derived else (cpu.neighbour_cores or 0) < 0.25):
                return Bandwidth("dram", counted, "measured", cpu.dram_ceiling_bytes_per_s, "measured")
            ceiling = cpu.dram_ceiling_bytes_per_s
            return Bandwidth("dram", derived, "derived", ceiling, "measured") if derived else None
        if gpu is None or self.layout is None:
            return None
        device, step = self.device, step or self.step
        if device and derived:
            derived *= (device.weight_bytes(step) + step.kv_bytes) / step.size_bytes
        ceiling = device.hbm_bytes_per_s * device.parallel_gpus if device else None
        basis: Literal["measured", "spec"] = "measured" if device and device.calibrated else "spec"
        if gpu.hbm_bytes_per_s is not None and not gpu.shared:
            return Bandwidth("hbm", gpu.hbm_bytes_per_s * faster, "measured", ceiling, basis)
        resident = 1 - device.cpu_share if device else self.conditions.gpu_share or 1
        return Bandwidth("hbm", derived * resident, "derived", ceiling, basis) if derived else None

    def describe_bandwidth(self, used: Bandwidth, step_s: float | None) -> str:
        text = f"{units.rate(used.bytes_per_s)} ({used.source})"
        if used.source == "derived" and step_s:
            unit = "step" if self.call and self.call.drafted else "token"
            pace = f"{units.number(1 / step_s)} {unit}s/s"
            text = f"{units.size(used.bytes_per_s * step_s)} per {unit} at {pace} = {text}"
        if used.ceiling_bytes_per_s:
            owner = "this host's" if used.domain == "dram" else "the GPU's"
            text += f", {used.share:.0%} of {owner} {units.rate(used.ceiling_bytes_per_s)}"
            text += f" ({used.ceiling_source})"
        return text

    def decode_evidence(self) -> list[Evidence]:
        found = []
        if self.step_s:
            found.append(Evidence("decode_steps", self.steps, "{step}", "measured"))
            found.append(Evidence("step_rate", 1 / self.step_s, "{step}/s", "measured"))
        if self.disturbed and (steady_s := self.steady_step_s):  # The bandwidth is judged at this rate.
            found.append(Evidence("undisturbed_step_rate", 1 / steady_s, "{step}/s", "derived"))
        if self.facts.step_bytes and self.steps:
            found.append(Evidence("bytes_per_step", self.step.size_bytes, "By", "derived"))
        if self.other_sequences or self.conditions.load.running is not None:
            found.append(Evidence("batch_size", self.step.batch, "{sequence}", "measured"))
        return found

    # Prefill

    @property
    def may_hold_a_wait(self) -> bool:
        """A server's time to the first token, with no timings, may hold a load and a queue as well."""
        return bool(self.call and self.call.split == "arrival" and self.call.endpoint != IN_PROCESS)

    @cached_property
    def cache(self) -> CacheUse:
        prefill_s = self.duration_s if self.phase == "prefill" and not self.may_hold_a_wait else None
        return cache_use(self.call, prefill_s, self.facts.cache_block_tokens) if self.call else CacheUse(0)

    @property
    def cached_tokens(self) -> float:
        return self.cache.hit

    @cached_property
    def evaluated_tokens(self) -> float:
        return max(self.prompt_tokens - self.cached_tokens, 0)

    # Against earlier calls

    @cached_property
    def comparable_work(self) -> float:
        """Its steps or prompt tokens, where they are known and enough to set against other calls."""
        call = self.call
        if call is None or self.call_index is None or not self.is_stage or self.span.unfinished:
            return 0
        if self.phase not in ("prefill", "decode"):
            return 0
        earlier = self.timeline.spans[self.call_index : self.index]
        just_loaded = any(span.phase == "model_load" for span in earlier)  # Its caches are cold.
        is_dearer = call.extras or call.sampling_s if self.phase == "decode" else call.images
        if just_loaded or call.sequences > 1 or is_dearer:
            return 0
        if self.phase == "decode":
            timed = call.split != "estimated" or call.first_token_s is not None
            return self.steps if timed and self.steps >= _FEWEST_COMPARED_STEPS else 0
        counted = call.cached_tokens is not None or call.reuse is None or call.reuse.prefix_share < 0.1
        timed = call.split != "estimated" and not self.may_hold_a_wait
        known = counted and timed
        return self.evaluated_tokens if known and self.evaluated_tokens >= _FEWEST_COMPARED_TOKENS else 0

    @cached_property
    def usual_s(self) -> float | None:
        """How long the phase takes for a call like this one that runs alone and undisturbed."""
        work = self.comparable_work
        return work * self.usual.at(self.context_tokens) if self.usual and work else None

    @cached_property
    def trust_in_usual(self) -> float:
        return 0 if self.usual_s is None else self.context_is_usual

    @property
    def context_is_usual(self) -> float:
        """Falls to 0 as the context leaves the lengths that the baseline has seen."""
        if self.usual is None:
            return 0
        tokens, slack = self.context_tokens, 200  # So few tokens of context cost next to nothing.
        longer = (tokens + slack) / (self.usual.longest_context + slack)
        shorter = (self.usual.shortest_context + slack) / (tokens + slack)
        return ramp(max(longer, shorter), 2.5, 1.25)

    def lost_share(self, estimate: float, least: float, most: float) -> float:
        """The share of the whole that a cause took. The arguments are shares of what is left.

        The cause's own evidence gives the estimate and the bounds. Between those, the baseline decides.
        """
        if self.usual_s and self.left:
            excess = 1 - self.usual_s / (self.duration_s * self.left)
            estimate += self.trust_in_usual * (clamp(excess, least, most) - estimate)
        return self.left * clamp(estimate)


def remembered(figure: Callable[[PhaseInterval], _T]) -> Callable[[PhaseInterval], _T]:
    """For a figure that several rules ask for. It is worked out again only once more time is disturbed."""

    @wraps(figure)
    def once(interval: PhaseInterval) -> _T:
        key = figure, interval.disturbed
        if key not in interval.figures:
            interval.figures[key] = figure(interval)
        found: _T = interval.figures[key]
        return found

    return once
