"""Analyses a request's calls on the wire, each in the light of the others at the same engine."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import attrgetter
from time import monotonic_ns
from weakref import WeakKeyDictionary

from meshtrace import gil
from meshtrace.calls.analysis import analyse
from meshtrace.calls.exchange import Surroundings
from meshtrace.calls.history import CallHistory
from meshtrace.calls.sharing import BYTES_PER_TOKEN, Peer, sharing
from meshtrace.discovery.service import Discovery
from meshtrace.records.timeline import EMBEDDINGS, PULL
from meshtrace.runtime.allowance import Detail
from meshtrace.runtime.app_time import blocks_during
from meshtrace.runtime.baseline_store import BaselineStore
from meshtrace.tracing.backlog import Backlog
from meshtrace.tracing.calls import Traffic, WireCall
from meshtrace.tracing.spans import LiveRequest

_REMEMBERED_PEERS = 512
_MOST_ENDED = 16
_MOST_PEERS = 128  # Of those that have ended, and of those in flight. The engine's metrics count all.


class CallAnalyser:
    def __init__(self, discovery: Discovery, baselines: BaselineStore, backlog: Backlog) -> None:
        self._backlog = backlog
        self._baselines = baselines
        self._discovery = discovery
        self._history = CallHistory()
        self._peers: WeakKeyDictionary[Traffic, deque[Peer]] = WeakKeyDictionary()

    def analyse(self, calls: Iterable[WireCall], detail: Detail) -> None:
        # In the order of their ends, which is the order in which the engine's caches saw them.
        for call in sorted(calls, key=attrgetter("end_ns")):
            if not call.taken:
                gil.give_way()
                if detail >= Detail.NO_PROMPT_ANALYSIS:
                    call.forget_the_prompt()
                self._analyse(call)

    def analyse_calls_of(self, request: LiveRequest, detail: Detail) -> None:
        calls = [span for span in request.spans if isinstance(span, WireCall) and span.end_ns]
        others = {call.traffic for call in calls} if detail == Detail.FULL else ()
        self.analyse({*calls, *(call for one in others for call in _take_ended(one, request.end_ns))}, detail)
        for call in calls:
            if (analysed := call.analysed) and analysed.call.operation not in (EMBEDDINGS, PULL):
                own = analysed.as_peer(call.arrived_ns, call.end_ns, call.body_bytes)
                if found := sharing(own, self._others(own, call.traffic)):
                    call.analysed = replace(analysed, call=replace(analysed.call, sharing=found))

    def _analyse(self, call: WireCall) -> None:
        exchange = call.take_exchange()
        self._backlog.give_back(call)
        analysed = call.analysed = analyse(exchange, self._history, self._surroundings(call))
        if analysed and not call.request.remote:
            self._discovery.claim(call.endpoint, exchange.request_body)
        if analysed and analysed.call.operation not in (EMBEDDINGS, PULL) and not analysed.error_type:
            peers = self._peers.setdefault(call.traffic, deque(maxlen=_REMEMBERED_PEERS))
            peers.append(analysed.as_peer(call.arrived_ns, call.end_ns, call.body_bytes))

    def _surroundings(self, call: WireCall) -> Surroundings:
        discovery, place = self._discovery, (call.endpoint, call.arrived_ns, call.end_ns)
        if call.route.operation in (EMBEDDINGS, PULL):
            return Surroundings(discovery.engine_at(*place))
        others = self._others(Peer(call.arrived_ns, call.end_ns, 0), call.traffic)
        return Surroundings(
            discovery.engine_at(*place),
            discovery.loads_around(*place),
            discovery.samples(*place),
            discovery.newest_child_ns(*place),
            overlapped=bool(call.callers_ahead) or any(peer.end_ns > call.arrived_ns for peer in others),
            facts=partial(discovery.known_facts, call.endpoint),
            baseline=partial(self._baselines.latest, call.endpoint),
            loop_blocks=blocks_during(call),
        )

    def _others(self, own: Peer, traffic: Traffic) -> Iterator[Peer]:
        found = 0
        for peer in reversed(self._peers.get(traffic, ())):
            if peer.end_ns < own.start_ns or found >= _MOST_PEERS:
                break
            if peer.start_ns < own.end_ns and peer != own:
                found += 1
                yield peer
        now_ns = monotonic_ns()
        # Those that had ended by its own end have been analysed, so only the next few can have overlapped it.
        # By index, since the app's threads append meanwhile.
        ended = (traffic.ended[at]() for at in range(min(len(traffic.ended), _MOST_ENDED)))
        just_ended = [call for call in ended if call]
        for call in islice((*traffic.in_flight.copy().values(), *just_ended), _MOST_PEERS):
            if call.arrived_ns < own.end_ns and not call.taken:
                end_ns, tokens = call.end_ns or now_ns, call.body_bytes // BYTES_PER_TOKEN
                first_ns = None if call.end_ns else call.first_token_ns()
                stages = ((call.arrived_ns, first_ns), (first_ns, end_ns)) if first_ns else (None, None)
                yield Peer(call.arrived_ns, end_ns, tokens, *stages)


def _take_ended(traffic: Traffic, until_ns: int) -> Iterator[WireCall]:
    """Those that ended much later cannot have shared the engine with it, and wait for their own turn."""
    while traffic.ended:
        call = traffic.ended[0]()
        if call and call.arrived_ns > until_ns:
            return
        traffic.ended.popleft()
        if call and call.end_ns:  # One that is ending at this moment is analysed with its own request.
            yield call
