"""Which of a host's engines served a call that went to something else: a relay, a proxy or a tunnel."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import urlsplit

from meshtrace.discovery.snapshot import SeenEngine
from meshtrace.records.hardware import Sample
from meshtrace.records.timeline import Interval
from meshtrace.units import NS_PER_S

SamplesBetween = Callable[[int, int], Sequence[Sample]]

# An idle engine takes about 1% of a core. One that drives a GPU takes a core, or shows on the GPU.
WORKING_SHARE = 0.1
_LEAD = 4  # A replica's threads spin for a moment after its own call, and into the next one.
_PAUSE_NS = NS_PER_S // 2  # Calls closer together than this leave no idle tick between them.
_WIND_DOWN_NS = 2 * NS_PER_S  # vLLM's workers spin for a second after their last step.
_STEADY_SHARE = 0.8
_FEWEST_MATCHES = 2  # Another client's call may coincide with one of ours.
_MOST_UNJUDGED = 64


class StatedEngine(NamedTuple):
    addresses: Collection[str]
    port: int

    def matches(self, engine: SeenEngine) -> bool:
        return engine.port == self.port and urlsplit(engine.key).hostname in self.addresses


def work_share(samples: Sequence[Sample], key: str, interval: Interval) -> float | None:
    """The cores, or the share of a GPU, that an engine used. None where no samples cover the interval."""
    start_ns, end_ns = interval
    seen = [one for one in samples if key in one.processes]
    inside = [one for one in seen if start_ns <= one.at_ns <= end_ns]
    # The ticks at either end hold the neighbouring calls' work too.
    used = inside if inside and 2 * (inside[-1].at_ns - inside[0].at_ns) >= end_ns - start_ns else seen
    if len(used) < 2:
        return None
    covered_ns = min(used[-1].at_ns, end_ns) - max(used[0].at_ns, start_ns)
    if covered_ns <= 0:
        return None
    cores = (used[-1].processes[key].cpu_s - used[0].processes[key].cpu_s) * NS_PER_S / covered_ns
    return max(cores, sum(_gpu_share(one, key) for one in used[1:]) / (len(used) - 1))


class Attribution:
    """One endpoint on one host.

    An engine is behind the endpoint if the user says so, if the port is seen to lead to it, or if it woke and
    rested in step with the calls. Of those engines, the one that worked during a call served it.
    """

    def __init__(self, port: int, stated: Collection[StatedEngine], samples: SamplesBetween) -> None:
        self._port = port
        self._stated = stated
        self._samples = samples
        self._bursts: deque[Interval] = deque(maxlen=_MOST_UNJUDGED)  # Of calls that overlap or adjoin.
        self._matches: Counter[str] = Counter()
        self._went_elsewhere = 0  # Bursts during which no engine of this host worked.

    def behind(self, engines: Collection[SeenEngine]) -> list[SeenEngine]:
        if self._stated:
            return [one for one in engines if any(stated.matches(one) for stated in self._stated)]
        if linked := [one for one in engines if self._port in one.relay_ports]:
            return linked
        if self._matches.total() <= 2 * self._went_elsewhere:
            return []
        return [one for one in engines if self._matches[one.key] >= _FEWEST_MATCHES]

    def server_of(self, call: Interval, engines: Collection[SeenEngine]) -> SeenEngine | None:
        behind = self.behind(engines)
        if not behind:
            return None
        if len(self._stated) == len(behind) == 1:
            return behind[0]
        samples = self._samples(*call)
        # A model that is swapped out for the call works too, as it exits.
        behind = [one for one in behind if not _ended_within(samples, one.key, call[1])]
        shares = {one.key: work_share(samples, one.key, call) or 0.0 for one in behind}
        if len(behind) == sum(not one.ended for one in engines) == 1 and self._port in behind[0].relay_ports:
            # With no rival, the last tick counts: a call that was long on its way is served at its very end.
            at_the_end = work_share(samples[-2:], behind[0].key, call) or 0
            shares[behind[0].key] = max(shares[behind[0].key], at_the_end)
        # Other replicas may be behind it too, and not be known yet.
        if not self._stated and not any(self._port in one.relay_ports for one in behind):
            others = (one for one in engines if one.key not in shares and self._matches[one.key])
            if any((work_share(samples, one.key, call) or 0) >= WORKING_SHARE for one in others):
                return None
        # A model that was started for the call has few samples, or none.
        started = [one for one in behind if one.started_ns and call[0] <= one.started_ns <= call[1]]
        if len(started) == 1 and all(
            one in started or one.ended or shares[one.key] < WORKING_SHARE for one in behind
        ):
            return started[0]
        ranked = sorted(behind, key=lambda one: -shares[one.key])
        if not ranked or shares[ranked[0].key] < WORKING_SHARE:
            return None
        return (
            ranked[0] if all(shares[ranked[0].key] >= _LEAD * shares[one.key] for one in ranked[1:]) else None
        )

    def learn(self, call: Interval, engines: Collection[SeenEngine]) -> None:
        """Takes the calls in the order of their ends. A burst is judged once the next has begun."""
        start_ns, end_ns = call
        while self._bursts and start_ns - self._bursts[-1][1] < _PAUSE_NS:
            earlier = self._bursts.pop()
            start_ns, end_ns = min(start_ns, earlier[0]), max(end_ns, earlier[1])
        while self._bursts:
            self._judge(self._bursts.popleft(), start_ns, engines)
        self._bursts.append((start_ns, end_ns))

    def _judge(self, burst: Interval, next_start_ns: int, engines: Collection[SeenEngine]) -> None:
        start_ns, end_ns = burst
        during = self._samples(start_ns, end_ns)
        shares = {one.key: work_share(during, one.key, burst) for one in engines}
        working = [key for key, share in shares.items() if share and share >= WORKING_SHARE]
        if not working and any(share is not None for share in shares.values()):
            self._went_elsewhere += 1
        ticks = list(pairwise(self._samples(start_ns - 2 * _WIND_DOWN_NS, end_ns + _WIND_DOWN_NS)))
        before = [tick for tick in ticks if tick[1].at_ns <= start_ns][-1:]
        inside = [tick for tick in ticks if start_ns <= tick[0].at_ns and tick[1].at_ns <= end_ns]
        after = [tick for tick in ticks if end_ns <= tick[0].at_ns and tick[1].at_ns <= next_start_ns]
        for key in working:
            rested = _idle_ticks(before, key) and _idle_ticks(after, key)
            if rested and _idle_ticks(inside, key) <= (1 - _STEADY_SHARE) * len(inside):
                self._matches[key] += 1


def _ended_within(samples: Sequence[Sample], key: str, end_ns: int) -> bool:
    seen = [key in one.processes for one in samples if one.at_ns <= end_ns]
    return any(seen) and not seen[-1]


def _idle_ticks(ticks: Sequence[tuple[Sample, Sample]], key: str) -> int:
    shares = (work_share(tick, key, (tick[0].at_ns, tick[1].at_ns)) for tick in ticks)
    return sum(share is not None and share < WORKING_SHARE for share in shares)


def _gpu_share(sample: Sample, key: str) -> float:
    pids = set(sample.processes[key].pids)
    total = 0.0
    for gpu in sample.gpus:
        if gpu.process_bytes and pids.issuperset(gpu.process_bytes):
            total += gpu.busy or 0
        else:
            total += sum(share for pid, share in (gpu.process_busy or {}).items() if pid in pids)
    return total
