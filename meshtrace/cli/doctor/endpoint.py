"""What can be diagnosed of the calls to one URL. It looks just as an app does."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from meshtrace import settings, units
from meshtrace.cli.doctor.check import CALIBRATE, NO_RUN_QUEUE, WITHOUT_A_CEILING, Check, without_credentials
from meshtrace.cli.doctor.engine_settings import settings_checks
from meshtrace.cli.doctor.load import load_checks
from meshtrace.discovery.endpoint import Endpoint, ServingEngine
from meshtrace.discovery.load_reader import Activity, LoadReader
from meshtrace.discovery.local_host import LocalHost
from meshtrace.discovery.monitor_client import MonitorClient
from meshtrace.engines import UNKNOWN, named
from meshtrace.records.hardware import EngineLoad, Sample
from meshtrace.records.model import ModelFacts

ENDPOINT = "Endpoint"
_CONNECT_S = 3.0
_RELAY_S = 0.05  # For a relay to pass the connection on.
_LASTING_S = 1.0  # A call that has just arrived counts as waiting until the next step.
_MOST_MODELS = 8


def called_url(given: str) -> str:
    """As the app's calls are keyed. Users paste a client's base URL, or a whole route."""
    parts = urlsplit(settings.http_url("the engine's URL", given))
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    prefix = f"{parts.path}/".partition("/v1/")[0].partition("/api/")[0].rstrip("/")
    return f"{parts.scheme}://{host}:{settings.origin(given)[2]}{prefix}"


class EndpointChecks:
    def __init__(self, url: str, configured: settings.Settings) -> None:
        self._url = url
        self._local = LocalHost(configured.sample_interval_s, configured.engine_keys)
        monitors = [MonitorClient(address, configured.monitor_token) for address in configured.monitors]
        self._endpoint = Endpoint(url, configured, self._local, monitors)
        self._metadata = self._endpoint.metadata
        self._server: ServingEngine | None = None
        self._engine = UNKNOWN
        self._load: EngineLoad | None = None
        self._facts: dict[str, ModelFacts] = {}

    def sections(self) -> dict[str, list[Check]]:
        found = {ENDPOINT: self._set_up(), "Performance": self._performance()}
        return {title: checks for title, checks in found.items() if checks}

    def _performance(self) -> list[Check]:
        sample, engine, metadata = self._sample(), self._engine, self._metadata
        process = sample.processes.get(self._server.engine.key) if self._server else None
        found = list(settings_checks(engine, self._facts, process, sample.gpus))
        if load := self._load:
            if load.waiting:
                time.sleep(_LASTING_S)
                load = min(load, self._reader().read() or load, key=lambda one: one.waiting or 0)
            facts = next(iter(self._facts.values()), ModelFacts())
            found += load_checks(
                engine, facts, load, metadata.text("/metrics") if engine.outcome_series else ""
            )
        return found

    def _sample(self) -> Sample:
        now_ns = time.monotonic_ns()
        samples = self._server.host.samples(now_ns, now_ns) if self._server else ()
        return samples[-1] if samples else Sample(now_ns)

    def _reader(self) -> LoadReader:
        return LoadReader(self._metadata, Activity, engine=self._engine)

    def _set_up(self) -> list[Check]:
        """The first that has a remedy has the smallest step: a variable, then a command, then a restart."""
        endpoint = self._endpoint
        endpoint.locate()
        if endpoint.is_public and endpoint.is_resolved and not endpoint.monitor:
            finding = "a public address, which is asked nothing; only the replies and their timing are used"
            return [Check("Engine", "absent", finding, f"if the engine is yours, {self._start_a_monitor()}")]
        try:
            with socket.create_connection((urlsplit(self._url).hostname, endpoint.port), _CONNECT_S):
                time.sleep(_RELAY_S)
                endpoint.locate()
        except (OSError, UnicodeError) as error:
            finding = f"nothing answers at {self._url}: {getattr(error, 'strerror', None) or error}"
            return [Check("Engine", "broken", finding, "start the engine, or correct the host and the port")]
        self._find_the_engine()
        title = "an unknown server" if self._engine is UNKNOWN else self._engine.title
        queue, models = self._queue(), list(self._models())
        return [
            Check("Engine", "ok", f"{title} at {self._url}"),
            *self._key(),
            self._hardware(),
            *self._ceiling(),
            *models,
            queue,
            self._phases(),
        ]

    def _find_the_engine(self) -> None:
        endpoint = self._endpoint
        if endpoint.monitor:
            endpoint.monitor.pull(time.monotonic_ns())
        self._engine = endpoint.identify()
        self._server = next(iter(endpoint.servers()), None)
        if self._server and self._server.host is self._local:
            self._metadata = endpoint.local_metadata(self._server.engine.key) or self._metadata
            self._local.sampler.history.add(self._local.sampler.sample_twice())

    def _key(self) -> Iterator[Check]:
        if self._metadata.refused:
            remedy = f"set MESHTRACE_ENGINE_API_KEY={self._metadata.endpoint}=KEY for the app"
            yield Check("API key", "absent", "it refuses to give its metadata or its metrics", remedy)

    def _hardware(self) -> Check:
        endpoint, lost = self._endpoint, "so prefill and decode get a time but no cause"
        if self._server:
            return self._process(self._server)
        if endpoint.monitor and endpoint.monitor.problem:
            where = without_credentials(endpoint.monitor.url)
            finding = f"the monitor at {where} gives no readings: {endpoint.monitor.problem}"
            return Check("Hardware", "broken", finding, self._start_a_monitor())
        if endpoint.is_here and not (endpoint.monitor or self._local.is_sampled):
            return Check("Hardware", "absent", f"sampling is off, {lost}", "unset MESHTRACE_SAMPLE_INTERVAL")
        near = (
            endpoint.monitor.engines if endpoint.monitor else self._local.engines if endpoint.is_here else ()
        )
        if fitting := [one for one in near if self._engine in (named(one.engine), UNKNOWN)]:
            pairs = ",".join(f"{self._url}={one.key}" for one in fitting)
            finding = (
                "no engine listens on that port itself. The app finds one behind it during calls, "
                "if it may see the proxy's connections or the engine is sometimes idle"
            )
            remedy = (
                f"set MESHTRACE_ENGINE_URL={pairs} for the app, leaving out any engine that is not behind it"
            )
            return Check("Hardware", "absent", finding, remedy)
        if endpoint.monitor:
            remedy = "run the monitor in the engine's process namespace (with Docker, --pid=host)"
            finding = f"its monitor does not see the engine's process, {lost}"
            return Check("Hardware", "absent", finding, remedy)
        where = "it is on another host"
        if endpoint.is_here:
            where = "its process is not seen here, as behind a tunnel"
        return Check("Hardware", "absent", f"{where}, {lost}", self._start_a_monitor())

    def _process(self, server: ServingEngine) -> Check:
        process = self._sample().processes.get(server.engine.key)
        if process is None or process.run_queue_s is None:
            remedy = (
                "let meshtrace see the engine's process: on Linux, in its namespace, with no hidepid on /proc"
            )
            return Check("Hardware", "absent", NO_RUN_QUEUE, remedy)
        how = "on this host" if server.host is self._local else "by its monitor"
        keys = ", ".join(one.engine.key for one in self._endpoint.servers())
        return Check("Hardware", "ok", f"the process that listens at {keys} is read {how}")

    def _ceiling(self) -> Iterator[Check]:
        if self._server is None:
            return
        now_ns = time.monotonic_ns()
        readings = self._server.host.readings(self._server.engine.key, now_ns, now_ns)
        process = readings.samples[-1].processes.get(readings.engine) if readings.samples else None
        if dram := readings.ceilings.dram_bytes_per_s:
            how = "rough" if readings.ceilings.rough else "measured"
            yield Check("DRAM ceiling", "ok", f"{units.rate(dram)} ({how})")
        elif not (process and process.accelerated):
            remedy = CALIBRATE if self._server.host is self._local else f"on the engine's host, {CALIBRATE}"
            yield Check("DRAM ceiling", "absent", f"none, {WITHOUT_A_CEILING}", remedy)

    def _models(self) -> Iterator[Check]:
        models = self._engine.served_models(self._metadata)[:_MOST_MODELS]
        if not models:
            yield Check("Model", "ok", "none is loaded now; its size is read after its first call")
        for model in models:
            self._endpoint.look_up(self._server, self._engine.name, model)
            facts = self._endpoint.facts(self._server, model)
            self._facts |= {model: facts} if facts else {}
            if facts and facts.step_bytes:
                yield Check("Model", "ok", f"{model or 'it'} reads {units.size(facts.step_bytes)} per token")
            elif not model and self._engine.loads_on_demand:
                yield Check("Model", "ok", "each call names one; its size is read after its first call")
            else:
                finding = f"the size of {model or 'its model'} is not known, so decode has no bandwidth"
                remedy = "run the app or `meshtrace monitor` as a user who may read the model's files"
                yield Check("Model", "absent", finding, remedy if self._server else "")

    def _queue(self) -> Check:
        engine, subject = self._engine, "Other callers"
        lost = "only this app's own calls are counted"
        if not engine.load_series:
            return Check(subject, "absent", f"it has no metrics page that meshtrace reads; {lost}")
        if self._metadata.may_sleep:
            return Check(subject, "ok", "its metrics are read while it works; asking now could wake it")
        reader = self._reader()
        self._load = reader.read()
        if self._load:
            return Check(subject, "ok", "its metrics give the batch and the queue, with other apps' calls")
        remedy = "let the app reach /metrics on the engine, through any proxy"
        if engine.metrics_flag:
            remedy = f"start {engine.title} with {engine.metrics_flag}"
        return Check(subject, "absent", f"/metrics gives nothing ({reader.problem}); {lost}", remedy)

    def _phases(self) -> Check:
        timed_by = self._engine.timed_by
        if timed_by == "replies":
            return Check("Phases", "ok", "from the timings in its replies; estimated where a route has none")
        if timed_by == "native_replies":
            return Check("Phases", "ok", "from the timings in its own API's replies; estimated on /v1")
        if timed_by == "metrics" and self._load:
            return Check("Phases", "ok", "from its metrics, for each call that ends alone; else estimated")
        finding = "estimated: from token arrival in a stream, and from earlier calls for a whole reply"
        return Check("Phases", "absent", finding, "stream the replies, if the app does not")

    def _start_a_monitor(self) -> str:
        here, host = self._endpoint.is_here, urlsplit(self._url).netloc.rpartition(":")[0]
        pairing = f"{self._url}=http://ITS_HOST:9465" if here else f"http://{host}:9465"
        return (
            "run `meshtrace monitor --host 0.0.0.0` beside the engine, set the same MESHTRACE_MONITOR_TOKEN "
            f"there and for the app, and set MESHTRACE_MONITOR_URL={pairing} for the app"
        )
