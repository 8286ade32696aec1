"""Every worker's calls to each engine, so that each call is seen in the light of the others."""

from __future__ import annotations

import re
import threading
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

from meshtrace import engines, faults, limits
from meshtrace.calls.exchange import AnalysedCall, Exchange
from meshtrace.calls.facts import CallFacts, read_facts
from meshtrace.calls.response import Response
from meshtrace.calls.sharing import MOST_PEERS, Peer
from meshtrace.discovery.load_reader import Activity
from meshtrace.protocols.request_body import DigestCache, RequestBody, fingerprint, read_request_body
from meshtrace.protocols.routes import ROUTES
from meshtrace.records.events import CallEnding, CallUpdate, Waiting, WireEnding
from meshtrace.records.timeline import EMBEDDINGS, PULL, Interval
from meshtrace.units import CHARS_PER_TOKEN, NS_PER_S, encodable

_REMEMBERED_TIMES = 8192
_REMEMBERED_PEERS = 512
_DEMAND_NS = 60 * NS_PER_S
_THIS_HOST = re.compile(r"//(localhost|127\.0\.0\.1|0\.0\.0\.0):", re.IGNORECASE)


class LedgerCall:
    """A model call on the wire. The intake fills it in, and hands it to the explainer once it has ended."""

    body = RequestBody()
    body_bytes = 0
    fingerprint = ""  # By which a proxy knows the same call.
    arrived_ns = end_ns = first_token_ns = 0
    exchange: Exchange | None = None  # Only until it is explained: it holds the reply's last frames.
    facts: CallFacts | None = None  # None also for another service's request, on a path like an engine's.
    analysed: AnalysedCall | None = None
    pauses: Sequence[Interval] = ()
    loop_blocks: Sequence[Interval] = ()
    is_whole = True  # All its bytes came, so it can be explained.
    request_name = ""
    session: str | None = None
    served_ns: int | None = None  # When the engine began on it.
    peer: Peer | None = None  # What the ledger keeps of it, once it is settled.
    metered = False
    counts = False
    was_counted = False
    _response: Response | None = None
    _reads = 0

    def __init__(self, first: CallUpdate, ledger: Ledger) -> None:
        self.ledger = ledger
        self.endpoint, self.route, self.remote = first.endpoint, ROUTES[first.route], first.remote
        self.start_ns = first.start_ns
        self.generates = self.route.operation not in (EMBEDDINGS, PULL)

    @property
    def began_ns(self) -> int:
        """At the engine, as far as that is known."""
        return self.arrived_ns or self.start_ns

    @property
    def model(self) -> str:
        return self.facts.call.model if self.facts else self.body.model or "unknown"

    @property
    def agent(self) -> str:
        """A call outside any request is a request of its own, which goes by the call's name."""
        return encodable(self.request_name or f"{self.route.operation} {self.model}")

    def as_peer(self, now_ns: int, *, slot_freed_ns: int = 0) -> Peer:
        """`slot_freed_ns` is for one that is in flight, and had to queue."""
        end_ns, tokens = self.end_ns or now_ns, self.body_bytes // CHARS_PER_TOKEN
        who = self.agent, self.session, self.served_ns
        peer = Peer(self.began_ns, end_ns, tokens, None, None, None, *who, model=self.model)
        if self.analysed:
            call, layout = self.analysed.call, self.analysed.layout
            cached = call.cache.hit_tokens if call.cache else call.cached_tokens or 0
            return peer._replace(
                prompt_tokens=max((call.input_tokens or tokens) - cached, 0),
                prefill=layout.interval("prefill"),
                decode=layout.interval("decode"),
                step_s=call.decode_s / call.decode_steps if call.decode_s and call.decode_steps else None,
                prompt_is_counted=bool(call.input_tokens) and call.cached_tokens is not None,
                answer_tokens=call.output_tokens,
            )
        if (first_ns := self.first_token_ns) and not self.end_ns:
            return peer._replace(
                prefill=(max(self.began_ns, slot_freed_ns), first_ns), decode=(first_ns, end_ns)
            )
        return peer

    def update(self, news: CallUpdate, digests: DigestCache) -> None:
        self.counts = bool(news.ending and news.ending[1].counts)
        if self.end_ns:
            return
        self.start_ns, self.body_bytes = news.start_ns, news.body_bytes
        self.request_name, self.session = news.agent, news.session
        self.is_whole &= not news.was_cut
        if news.body is not None:
            self.fingerprint = fingerprint(news.body)
            self.body = read_request_body(self.route, news.body, digests)
            if self.generates and engines.is_hosted(self.body.model):  # It only passes through the engine.
                self.generates = False
                self.ledger.move(self, self.arrived_ns)
        if news.arrived_ns != self.arrived_ns:
            self.ledger.move(self, news.arrived_ns)
        if news.head:
            self._read(news, self._response or Response(self.route, *news.head))
        if news.ending:
            self._end(*news.ending)

    def abandon(self, at_ns: int) -> None:
        """Its worker has gone."""
        self.ledger.end(self, at_ns)
        self.ledger.settle(self)

    def _read(self, news: CallUpdate, response: Response) -> None:
        self._response, known = response, self._reads - news.reads_before
        if known < 0:  # The probe left some out, or an analyser that was lost had them.
            self.is_whole, response.unreadable, response.frames = False, True, None
        if reads := news.reads[3 * max(known, 0) :]:
            self._reads = news.reads_before + len(news.reads) // 3
            response.add(reads[::3], reads[1::3], reads[2::3])
            self.first_token_ns = (response.frames and response.frames.first_token_ns) or 0

    def _end(self, ending: CallEnding, wire: WireEnding) -> None:
        response, self._response = self._response, None
        self.metered, self.loop_blocks = ending.metered, wire.loop_blocks
        self.pauses = response.pauses if response else ()
        exchange = Exchange(
            self.route,
            self.endpoint,
            self.start_ns,
            ending.end_ns,
            self.body,
            response,
            wire.body_ended,
            ending.outcome,
            ending.error_type,
            wire.legs,
            self.body_bytes,
        )
        try:
            self.facts = read_facts(exchange)
        finally:
            self.exchange = exchange
            self.ledger.end(self, ending.end_ns, answered=bool(response and ending.outcome == "accepted"))


