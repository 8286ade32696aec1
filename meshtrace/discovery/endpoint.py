"""One endpoint that the app calls: whose hardware is behind it, and what its models are."""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic_ns
from urllib.parse import urlsplit

import psutil

from meshtrace.discovery import ports
from meshtrace.discovery.load_reader import Activity, LoadReader, LoadReaders
from meshtrace.discovery.monitor_client import MonitorClient
from meshtrace.discovery.snapshot import MonitoredEngine
from meshtrace.engines import PROGRAMS, UNKNOWN, look_up, named
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.hardware.host.processes import ProcessSource
from meshtrace.records.model import ModelFacts
from meshtrace.units import NS_PER_S

_TRUSTED_NS = 30 * NS_PER_S  # Another app may have moved a model since, or the engine may have restarted.
_MOST_MODELS = 64


def may_have_metrics(engine: Engine) -> bool:
    return engine is UNKNOWN or bool(engine.load_series)


class Endpoint:
    def __init__(
        self,
        endpoint: str,
        processes: ProcessSource,
        monitors: Sequence[MonitorClient],
        loads: LoadReaders | None,
        activity: Callable[[], Activity],
        api_key: str | None,
    ) -> None:
        self._loads, self._activity, self._api_key = loads, activity, api_key
        self.listener: ports.EnginePort | None = None  # The engine, where it runs on this host.
        self.monitor: MonitorClient | None = None
        self._endpoint = endpoint
        self.may_have_metrics = False
        self._port = urlsplit(endpoint).port or 0
        self._processes = processes
        self._monitors = monitors
        self._metadata = Metadata(endpoint, api_key=api_key)
        self._addresses: set[str] = set()
        self._public = True
        self._located_ns = monotonic_ns()
        self._asked_ns: dict[str, int] = {}
        self._facts: dict[str, ModelFacts | None] = {}
        self._engine = UNKNOWN

    @property
    def monitored(self) -> MonitoredEngine | None:
        return self.monitor.engine_at(self._addresses, self._port, self._engine) if self.monitor else None

    @property
    def engine(self) -> Engine:
        if self.listener:
            return PROGRAMS[self.listener.program]
        return named(monitored.engine) if (monitored := self.monitored) else self._engine

    def needs_locating(self) -> bool:
        if self.listener:
            return not psutil.pid_exists(self.listener.pid)
        return monotonic_ns() - self._located_ns > _TRUSTED_NS

    def locate(self) -> None:
        self._located_ns = monotonic_ns()
        addresses = self._addresses = ports.addresses_of(urlsplit(self._endpoint).hostname or "")
        self._public = not addresses or any(ipaddress.ip_address(address).is_global for address in addresses)
        self.monitor = next((one for one in self._monitors if one.serves(self._endpoint, addresses)), None)
        here = ports.is_this_host(addresses)
        previous, self.listener = (
            self.listener,
            ports.find(PROGRAMS, addresses, self._port) if here else None,
        )
        if self.listener:
            self._processes.watch(self._endpoint, self.listener.pid)
            self.may_have_metrics = True
        if self.listener != previous:
            self._metadata = (
                self.listener.metadata(self._endpoint, self._api_key)
                if self.listener
                else Metadata(self._endpoint, api_key=self._api_key)
            )
            self._asked_ns = {}
        if self._loads:
            if not may_have_metrics(self.engine) or (self._public and not here):
                self._loads.remove(self._endpoint)
            elif self.listener != previous or not self._loads.get(self._endpoint):
                self._loads.add(self._endpoint, LoadReader(self._metadata, self._activity))

    def claim_lookup(self, model: str, loaded_ns: int) -> bool:
        """Whether the model's facts are stale. A load may have placed it anew."""
        asked_ns, now_ns = self._asked_ns.get(model), monotonic_ns()
        if asked_ns is None and len(self._asked_ns) >= _MOST_MODELS:
            oldest = min(self._asked_ns, key=self._asked_ns.__getitem__)
            if now_ns - self._asked_ns[oldest] < _TRUSTED_NS:
                return False
            del self._asked_ns[oldest]
            self._facts.pop(oldest, None)
        elif asked_ns is not None and loaded_ns < asked_ns and now_ns - asked_ns < _TRUSTED_NS:
            return False
        self._asked_ns[model] = now_ns
        return True

    def look_up(self, engine_name: str, model: str) -> None:
        engine = self._engine = PROGRAMS[self.listener.program] if self.listener else named(engine_name)
        if engine is not UNKNOWN or self.monitor or not self._public:  # A hosted API is asked nothing.
            self._facts[model] = look_up(engine, self._metadata, model)

    def facts(self, model: str) -> ModelFacts | None:
        asked, monitored = self._facts.get(model), self.monitored
        in_file = monitored.facts if monitored else None
        if asked is None or in_file is None or asked.step_bytes:
            return asked or in_file
        return replace(asked, step_bytes=in_file.step_bytes, stored_bytes=in_file.stored_bytes, kv=in_file.kv)
