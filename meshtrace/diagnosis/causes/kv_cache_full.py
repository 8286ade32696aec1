"""A queue for KV memory, while slots are free."""

from __future__ import annotations

import math
from collections.abc import Iterator

from meshtrace import units
from meshtrace.diagnosis import kv_memory
from meshtrace.diagnosis.causes.waiting import Overload
from meshtrace.diagnosis.phase_interval import PhaseInterval
from meshtrace.diagnosis.rival_actions import about_the_culprit
from meshtrace.diagnosis.rule import Alert, Cause, Claims, Finding, Order, Proposal
from meshtrace.engines.options import COMPLETE, HEADROOM
from meshtrace.models.memory import OVERHEAD_BYTES
from meshtrace.performance.shares import clamp, ramp
from meshtrace.records.verdict import Domain, Evidence

# Both are means over the wait, in which sequences end and others begin.
_FULL_KV_SHARES = (kv_memory.FULL_SHARE - 0.05, kv_memory.FULL_SHARE + 0.05)
_FREE_SLOT_SHARES = (0.95, 0.8)
_UNSEEN_GROWTH = 1.5  # Where the free memory cannot be seen, a step that is likely to fit.


class KvCacheFull(Overload):
    cause = Cause(
        "kv_cache_full",
        "calls wait for room in the KV cache, though slots are free",
        "During the wait, the engine's metrics showed a KV cache with no room for this call's prompt, "
        "and fewer running sequences than slots. The seconds are that wait. Where the engine evicted "
        "sequences meanwhile and few calls waited, the cause is `kv_preemption`.",
        "Give the KV cache more memory, keep it in 8 bits, or add a replica. More slots do not help.",
        "#e64980",
        "scripted readings",
        Alert("KvCacheFull", "The trace gives the sequences that fit. `meshtrace plan` shows what would."),
    )
    phases = ("engine_queue",)
    domains = ("hbm", "dram")
    order = Order.STALLS - 3

    def claim(self, interval: PhaseInterval) -> float:
        load, slots = interval.conditions.load, interval.facts.slots
        if interval.call is None or not load.kv_used_share or not load.running:
            return 0
        held = interval.engine.kv_tokens(interval.facts)
        needed = load.kv_used_share + (interval.evaluated_tokens / held if held else 0)
        ranks = interval.layout.data if interval.layout else 1
        # Sequences that are bound by memory vary in number, so they would not stay at a default's.
        pinned = (one for one in interval.engine.default_slots if 0.99 * one <= load.running / ranks <= one)
        slots = slots or next(pinned, None)
        has_a_slot = ramp(load.running / ranks / slots, *_FREE_SLOT_SHARES) if slots else 1
        # Evicted sequences wait too, but they are never more than those that run.
        new = ramp((load.waiting or 0) / load.running, 1, 2) if load.preemptions else 1
        return interval.left * ramp(needed, *_FULL_KV_SHARES) * has_a_slot * new

    def domain(self, interval: PhaseInterval) -> Domain:
        gpu, processor = interval.conditions.gpu, interval.conditions.processor
        if processor == "cpu" or (gpu and gpu.unified):
            return "dram"
        return "hbm" if processor == "gpu" else "unknown"

    def explain(self, claims: Claims) -> Finding:
        load, slots = claims.main.conditions.load, claims.main.facts.slots
        assert load.kv_used_share and load.running
        running = round(load.running)
        used = f"only {running:,} of {slots:,} slots in use" if slots else units.plural(running, "sequence")
        detail = f"waited {units.seconds(claims.seconds)} for room in the KV cache, "
        detail += f"which was {load.kv_used_share:.0%} full with {used}"
        evidence = [
            Evidence("kv_used", load.kv_used_share, "1", "measured"),
            Evidence("batch_size", load.running, "{sequence}", "measured"),
        ]
        if load.waiting:
            detail += f", and {units.plural(max(round(load.waiting), 1), 'call')} waiting"
            evidence.append(Evidence("engine_waiting", load.waiting, "{call}", "measured"))
        if (culprit := self.culprit(claims)) and culprit.is_another_agent:
            detail += f"; it was {culprit.mostly}behind calls from {culprit.title}"
            evidence.append(culprit.evidence())
        return Finding(detail, evidence)

    def propose(self, claims: Claims) -> Iterator[Proposal]:
        interval, load = claims.main, claims.main.conditions.load
        wanted = 1 + max(load.waiting or 0, 1) / (load.running or 1)  # Over the cache's present size.

        def with_room(growth: float, action: str, text: str) -> Proposal:
            """The queue drains as much faster as more sequences run, and is gone once all of them fit."""
            fraction = max(1 - 1 / growth, clamp((growth - 1) / (wanted - 1)))
            return claims.removal(action, text, "modelled", fraction)

        held, spare = interval.engine.kv_tokens(interval.facts) or 0, _spare_tokens(interval)
        # An engine's file adds headroom to what is asked for, and that must fit too.
        growth = min(wanted, _UNSEEN_GROWTH if spare is None else (1 + spare / (held or 1)) / HEADROOM)
        if change := interval.change("kv_memory", held * growth):
            text = "the KV cache is full, and calls wait for room in it"
            unsure = Proposal("more_kv_memory", f"{text}. Check that the device has that memory free")
            more = unsure if spare is None else with_room(growth * HEADROOM, "more_kv_memory", text)
            yield more.by_setting(change)
        if change := interval.change("kv_type"):
            text = "in 8 bits, the KV cache holds twice the tokens. Check the answers' quality"
            yield with_room(2, "smaller_kv_cache", text).by_setting(change).of_kind("tradeoff")
        elif COMPLETE not in interval.facts.settings and not held:  # Its settings could not be read.
            yield Proposal("more_kv_memory", "Give the KV cache more memory, or keep it in 8 bits")
        yield from about_the_culprit(self.culprit(claims), "modelled")
        text = f"Add {units.plural(math.ceil(wanted) - 1, 'replica')} of the engine, or as much GPU memory"
        yield with_room(wanted, "more_replicas", text).of_kind("hardware")


def _spare_tokens(interval: PhaseInterval) -> float | None:
    """What the GPUs' free memory would hold."""
    gpu, token_bytes = interval.conditions.gpu, interval.facts.kv_bytes(1)
    if gpu is None or gpu.free_bytes is None or not token_bytes:
        return None
    cards = interval.layout.cards_per_call if interval.layout else 1
    return max(gpu.free_bytes - OVERHEAD_BYTES["hbm"], 0) * cards / token_bytes


RULES = (KvCacheFull(),)
