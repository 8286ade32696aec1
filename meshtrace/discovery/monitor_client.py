"""Pulls the readings of an engine's host from `meshtrace monitor`, and moves them onto this host's clock."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from time import monotonic_ns
from urllib.parse import urlsplit

from meshtrace import faults
from meshtrace.discovery import ports, snapshot
from meshtrace.engines import UNKNOWN, named
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import fetch
from meshtrace.hardware.history import History
from meshtrace.records.hardware import Ceilings, Readings, Sample
from meshtrace.settings import MonitorAddress
from meshtrace.units import NS_PER_S

_RETRY_NS = 5 * NS_PER_S
_LEAD_S = 3  # A rate needs a sample from before the request too.
_MOST_ENDED = 16


def ask(url: str, token: str | None, back_s: float, after: str = "") -> tuple[snapshot.MonitorSnapshot, int]:
    """A monitor's snapshot, and what to add to its times. Raises OSError, with a reason fit to show."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    asked_ns = monotonic_ns()
    status, data = fetch(f"{url}{snapshot.ROUTE}?back_s={back_s:.3f}&after={after}", headers=headers)
    answered_ns = monotonic_ns()
    if status == 401:
        raise OSError("it refuses our token: set MESHTRACE_MONITOR_TOKEN to the monitor's")
    if status != 200:
        raise OSError(f"it answers with status {status}")
    try:
        latest = snapshot.decode(data)
    except ValueError as error:
        raise OSError(str(error)) from error
    return latest, latest.clock_offset_ns(asked_ns, answered_ns)


class MonitorClient:
    def __init__(self, address: MonitorAddress, token: str | None) -> None:
        self.engines: tuple[snapshot.SeenEngine, ...] = ()
        self.url = address.url
        self.problem = ""  # Why the last pull failed.
        self._address = address
        self._token = token
        self._history = History()
        self._snapshot: snapshot.MonitorSnapshot | None = None
        self._after = ""  # The monitor's run and its time, of the last sample that we have.
        self._retry_ns = 0

    def serves(self, endpoint: str, addresses: Collection[str]) -> bool:
        """Only for an engine on the monitor's own host: another host's readings would mislead."""
        if self._address.engine_url:
            named, called = urlsplit(self._address.engine_url), urlsplit(endpoint)
            return named.hostname == called.hostname and named.port in (None, called.port)
        return not ports.addresses_of(urlsplit(self.url).hostname or "").isdisjoint(addresses)

    def engine_at(self, addresses: Collection[str], port: int, kind: Engine) -> snapshot.SeenEngine | None:
        """The one that itself listens on the port."""
        engines = [engine for engine in self.engines if not engine.ended]
        matches = [engine for engine in engines if engine.port == port]
        matches = [engine for engine in matches if urlsplit(engine.key).hostname in addresses] or matches
        if not matches and self._address.engine_url:  # The app's port may be a container's published one.
            matches = [engine for engine in engines if kind in (named(engine.engine), UNKNOWN)]
        return matches[0] if len(matches) == 1 else None

    def pull(self, earliest_ns: int) -> None:
        if monotonic_ns() < self._retry_ns:
            return
        back_s = (monotonic_ns() - earliest_ns) / NS_PER_S + _LEAD_S
        try:
            latest, offset_ns = ask(self.url, self._token, back_s, self._after)
        except OSError as error:
            self.problem, self._retry_ns = str(error), monotonic_ns() + _RETRY_NS
            host = urlsplit(self.url).hostname
            faults.drop("monitor_pull")
            faults.warn_once(f"monitor {host}", f"no readings from the monitor on {host}: {error}")
            return
        if self._snapshot and self._snapshot.run_id != latest.run_id:
            self._history = History()  # Its counters began again.
        for sample in latest.samples:
            self._history.add(snapshot.shifted(sample, offset_ns))
            self._after = f"{latest.run_id}.{sample.at_ns}"
        self._snapshot, self.problem = latest, ""
        running = [
            replace(one, started_ns=one.started_ns and one.started_ns + offset_ns) for one in latest.engines
        ]
        gone = {one.key: one for one in self.engines if all(one.key != other.key for other in running)}
        self.engines = (*[replace(one, ended=True) for one in gone.values()][-_MOST_ENDED:], *running)

    def samples(self, start_ns: int, end_ns: int) -> tuple[Sample, ...]:
        return self._history.covering(start_ns, end_ns)

    def readings(self, key: str, start_ns: int, end_ns: int) -> Readings:
        ceilings = self._snapshot.ceilings if self._snapshot else Ceilings()
        return Readings(self.samples(start_ns, end_ns), ceilings, key)