class Ledger:
    """One endpoint's generating calls."""

    def __init__(self) -> None:
        self.slots: int | None = None  # How many calls the engine serves at once, as last known.
        self._lock = threading.Lock()
        self._arrivals_ns: list[int] = []  # These two are sorted, and are cut short together.
        self._ends_ns: list[int] = []
        self._in_flight: dict[LedgerCall, None] = {}
        self._unexplained: dict[LedgerCall, None] = {}  # In flight, or ended and waiting for the explainer.
        self._peers: deque[Peer] = deque(maxlen=_REMEMBERED_PEERS)
        self._answered_ns = self._waiting_since_ns = 0

    def move(self, call: LedgerCall, arrived_ns: int) -> None:
        """It has reached the engine, or has turned out to have no connection yet."""
        with self._lock:
            if call in self._in_flight:
                del self._arrivals_ns[
                    min(bisect_left(self._arrivals_ns, call.arrived_ns), len(self._arrivals_ns) - 1)
                ]
                del self._in_flight[call], self._unexplained[call]
            call.arrived_ns = arrived_ns
            if arrived_ns and call.generates:
                insort(self._arrivals_ns, arrived_ns)
                self._in_flight[call] = self._unexplained[call] = None

    def end(self, call: LedgerCall, end_ns: int, *, answered: bool = False) -> None:
        with self._lock:
            call.end_ns = end_ns
            self._answered_ns = max(self._answered_ns, end_ns * answered)
            if call in self._in_flight:
                del self._in_flight[call]
                insort(self._ends_ns, max(end_ns, call.arrived_ns + 1))
            if len(self._ends_ns) > 2 * _REMEMBERED_TIMES:
                del self._arrivals_ns[:_REMEMBERED_TIMES], self._ends_ns[:_REMEMBERED_TIMES]

    def settle(self, call: LedgerCall) -> None:
        """It has been explained, or will not be."""
        with self._lock:
            if call not in self._unexplained:
                return
            del self._unexplained[call]
            if call.facts and not call.facts.error_type:
                call.peer = call.as_peer(call.end_ns)
                self._peers.append(call.peer)

    def callers_at(self, at_ns: int) -> int:
        with self._lock:
            return max(bisect_left(self._arrivals_ns, at_ns) - bisect_right(self._ends_ns, at_ns), 0)

    def caller_changes(self, start_ns: int, end_ns: int) -> list[tuple[int, int]]:
        """The number of calls at the start, and then each change in it, with its time."""
        with self._lock:
            arrived, arrivals_ns = _between(self._arrivals_ns, start_ns, end_ns)
            ended, ends_ns = _between(self._ends_ns, start_ns, end_ns)
        return [(start_ns, arrived - ended), *((at, 1) for at in arrivals_ns), *((at, -1) for at in ends_ns)]

    def arrivals(self, start_ns: int, end_ns: int) -> int:
        with self._lock:
            return bisect_right(self._arrivals_ns, end_ns) - bisect_right(self._arrivals_ns, start_ns)

    def demand(self, at_ns: int) -> float:
        """The work of the last minute's calls, over what the engine does in a minute at its recent pace."""
        since_ns = at_ns - _DEMAND_NS
        with self._lock:
            arrived, ended = (bisect_right(times, since_ns) for times in (self._arrivals_ns, self._ends_ns))
            arrivals = bisect_right(self._arrivals_ns, at_ns) - arrived
            ends = bisect_right(self._ends_ns, at_ns) - ended
            # A burst at an idle engine is no rate that goes on.
            began_ns = self._arrivals_ns[arrived] if arrivals and arrived == ended else since_ns
        return round(arrivals / max(ends, 1) * (at_ns - began_ns) / _DEMAND_NS, 2)

    def ends_between(self, start_ns: int, end_ns: int) -> list[int]:
        with self._lock:
            last = bisect_left(self._ends_ns, end_ns)
            return self._ends_ns[max(bisect_right(self._ends_ns, start_ns), last - _REMEMBERED_PEERS) : last]

    def ended_calls_that_began_by(self, at_ns: int) -> list[LedgerCall]:
        """Of those that wait for the explainer."""
        with self._lock:
            return [
                one for one in islice(self._unexplained, MOST_PEERS) if one.end_ns and one.arrived_ns <= at_ns
            ]

    def settled_beside(self, call: LedgerCall) -> list[Peer]:
        found: list[Peer] = []
        with self._lock:
            for peer in reversed(self._peers):
                if peer.end_ns < call.began_ns or len(found) >= MOST_PEERS:
                    break
                if peer.start_ns < call.end_ns and peer is not call.peer:
                    found.append(peer)
        return found

    def others(self, call: LedgerCall, now_ns: int) -> Iterator[Peer]:
        """The calls that were at the engine with this one, as far as they are known."""
        yield from self.settled_beside(call)
        with self._lock:
            unexplained = list(islice(self._unexplained, MOST_PEERS))
        for other in unexplained:
            if other is not call and 0 < other.arrived_ns < call.end_ns:
                yield other.as_peer(now_ns, slot_freed_ns=self._slot_freed_ns(other))

    def _slot_freed_ns(self, call: LedgerCall) -> int:
        """For a stream that found every slot taken: the last end before its first token."""
        if not (call.first_token_ns and self.slots) or self.callers_at(call.arrived_ns) < self.slots:
            return 0
        return max(self.ends_between(call.arrived_ns, call.first_token_ns), default=0)

    def activity(self) -> Activity:
        with self._lock:
            last_end_ns = self._ends_ns[-1] if self._ends_ns else 0
            oldest = next(iter(self._in_flight), None)
        if oldest is None:
            return Activity(False, last_end_ns)
        return Activity(
            True, last_end_ns, oldest.start_ns, oldest.route.protocol if oldest.body.model else ""
        )

    def silence_s(self, waiting: Sequence[Waiting], at_ns: int) -> float:
        """For how long the engine has sent nothing to any worker. Calling again does not end a silence."""
        asked_ns = min(filter(None, (one.asked_ns for one in waiting)), default=0)
        self._waiting_since_ns = asked_ns and (self._waiting_since_ns or asked_ns)
        heard_ns = max(self._answered_ns, self._waiting_since_ns, *(one.last_read_ns for one in waiting))
        return max(at_ns - heard_ns, 0) / NS_PER_S if asked_ns else 0


