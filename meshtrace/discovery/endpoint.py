"""One endpoint that the app calls: which engine is behind it, on whose hardware, and what its models are."""

from __future__ import annotations

import ipaddress
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from time import monotonic_ns
from typing import NamedTuple
from urllib.parse import urlsplit

from meshtrace.discovery import ports
from meshtrace.discovery.attribution import Attribution, StatedEngine
from meshtrace.discovery.load_reader import Activity
from meshtrace.discovery.local_host import LocalHost
from meshtrace.discovery.monitor_client import MonitorClient
from meshtrace.discovery.proxy_claims import ProxyClaims
from meshtrace.discovery.snapshot import SeenEngine
from meshtrace.engines import UNKNOWN, answering, look_up, named
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Interval
from meshtrace.settings import Settings, origin
from meshtrace.units import NS_PER_S

_TRUSTED_NS = 30 * NS_PER_S  # Another app may have moved a model since, or the engine may have restarted.
_FIRST_SCAN_GAP_NS = NS_PER_S // 5
_WORK_SHOWS_NS = 3 * NS_PER_S // 5  # In the samples, after a call has begun.
_SCAN_COST_MULTIPLE = 30  # So that scans take at most 3% of a core.
_MOST_MODELS = 64
_MOST_CALLS = 4096
_SERVED = ("context_tokens", "gpu_share", "slots", "cache_block_tokens")  # What no model file says.

Host = LocalHost | MonitorClient


class ServingEngine(NamedTuple):
    """The engine's process that served a call."""

    host: Host
    engine: SeenEngine


def may_have_metrics(engine: Engine) -> bool:
    return engine is UNKNOWN or bool(engine.load_series)


