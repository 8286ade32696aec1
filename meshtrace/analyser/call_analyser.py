"""Lays each call out in stages, by what is known of its engine and of the other calls there."""

from __future__ import annotations

import secrets
from dataclasses import replace
from functools import partial
from time import monotonic_ns

from meshtrace.analyser.baseline_store import BaselineStore
from meshtrace.analyser.ledger import Ledger, LedgerCall
from meshtrace.calls.analysis import analyse
from meshtrace.calls.engine_time import engine_seconds, turn_ns
from meshtrace.calls.exchange import AnalysedCall, Surroundings
from meshtrace.calls.facts import CallFacts
from meshtrace.calls.history import CallHistory
from meshtrace.calls.layout import Layout
from meshtrace.calls.prompts.reuse import PromptComparer
from meshtrace.calls.rhythm import RhythmTracker
from meshtrace.calls.sharing import Peer, sharing
from meshtrace.calls.untraced import NewPrompts, PromptCount, untraced_prompts
from meshtrace.discovery.service import Discovery
from meshtrace.engines import named
from meshtrace.engines.observed import HANDOVER_NS
from meshtrace.performance.intervals import merged
from meshtrace.protocols.prompt_parts import DigestCache
from meshtrace.protocols.request_body import RequestBody
from meshtrace.records.events import LocalCallEnded
from meshtrace.records.timeline import ModelCall
from meshtrace.units import NS_PER_S, encodable, to_ns


class CallAnalyser:
    def __init__(
        self, discovery: Discovery, baselines: BaselineStore, digests: DigestCache | None = None
    ) -> None:
        self._baselines = baselines
        self._discovery = discovery
        # So that the numbers in several analysers' journals do not collide, and stay exact in JSON.
        self._history = CallHistory(PromptComparer(digests, first_number=1 + secrets.randbits(52)))

    def settle(self, call: LedgerCall, *, explain: bool) -> None:
        """Calls must come in the order of their ends, in which the engine's caches saw them."""
        exchange, facts, call.exchange = call.exchange, call.facts, None
        try:
            if exchange and facts and explain and call.is_whole:
                around = self._surroundings(call, facts.call.model)
                call.analysed = analyse(exchange, facts, self._history, around)
            if facts and facts.generated and not (call.analysed and call.analysed.call.reuse):
                self._history.skip_call(call.endpoint, facts.call.model, call.end_ns)
            if facts and call.generates and call.arrived_ns and not facts.error_type:
                self._add_engine_time(call, facts)
        finally:
            call.ledger.settle(call)
            call.body = RequestBody()
            if facts:
                facts.closing = ()

    def add_sharing(self, call: LedgerCall) -> None:
        """As late as it can be, when more of the other calls have ended."""
        if (analysed := call.analysed) and call.generates:
            now_ns = monotonic_ns()
            own, peers = call.as_peer(now_ns), list(call.ledger.others(call, now_ns))
            if named(analysed.call.engine).loads_in_a_child and not analysed.layout.interval("model_load"):
                elsewhere = self._models_with_other_weights(call, peers)
                peers = [one._replace(is_elsewhere=one.model in elsewhere) for one in peers]
            readings = self._discovery.new_prompts(call.endpoint, call.began_ns, call.end_ns)
            untraced = (
                one for one in readings if one.prompts.exceeds(_traced_prompts(one, call.ledger, own, peers))
            )
            peers += list(untraced_prompts(own, analysed.call.rhythm, peers, untraced))
            if found := sharing(own, peers, call.ledger.demand(call.end_ns)):
                analysed.call = replace(analysed.call, sharing=found)

    def _add_engine_time(self, call: LedgerCall, facts: CallFacts) -> None:
        ledger, reply, analysed = call.ledger, facts.reply, call.analysed
        slots = self._discovery.known_facts(call.endpoint, facts.call.model).slots
        if slots is None and named(facts.call.engine).serves_in_turn:
            slots = 1
        ledger.slots = slots
        served_ns = call.began_ns
        if analysed and analysed.layout.split != "none":
            queues = (end_ns for phase, _, end_ns in analysed.layout.stages if phase == "engine_queue")
            served_ns = max((served_ns, *queues))
        elif reply.prefill_s is not None and reply.decode_s is not None:
            served_ns = max(served_ns, call.end_ns - to_ns(reply.timed_s - (reply.queue_s or 0)))
        elif slots and ledger.callers_at(served_ns) >= slots:
            served_ns = turn_ns(served_ns, ledger.others(call, monotonic_ns()), slots)
        call.served_ns = served_ns = min(served_ns, call.end_ns)
        given = (
            (one.served_ns, one.end_ns) for one in ledger.settled_beside(call) if slots and one.served_ns
        )
        served = served_ns, call.end_ns
        engine_s = engine_seconds(served, ledger.caller_changes(*served), given, slots)
        best = analysed or facts
        best.call = replace(best.call, engine_s=engine_s)

    def _surroundings(self, call: LedgerCall, model: str) -> Surroundings:
        discovery, ledger = self._discovery, call.ledger
        place = call.endpoint, call.began_ns, call.end_ns
        around = Surroundings(
            discovery.engine_at(*place),
            callers_ahead=ledger.callers_at(call.began_ns),
            callers_at_start=ledger.callers_at(call.start_ns),
            newest_child_ns=discovery.newest_child_ns(*place),
            peer_ends_ns=ledger.ends_between(call.began_ns, call.end_ns),
        )
        if call.generates:
            others = ledger.others(call, monotonic_ns())
            around.overlapped = bool(around.callers_ahead) or any(
                one.end_ns > call.began_ns for one in others
            )
            around.loads, around.process = discovery.loads_around(*place), discovery.samples(*place)
            around.facts = discovery.known_facts(call.endpoint, model)
            around.engine_started_ns = discovery.engine_started_ns(*place)
            around.baseline = partial(self._baselines.latest, call.endpoint, model)
            around.loop_blocks = merged(call.loop_blocks)
            # While a model is loaded, a call waits only for those that its own process serves.
            was_loaded = 0 < (around.newest_child_ns or 0) < call.start_ns
            if around.overlapped and around.engine.loads_in_a_child and was_loaded:
                self._leave_out_other_models(around, call)
        return around

    def _leave_out_other_models(self, around: Surroundings, call: LedgerCall) -> None:
        peers = list(call.ledger.others(call, monotonic_ns()))
        elsewhere = self._models_with_other_weights(call, peers)
        others = [one for one in peers if one.model in elsewhere]
        ahead = sum(one.start_ns < call.began_ns < one.end_ns for one in others)
        around.callers_ahead = max(around.callers_ahead - ahead, 0)
        around.peer_ends_ns = sorted({*around.peer_ends_ns} - {one.end_ns for one in others})

    def _models_with_other_weights(self, call: LedgerCall, peers: list[Peer]) -> set[str]:
        """Two names do not show that: a model that is derived from another shares its process."""
        models = {call.model, *(one.model for one in peers)}
        sizes = {model: self._discovery.known_facts(call.endpoint, model).stored_bytes for model in models}
        own = sizes[call.model]
        return {model for model, size in sizes.items() if own and size and size != own}


