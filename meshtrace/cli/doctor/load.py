"""An engine's load against its limits, from its own figures."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

from meshtrace import units
from meshtrace.cli.doctor.check import Check, as_step
from meshtrace.diagnosis import kv_memory
from meshtrace.diagnosis.rule import instruction
from meshtrace.discovery.engine_load import parse_load, read_totals
from meshtrace.engines.engine import Engine
from meshtrace.records.hardware import EngineLoad
from meshtrace.records.model import ModelFacts

# These are judgements of what deserves a look.
_MOST_FAILED_SHARE, _MOST_ABORTED_SHARE, _LEAST_HIT_SHARE, _MOST_QUEUE_SHARE = 0.01, 0.05, 0.5, 0.2
_UNEVEN_RATIO, _UNEVEN_KV_GAP = 2, 0.3
_FEWEST_ENDED_CALLS = 10  # An engine that has just started has an empty cache, and no shares to speak of.


def load_checks(engine: Engine, facts: ModelFacts, load: EngineLoad, page: str) -> list[Check]:
    """`page` has its metrics."""
    totals, replicas = read_totals(page, engine.outcome_series), _replicas(page, engine.replica_label)
    return [
        *_now(engine, facts, load, max(len(replicas), 1)),
        *_balance(replicas),
        *_preemptions(engine, facts, load),
        *_latency(load),
        *_outcomes(engine, facts, totals),
    ]


def _replicas(page: str, label: str | None) -> dict[str, EngineLoad]:
    lines: dict[str, list[str]] = {}
    for found in re.finditer(rf'^.*[{{,]{label}="(\w{{1,16}})".*$', page if label else "", re.MULTILINE):
        lines.setdefault(found[1], []).append(found[0])
    return {name: load for name, own in lines.items() if (load := parse_load("\n".join(own)))}


def _now(engine: Engine, facts: ModelFacts, load: EngineLoad, ranks: int) -> Iterator[Check]:
    if load.running is None:
        if load.waiting is not None or load.kv_used_share is not None:
            yield Check("Load", "absent", "its metrics have no count of the running calls")
        return
    running, waiting, kv_share = load.running, load.waiting or 0, load.kv_used_share
    calls = f"{running:.0f} running" + f" and {waiting:.0f} waiting" * (load.waiting is not None)
    growth = (running + waiting) / max(running, 1)
    replicas = f"add {units.plural(max(math.ceil(growth) - 1, 1), 'replica')}"
    every_slot = bool(facts.slots and running >= facts.slots * ranks)
    if waiting and not running:
        finding = f"{calls}: the engine is starting, is stuck, or waits for another server"
        yield Check("Queue", "slow", finding, "look again in a minute, and then in the engine's log")
    elif kv_share is not None and kv_share >= kv_memory.FULL_SHARE and not (waiting and every_slot):
        held = engine.kv_tokens(facts)
        change = engine.change("kv_memory", held * max(growth, 1.1), facts) if held else None
        steps = [f"{instruction(change)}, if that much memory is free"] if change else []
        if halved := engine.change("kv_type", None, facts):
            steps.append(f"{instruction(halved)}, which doubles its room and may alter the answers")
        finding = f"{kv_share:.0%} full, with {calls}"
        finding += ": calls wait for its memory" if waiting else ": the next long prompt will wait"
        yield Check("KV cache", "slow", finding, _in_turn([*steps, replicas]), change or halved)
    elif waiting and every_slot:
        # More sequences must also fit in the KV cache.
        slots = min(growth, kv_memory.FULL_SHARE / kv_share if kv_share else growth) * running / ranks
        change = engine.change("slots", math.floor(slots), facts)
        if_it_fits = ", if memory is free for each slot's context" * bool(engine.slot_bytes(facts))
        steps = [instruction(change) + if_it_fits] if change else []
        yield Check("Queue", "slow", f"{calls}: every slot is taken", _in_turn([*steps, replicas]), change)
    elif waiting:  # No limit was seen, so those that run do not show what a replica can take.
        finding = f"{calls}: calls arrive faster than the engine starts on them"
        yield Check("Queue", "slow", finding, "trace the app to see whose calls they are, or add replicas")
    else:
        kv = "" if kv_share is None else f", and the KV cache is {kv_share:.0%} full"
        idle = running <= 1 and not every_slot and engine.batches
        yield Check("Load", "ok", f"{calls}{kv}" + "; it has room for more calls at once" * idle)


def _in_turn(steps: list[str]) -> str:
    return ". If that is not enough, ".join(map(as_step, steps))


def _balance(ranks: Mapping[str, EngineLoad]) -> Iterator[Check]:
    if len(ranks) < 2:
        return
    calls = {rank: (one.running or 0) + (one.waiting or 0) for rank, one in ranks.items()}
    most, least = max(calls, key=calls.__getitem__), min(calls, key=calls.__getitem__)
    kv_shares = [one.kv_used_share or 0 for one in ranks.values()]
    finding = (
        f"replica {most} has {units.plural(calls[most], 'call')} and replica {least} has {calls[least]:.0f}; "
        f"their KV caches are {min(kv_shares):.0%} to {max(kv_shares):.0%} full"
    )
    by_chance = 2 * math.sqrt(calls[most] + calls[least])  # Two standard deviations of random routing.
    uneven = calls[most] >= _UNEVEN_RATIO * calls[least] and calls[most] - calls[least] > by_chance
    one_queue = len({bool(one.waiting) for one in ranks.values()}) > 1
    if uneven or one_queue or max(kv_shares) - min(kv_shares) >= _UNEVEN_KV_GAP:
        yield Check(
            "Replicas", "slow", f"uneven: {finding}", "route each new conversation to the least loaded"
        )
    else:
        yield Check("Replicas", "ok", finding)


def _preemptions(engine: Engine, facts: ModelFacts, load: EngineLoad) -> Iterator[Check]:
    if load.preemptions:
        evicted = units.plural(load.preemptions, "sequence")
        finding = f"since it started, it has evicted {evicted} for lack of KV memory"
        if (load.kv_used_share or 0) >= kv_memory.FULL_SHARE:  # That row has the fix.
            yield Check("Preemptions", "note", finding)
            return
        held = engine.kv_tokens(facts)
        change = engine.change("kv_memory", held + 1, facts) if held else None
        remedy = _in_turn([instruction(change)]) if change else "run fewer or shorter sequences at once"
        yield Check("Preemptions", "note", finding, remedy, change)


def _latency(load: EngineLoad) -> Iterator[Check]:
    if not (load.finished and load.decode_s and load.prefill_s and load.output_tokens):
        return
    queue_s, prefill_s = (load.queue_s or 0) / load.finished, load.prefill_s / load.finished
    token_s = load.decode_s / max(load.output_tokens - load.finished, 1)
    finding = (
        f"since it started, a call has on average waited {units.seconds(queue_s)}, taken "
        f"{units.seconds(prefill_s)} for its prompt, and {units.seconds(token_s)} for each token"
    )
    queued = queue_s > _MOST_QUEUE_SHARE * (queue_s + prefill_s + load.decode_s / load.finished)
    yield Check(
        "Latency", "note" if queued else "ok", finding, "trace the app to see whose calls queue" * queued
    )


def _outcomes(engine: Engine, facts: ModelFacts, totals: Mapping[str, float]) -> Iterator[Check]:
    failed, aborted = totals.get("failed", 0), totals.get("aborted", 0)
    ended = totals.get("other_ends", 0) + failed + aborted
    if ended < _FEWEST_ENDED_CALLS:
        return
    if failed > _MOST_FAILED_SHARE * ended:
        finding = f"since it started, {failed / ended:.0%} of its {ended:,.0f} calls have failed"
        yield Check("Errors", "note", finding, "look in the engine's log, first for a lack of memory")
    if aborted > _MOST_ABORTED_SHARE * ended:
        finding = f"since it started, clients have abandoned {aborted / ended:.0%} of its {ended:,.0f} calls"
        yield Check("Aborts", "note", finding, "compare the clients' timeouts with the latency")
    if totals.get("cache_queries") and "cache_hits" in totals and not engine.is_off("prefix_cache", facts):
        share = totals["cache_hits"] / totals["cache_queries"]
        finding = f"since it started, {share:.0%} of the prompt tokens have come from the cache"
        remedy = "if the prompts should share a start, trace the app: its verdicts say where that changes"
        low = share < _LEAST_HIT_SHARE
        yield Check("Prefix cache", "note" if low else "ok", finding, remedy * low)