class Ledgers:
    def __init__(self) -> None:
        self.by_endpoint: dict[str, Ledger] = {}
        self.digests = DigestCache()
        self._spellings: dict[str, str] = {}

    def spelling(self, endpoint: str) -> str:
        """Clients name this host in several ways. The first way in which an endpoint was called stands."""
        return self._spellings.get(_unspelt(endpoint), endpoint)

    def open(self, first: CallUpdate) -> LedgerCall:
        endpoint = self.spelling(first.endpoint)
        ledger = self.by_endpoint.get(endpoint) or Ledger()
        if endpoint in self.by_endpoint or len(self.by_endpoint) < limits.ENDPOINTS:
            self.by_endpoint[endpoint], self._spellings[_unspelt(endpoint)] = ledger, endpoint
        else:
            faults.drop("endpoint_limit")
        return LedgerCall(first._replace(endpoint=endpoint), ledger)

    def activity_at(self, endpoint: str) -> Activity:
        ledger = self.by_endpoint.get(endpoint)
        return ledger.activity() if ledger else Activity()


def _unspelt(endpoint: str) -> str:
    return _THIS_HOST.sub("//:", endpoint, 1)


def _between(times_ns: list[int], start_ns: int, end_ns: int) -> tuple[int, list[int]]:
    """How many lie up to the start, and those after it."""
    first = bisect_right(times_ns, start_ns)
    return first, times_ns[first : bisect_left(times_ns, end_ns)]