class Endpoint:
    def __init__(
        self, url: str, settings: Settings, local: LocalHost, monitors: Sequence[MonitorClient]
    ) -> None:
        self.url = url
        self.port = urlsplit(url).port or 0
        self.metadata = Metadata(url, api_key=settings.engine_keys.for_url(url))
        self.claims = ProxyClaims(url, self.metadata.headers)
        self.monitor: MonitorClient | None = None
        self.is_here = False
        self.is_public = True
        self.may_have_metrics = False  # It is known to serve a model, and not by an engine that has no page.
        self.last_facts: dict[str, ModelFacts] = {}  # By model.
        self._local = local
        self._monitors = monitors
        self._stated_urls = [behind for called, behind in settings.engine_urls if called == origin(url)]
        self._stated: list[StatedEngine] = []
        self._addresses: set[str] = set()
        self._listening_key: str | None = None  # Of the engine of this host that itself listens on the port.
        self._is_relayed = False
        self._attributions: dict[Host, Attribution] = {}
        self._servers: OrderedDict[Interval, ServingEngine | None] = OrderedDict()
        self._located_ns = self._scanned_ns = monotonic_ns()
        self._scan_gap_ns = _FIRST_SCAN_GAP_NS
        self._family: tuple[int, ...] = ()
        self._asked_ns: dict[tuple[str, str], int] = {}  # These two are by an engine's key and a model.
        self._facts: dict[tuple[str, str], ModelFacts | None] = {}
        self._replied_as = UNKNOWN

    # Where it is

    @property
    def may_be_our_proxy(self) -> bool:
        return not (self.is_public or self._listening_key) and self.claims.is_a_proxy is not False

    def needs_locating(self) -> bool:
        if self._has_lost_an_engine():
            return True
        return not self._listening_key and monotonic_ns() - self._located_ns > _TRUSTED_NS

    def locate(self) -> None:
        self._located_ns = monotonic_ns()
        addresses = self._addresses = ports.addresses_of(urlsplit(self.url).hostname or "")
        self.is_here = ports.is_this_host(addresses)
        public = not addresses or any(ipaddress.ip_address(address).is_global for address in addresses)
        self.is_public = public and not self.is_here
        stated = {url: ports.addresses_of(origin(url)[1]) for url in self._stated_urls}
        places = ((self.url, addresses), *stated.items())
        self.monitor = next((one for place in places for one in self._monitors if one.serves(*place)), None)
        self._stated[:] = [self._as_stated(url, found) for url, found in stated.items()]
        if self._may_be_local:
            self.scan()

    def needs_scan(self, activity: Activity) -> bool:
        """True while a call is in flight that the known engines do not account for."""
        if not (activity.in_flight and self._may_be_local):
            return False
        local, known = self._local, {one.key for one in self.local_engines()}
        if self._has_lost_an_engine():
            self._scan_gap_ns = 0
        elif self._listening_key:
            if not self._has_unknown_children(self._listening_key, known):
                return False
        elif known:
            working = {one.key for one in local.engines if local.is_working(one.key)}
            if working and working <= known:
                self._scan_gap_ns = _FIRST_SCAN_GAP_NS
                return False
            if not working and monotonic_ns() - activity.since_ns < _WORK_SHOWS_NS:
                return False
        gap_ns = max(self._scan_gap_ns, _SCAN_COST_MULTIPLE * local.scan_cost_ns)
        return monotonic_ns() - self._scanned_ns >= gap_ns

    def scan(self) -> None:
        """Each scan that finds nothing new doubles the wait for the next."""
        local, was_relayed = self._local, self._is_relayed
        changed = local.scan(self._stated or [(self._addresses, self.port)], relays=was_relayed)
        self._listening_key = local.key_at(self._addresses, self.port) if self.is_here else None
        self._is_relayed = self._listening_key is None and not self._stated
        if self._is_relayed and not was_relayed and local.engines:
            local.scan((), relays=True)
        local.watch([one.key for one in (local.engines if self._is_relayed else self.local_engines())])
        self._scanned_ns = monotonic_ns()
        self._scan_gap_ns = min(max(0 if changed else 2 * self._scan_gap_ns, _FIRST_SCAN_GAP_NS), _TRUSTED_NS)

    def local_engines(self) -> list[SeenEngine]:
        """The running engines of this host that are known to be behind it."""
        if not self._may_be_local:
            return []
        running = [one for one in self._local.engines if not one.ended]
        others = [one for one in running if one.key != self._listening_key]
        return [one for one in running if one not in others] + self._attribution(self._local).behind(others)

    def local_metadata(self, key: str) -> Metadata | None:
        return self._local.metadata(key, self.url if key == self._listening_key else "")

    @property
    def is_resolved(self) -> bool:
        return bool(self._addresses)

    @property
    def has_replicas(self) -> bool:
        hosts = self._hosts()
        return any(len(self._attribution(host).behind(host.engines)) > 1 for host in hosts)

    # Who served a call

    def server_of(
        self, call: Interval, called_directly: Callable[[], Iterable[str]] = tuple
    ) -> ServingEngine | None:
        """`called_directly` gives the keys of engines whose work the app's other calls explain."""
        if known := self._servers.get(call):
            return known
        if call not in self._servers:
            if len(self._servers) >= _MOST_CALLS:
                self._servers.popitem(last=False)
            relayed = [host for host in self._hosts() if not self._listening(host)]
            explained = set(called_directly()) if relayed else set()
            for host in relayed:
                engines = [one for one in host.engines if one.key not in explained]
                self._attribution(host).learn(call, engines)
        # Not final while it is None: the engine may be found before the call's request ends.
        found = self._servers[call] = self._find_server(call)
        return found

    def listening_keys(self) -> list[str]:
        return [found.key for host in self._hosts() if (found := self._listening(host))]

    def servers(self) -> list[ServingEngine]:
        """All that are known to be behind it. A router's children come before the router."""
        for host in self._hosts():
            listening = self._listening(host)
            running = [one for one in host.engines if not one.ended and one != listening]
            if found := [*self._attribution(host).behind(running), *filter(None, [listening])]:
                return [ServingEngine(host, one) for one in found]
        return []

    def engine(self, server: ServingEngine | None) -> Engine:
        names = {one.engine.engine for one in ([server] if server else self.servers())}
        seen = named(names.pop()) if len(names) == 1 else UNKNOWN
        return self._replied_as if seen is UNKNOWN else seen

    def identify(self) -> Engine:
        """Asks the endpoint, where neither a process nor a reply has said. A hosted API is asked nothing."""
        if self.engine(None) is UNKNOWN and (self.monitor or not self.is_public):
            self._replied_as = answering(self.metadata)
        return self.engine(None)

    # Its models

    def claim_lookup(self, server: ServingEngine | None, model: str, loaded_ns: int) -> bool:
        """Whether the model's facts are stale. A load may have placed it anew."""
        wanted = _key(server), model
        asked_ns, now_ns = self._asked_ns.get(wanted), monotonic_ns()
        loaded_ns = max(loaded_ns, (server and server.engine.started_ns) or 0)
        if asked_ns is None and len(self._asked_ns) >= _MOST_MODELS:
            oldest = min(self._asked_ns, key=self._asked_ns.__getitem__)
            if now_ns - self._asked_ns[oldest] < _TRUSTED_NS:
                return False
            del self._asked_ns[oldest]
            self._facts.pop(oldest, None)
        elif asked_ns is not None and loaded_ns < asked_ns and now_ns - asked_ns < _TRUSTED_NS:
            return False
        self._asked_ns[wanted] = now_ns
        return True

    def look_up(self, server: ServingEngine | None, engine_name: str, model: str) -> None:
        if named(engine_name) is not UNKNOWN:
            self._replied_as = named(engine_name)
        engine, key = self.engine(server), _key(server)
        if server and server.host is self._local:
            if metadata := self.local_metadata(key):
                self._facts[key, model] = _ask(engine, metadata, model, relayed=key != self._listening_key)
        else:
            engine = self.identify() if engine is UNKNOWN else engine
            self._facts[key, model] = engine.look_up(self.metadata, model)

    def facts(self, server: ServingEngine | None, model: str) -> ModelFacts | None:
        found = self._merged_facts(server, model)
        if found and (model in self.last_facts or len(self.last_facts) < _MOST_MODELS):
            self.last_facts[model] = found
        return found

    def _merged_facts(self, server: ServingEngine | None, model: str) -> ModelFacts | None:
        asked, in_file = self._facts.get((_key(server), model)), server.engine.facts if server else None
        if in_file and (asked is None or self.has_replicas):  # Any replica may have answered the app.
            return in_file
        if asked is None or in_file is None:
            return asked
        served = {name: told for name in _SERVED if (told := getattr(asked, name)) is not None}
        merged = asked if asked.step_bytes else replace(in_file, **served)
        return replace(merged, settings={**in_file.settings, **asked.settings})

    @property
    def _may_be_local(self) -> bool:
        return self._local.is_sampled and (not self.monitor if self._stated else self.is_here)

    def _as_stated(self, url: str, addresses: set[str]) -> StatedEngine:
        """An engine that listens on every address of its host goes by the loopback one."""
        on_host = self.monitor.serves(url, addresses) if self.monitor else ports.is_this_host(addresses)
        return StatedEngine(addresses | {"127.0.0.1"} if on_host else addresses, origin(url)[2])

    def _hosts(self) -> list[Host]:
        hosts: list[Host] = [self.monitor] if self.monitor else []
        return [*hosts, self._local] if self._may_be_local else hosts

    def _attribution(self, host: Host) -> Attribution:
        if host not in self._attributions:
            self._attributions[host] = Attribution(self.port, self._stated, host.samples)
        return self._attributions[host]

    def _listening(self, host: Host) -> SeenEngine | None:
        if isinstance(host, MonitorClient):
            return None if self._stated else host.engine_at(self._addresses, self.port, self._replied_as)
        return next((one for one in host.engines if one.key == self._listening_key), None)

    def _find_server(self, call: Interval) -> ServingEngine | None:
        for host in self._hosts():
            listening = self._listening(host)
            others = [one for one in host.engines if one is not listening]
            # A router listens, and one of its children serves.
            if found := self._attribution(host).server_of(call, others) or listening:
                return ServingEngine(host, found)
        return None

    def _has_lost_an_engine(self) -> bool:
        """Another endpoint's scan may have been the first to see it end, or restart."""
        if self._listening_key and not self._local.processes.is_watched(self._listening_key):
            return True
        return any(self._local.has_ended(one.key) for one in self.local_engines())

    def _has_unknown_children(self, key: str, known: Collection[str]) -> bool:
        """The engine that listens may be a router, which has started another for a model."""
        if self.engine(None).loads_in_a_child:
            return False
        latest = self._local.sampler.history.latest
        process = latest.processes.get(key) if latest else None
        family = process.pids if process else ()
        if family != self._family:
            self._family, self._scan_gap_ns = family, 0
        return not set(family) <= set(map(self._local.pid_of, known))


def _key(server: ServingEngine | None) -> str:
    return server.engine.key if server else ""


def _ask(engine: Engine, metadata: Metadata, model: str, *, relayed: bool) -> ModelFacts | None:
    facts = look_up(engine, metadata, model)
    if relayed and not (facts and facts.step_bytes):  # A gateway has names of its own for the models.
        served = engine.served_models(metadata)
        facts = (len(served) == 1 and look_up(engine, metadata, served[0])) or facts
    return facts
