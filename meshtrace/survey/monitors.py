"""Pulls the readings of an engine's host from `meshtrace monitor`, and moves them onto this host's clock."""

from __future__ import annotations

from collections.abc import Collection
from time import monotonic_ns
from urllib.parse import urlsplit

from meshtrace import faults
from meshtrace.engines.metadata import fetch
from meshtrace.hardware import listeners, remote
from meshtrace.hardware.history import History
from meshtrace.records import NS_PER_S, Engine, Readings
from meshtrace.settings import MonitorAddress

_RETRY_NS = 5 * NS_PER_S
_LEAD_S = 3  # A rate needs a sample from before the request too.


def ask(url: str, token: str | None, back_s: float, after: str = "") -> tuple[remote.Bulletin, int]:
    """A monitor's bulletin, and what to add to its times. Raises OSError, with a reason fit to show."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    asked_ns = monotonic_ns()
    status, data = fetch(f"{url}{remote.ROUTE}?back_s={back_s:.3f}&after={after}", headers=headers)
    answered_ns = monotonic_ns()
    if status == 401:
        raise OSError("it refuses our token: set MESHTRACE_MONITOR_TOKEN to the monitor's")
    if status != 200:
        raise OSError(f"it answers with status {status}")
    try:
        bulletin = remote.decode(data)
    except ValueError as error:
        raise OSError(str(error)) from error
    return bulletin, bulletin.clock_offset_ns(asked_ns, answered_ns)


class MonitorClient:
    def __init__(self, address: MonitorAddress, token: str | None) -> None:
        self._address = address
        self._token = token
        self._history = History()
        self._bulletin: remote.Bulletin | None = None
        self._after = ""  # The monitor's run and its time, of the last sample that we have.
        self._retry_ns = 0

    def serves(self, endpoint: str, addresses: Collection[str]) -> bool:
        """Only for an engine on the monitor's own host: another host's readings would mislead."""
        if self._address.engine_url:
            named, called = urlsplit(self._address.engine_url), urlsplit(endpoint)
            return named.hostname == called.hostname and named.port in (None, called.port)
        return not listeners.addresses_of(urlsplit(self._address.url).hostname or "").isdisjoint(addresses)

    def engine_at(
        self, addresses: Collection[str], port: int, kind: Engine | None
    ) -> remote.MonitoredEngine | None:
        engines = self._bulletin.engines if self._bulletin else ()
        matches = [engine for engine in engines if engine.port == port]
        matches = [engine for engine in matches if urlsplit(engine.key).hostname in addresses] or matches
        if not matches and self._address.engine_url:  # The app's port may be a container's published one.
            matches = [engine for engine in engines if kind in (engine.engine, "openai", None)]
        return matches[0] if len(matches) == 1 else None

    def pull(self, earliest_ns: int) -> None:
        if monotonic_ns() < self._retry_ns:
            return
        back_s = (monotonic_ns() - earliest_ns) / NS_PER_S + _LEAD_S
        try:
            bulletin, offset_ns = ask(self._address.url, self._token, back_s, self._after)
        except OSError as error:
            self._retry_ns = monotonic_ns() + _RETRY_NS
            host = urlsplit(self._address.url).hostname
            faults.drop("monitor_pull")
            faults.warn_once(f"monitor {host}", f"no readings from the monitor on {host}: {error}")
            return
        if self._bulletin and self._bulletin.run_id != bulletin.run_id:
            self._history = History()  # Its counters began again.
        for sample in bulletin.samples:
            self._history.add(remote.shifted(sample, offset_ns))
            self._after = f"{bulletin.run_id}.{sample.at_ns}"
        self._bulletin = bulletin

    def readings(self, engine_key: str, start_ns: int, end_ns: int) -> Readings | None:
        if self._bulletin is None:
            return None
        return Readings(self._history.covering(start_ns, end_ns), self._bulletin.ceilings, engine_key)