def _traced_prompts(reading: NewPrompts, ledger: Ledger, own: Peer, peers: list[Peer]) -> PromptCount:
    """The most that can have been evaluated between two readings."""
    after_ns = reading.after_ns
    prefills = (one.prefill or (one.end_ns,) * 2 for one in (own, *peers) if one.start_ns <= after_ns)
    starts_ns = [start_ns for start_ns, end_ns in prefills if after_ns < end_ns + HANDOVER_NS]
    waiting = sum(after_ns < start_ns + HANDOVER_NS for start_ns in starts_ns)
    return PromptCount(ledger.arrivals(after_ns, reading.answered_ns) + waiting, len(starts_ns) - waiting)


def analyse_local(call: LocalCallEnded, *, marked: bool = False) -> AnalysedCall:
    """`marked`: the app split the call itself, with markers or with calls inside it."""
    layout = Layout("markers" if marked else "arrival" if call.steps else "none")
    first_ns, last_ns = call.first_token_ns, min(call.last_token_ns, call.ending.end_ns)
    if layout.split == "arrival":
        layout.add("prefill", call.start_ns, min(first_ns, call.ending.end_ns))
        layout.add("decode", first_ns, last_ns)
    tokens, tracker = call.output_tokens or call.steps or None, RhythmTracker()
    tracker.add(call.tokens_ns[:-1], call.tokens_ns[1:])
    found = ModelCall(
        engine=call.engine,
        operation="text_completion",
        model=encodable(call.model),
        split=layout.split,
        input_tokens=call.input_tokens,
        cached_tokens=call.cached_tokens,
        output_tokens=tokens,
        decode_steps=call.steps - 1 if call.steps else None,
        decode_s=(last_ns - first_ns) / NS_PER_S if call.steps > 1 else None,
        first_token_s=(first_ns - call.start_ns) / NS_PER_S if call.steps else None,
        finish_reason=call.finish_reason,
        sequences=call.sequences,
        drafted=(tokens or 0) > call.steps,
        rhythm=tracker.rhythm(first_ns, call.last_token_ns),
    )
    return AnalysedCall(found, layout)
