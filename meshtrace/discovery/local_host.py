"""This host's engines, and the readings of their processes. An analyser and a monitor each have one."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

import psutil

from meshtrace.discovery import listeners, ports
from meshtrace.discovery.attribution import WORKING_SHARE, work_share
from meshtrace.discovery.load_reader import Activity, LoadReader, LoadReaders
from meshtrace.discovery.relays import relay_ports
from meshtrace.discovery.snapshot import SeenEngine
from meshtrace.engines import UNKNOWN
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.hardware import host_sources
from meshtrace.hardware.calibration import StoredCeilings
from meshtrace.hardware.gpu.vendor import GpuSource
from meshtrace.hardware.host.processes import ProcessSource, started_ns
from meshtrace.hardware.sampler import Sampler
from meshtrace.records.hardware import Ceilings, Readings, Sample
from meshtrace.settings import EngineKeys
from meshtrace.units import NS_PER_S

_RECENT_NS = NS_PER_S // 2
_MOST_ENDED = 16  # A swapped-out model's calls may be analysed after its process has gone.

Place = tuple[Collection[str], int]  # The addresses of a host, and a port.


class LocalHost:
    """One thread scans. Others may read at any time, so what they read is replaced whole."""

    def __init__(
        self, interval_s: float, keys: EngineKeys, *, whole_host: bool = False, memory_counters: bool = False
    ) -> None:
        """With `whole_host`, the limits of this process's own container are left out."""
        self.processes, self.loads = ProcessSource(), LoadReaders()
        sources = host_sources(self._engine_pids, whole_host=whole_host, memory_counters=memory_counters)
        self.sampler = Sampler([self.processes, self.loads, *sources], interval_s)
        self.ceilings = StoredCeilings()
        self.engines: tuple[SeenEngine, ...] = ()
        self.app_pids: frozenset[int] = frozenset()
        self.scan_cost_ns = 0  # The CPU time of the last scan.
        self._called: dict[int, set[str]] = {}  # The addresses at which each port has been called.
        self.is_sampled = bool(interval_s)  # If not, no other process is read.
        self._gpu_sources = [source for source in sources if isinstance(source, GpuSource)]
        self._ceilings = Ceilings()
        self._ceilings_at: Sample | None = None
        self._keys = keys
        self._sockets: list[ports.EnginePort] = []
        self._by_key: dict[str, ports.EnginePort] = {}
        self._metadata: dict[str, dict[str, Metadata]] = {}  # By the engine's key, then by the URL asked.
        self._lock = threading.Lock()

    def stop(self) -> None:
        self.loads.stop()
        self.sampler.stop()

    def scan(self, called: Iterable[Place] | None = None, *, relays: bool) -> bool:
        """Returns whether the engines have changed. Relays take longer to find than engines.

        It looks behind the places in `called`, and those of earlier scans. With None, it reads every process.
        """
        began_ns = time.thread_time_ns()
        for addresses, port in called or ():
            self._called.setdefault(port, set()).update(addresses)
        listening_pids = None if called is None else listeners.at_ports(self._called)
        commands = ports.commands(listening_pids)
        sockets = ports.engine_ports(commands, in_containers=True)
        if not all(ports.find(addresses, port, sockets) for port, addresses in self._called.items()):
            # A relay listens there, which may lead to any engine of this host.
            commands = {**commands, **ports.commands(listeners.likely_engines(self._own_pids))}
            sockets = ports.engine_ports(commands, in_containers=True)
        main = {one.url: one for one in ports.main_ports(sockets)}
        relayed = relay_ports(sockets, commands, self._own_pids, listening_pids) if relays and sockets else {}
        earlier = {one.key: one for one in self.engines}
        for key, old in self._by_key.items():
            if key not in main or main[key].pid != old.pid:
                self._forget(key)
                earlier[key] = replace(earlier[key], ended=True)

        running = []
        for key, one in main.items():
            known = earlier.pop(key, None)
            if known is None or known.ended:
                known = SeenEngine(key, one.engine.name, one.port, started_ns=started_ns(one.pid))
            # A router's port leads to its children, and so does any other port of the engine's own.
            own = {other.port for other in sockets if other.pid in (one.pid, one.router_pid)} - {one.port}
            leading = own | relayed.get(one.pid, set()) | relayed.get(one.router_pid or 0, set())
            running.append(replace(known, relay_ports=tuple(sorted(leading.union(known.relay_ports)))))
        engines = (*list(earlier.values())[-_MOST_ENDED:], *running)
        changed = set(engines) != set(self.engines)
        self._sockets, self._by_key, self.engines = sockets, main, engines
        self.scan_cost_ns = time.thread_time_ns() - began_ns
        return changed

    def key_at(self, addresses: Collection[str], port: int) -> str | None:
        """The key of the engine that itself listens there, in our network namespace."""
        found = ports.find(addresses, port, [one for one in self._sockets if not one.in_container])
        return next((key for key, one in self._by_key.items() if found and one.pid == found.pid), None)

    def pid_of(self, key: str) -> int | None:
        return one.pid if (one := self._by_key.get(key)) else None

    def has_ended(self, key: str) -> bool:
        """Whether its process has exited since the last scan."""
        return (pid := self.pid_of(key)) is not None and not psutil.pid_exists(pid)

    def watch(self, keys: Collection[str]) -> None:
        for key in keys:
            if pid := self.pid_of(key):
                self.processes.watch(key, pid, children=pid not in self._own_pids)

    def metadata(self, key: str, url: str = "") -> Metadata | None:
        """`url` is what the app calls, where that is the engine's own: it may need TLS or a prefix."""
        engine, url = self._by_key.get(key), url or key
        if engine is None:
            return None
        by_url = self._metadata.setdefault(key, {})
        if url not in by_url:
            by_url[url] = engine.metadata(url, self._keys.for_url(url))
        return by_url[url]

    def read_metrics(
        self, key: str, metadata: Metadata, engine: Engine, activity: Callable[[], Activity]
    ) -> None:
        def while_awake() -> Activity:
            return activity() if self.is_working(key) else Activity()

        with self._lock:
            if reader := self.loads.get(key):
                reader.recognise(engine)
            elif self.is_sampled:
                found = None if engine.load_series or engine is UNKNOWN else self._by_key.get(key)
                count = partial(self._foreign_connections, found) if found else None
                asked = while_awake if metadata.may_sleep else activity
                self.loads.add(key, LoadReader(metadata, asked, engine=engine, connections=count))

    def _foreign_connections(self, engine: ports.EnginePort) -> int | None:
        return listeners.foreign_connections(engine.pid, engine.port, self._own_pids)

    def is_working(self, key: str) -> bool:
        now_ns = time.monotonic_ns()
        samples = self.samples(now_ns - _RECENT_NS, now_ns)
        share = work_share(samples, key, (samples[0].at_ns, samples[-1].at_ns)) if samples else None
        return (share or 0) >= WORKING_SHARE

    def samples(self, start_ns: int, end_ns: int) -> tuple[Sample, ...]:
        return self.sampler.history.covering(start_ns, end_ns)

    def readings(self, key: str, start_ns: int, end_ns: int) -> Readings:
        latest = self.sampler.history.latest
        if latest is not self._ceilings_at:  # The file is looked at once a sample, and not for each request.
            self._ceilings_at, self._ceilings = latest, self.ceilings.current()
        return Readings(self.samples(start_ns, end_ns), self._ceilings, key)

    def cuda_indexes(self, environment: Mapping[str, str]) -> dict[str, int]:
        orders = (source.cuda_order(environment) for source in self._gpu_sources)
        return {uuid: index for order in orders for index, uuid in enumerate(order)}

    @property
    def _own_pids(self) -> frozenset[int]:
        """The app and the analyser. They connect to engines, but are neither relays nor engines."""
        return self.app_pids | {os.getpid()}

    def _engine_pids(self) -> list[int]:
        now_ns = time.monotonic_ns()
        return [
            pid
            for one in self.samples(now_ns, now_ns)[-1:]
            for process in one.processes.values()
            for pid in process.pids
        ]

    def _forget(self, key: str) -> None:
        self.processes.forget(key)
        self._metadata.pop(key, None)
        with self._lock:
            self.loads.remove(key)
