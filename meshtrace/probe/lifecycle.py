"""Starting and stopping. The heavy imports wait for `init()`, so that `import meshtrace` costs little."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshtrace.probe.installation import Installation
    from meshtrace.records.verdict import FinishedRequest
    from meshtrace.settings import Settings

_PAGE_TIMEOUT_S = 5.0
# By process id, since a forked child would inherit the lock from a thread that it does not have.
_starting: dict[int, threading.RLock] = {}


def init(
    service_name: str | None = None,
    *,
    journal: str | os.PathLike[str] | None = None,
    prometheus_port: int | None = None,
    console: bool | None = None,
    bundle: str | None = None,
    instrument: bool | Iterable[str] = True,
    sample_interval: float | None = None,
    objectives: Mapping[str, Mapping[str, float | str]] | str | None = None,
) -> None:
    """Starts tracing. A second call changes nothing. A wrong setting raises ValueError, which names it.

    service_name: defaults to OTEL_SERVICE_NAME, then to the name of the script.
    journal: a JSON Lines file that gets one line for each request.
    prometheus_port: serves /metrics. Without it, the metrics join prometheus_client's default registry.
    console: prints each verdict on stderr. The default is to do so only with no other output.
    bundle: names this release of model, template and settings.
    instrument: False, or the names of the integrations to use. True leaves it to MESHTRACE_INSTRUMENT.
    sample_interval: seconds between hardware samples during a request; 0 for none.
    objectives: seconds for each agent, as in {"chat": {"duration": 10, "first_useful": 2}}. "*" is any other.
    """
    from meshtrace import settings

    if settings.is_disabled():
        return
    from meshtrace.probe.integrations import INTEGRATIONS

    resolved = settings.resolve(
        INTEGRATIONS,
        service_name=service_name,
        journal=journal,
        prometheus_port=prometheus_port,
        console=console,
        bundle=bundle,
        instrument=None if instrument is True else instrument,
        sample_interval=sample_interval,
        objectives=objectives,
    )
    start(resolved)


def start(resolved: Settings) -> None:
    from meshtrace.probe.installation import Installation

    with _starting.setdefault(os.getpid(), threading.RLock()):
        running = Installation.current
        if running and running.unasked and running.settings != resolved:  # The app's arguments win.
            running.shutdown(1)
        running = Installation.current or Installation(resolved)
        running.unasked = False
        running.connect()


def start_unasked(*, connects: bool = True) -> None:
    """For `meshtrace run` and `opentelemetry-instrument`. Unless it `connects`, its first request does."""
    from meshtrace import settings

    if not settings.is_disabled():
        from meshtrace.probe.installation import Installation
        from meshtrace.probe.integrations import INTEGRATIONS

        with _starting.setdefault(os.getpid(), threading.RLock()):
            if Installation.current is None:
                running = Installation(settings.resolve(INTEGRATIONS), unasked=True)
                if connects and running.settings.analysis == "process":
                    running.connect(with_thread=False)  # It may be a master, which only forks.


class Instrumentor:
    """What `opentelemetry-instrument` expects of an entry point."""

    def instrumentation_dependencies(self) -> tuple[str, ...]:
        return ()

    def instrument(self, **_: object) -> None:
        start_unasked()

    def uninstrument(self, **_: object) -> None:
        shutdown()


def flush(timeout: float = 5.0) -> bool:
    """Sends every finished request out. Returns within `timeout` seconds, with False if some did not go."""
    running = _running()
    return running is None or running.flush(timeout).delivered


def shutdown(timeout: float = 5.0) -> bool:
    """Flushes, stops, and removes the integrations. Requests that are still open end as cancelled."""
    running = _running()
    return running is None or running.shutdown(timeout).delivered


def subscribe(subscriber: Callable[[FinishedRequest], object]) -> None:
    """Hands it every request that is explained from now until `shutdown`. Tracing must be on."""
    running = _running()
    assert running
    running.reporter.subscribers.append(subscriber)


def pages(environ: dict[str, Any], start_response: Any) -> list[bytes]:
    """A WSGI app of the analyser's metrics and live view, for the proxy to serve."""
    from meshtrace.records.events import Ask

    running, plain = _running(), {name: value for name, value in environ.items() if type(value) is str}
    found = running and running.reporter.ask(lambda at: Ask(at, "page", plain), _PAGE_TIMEOUT_S)
    status, headers, body = found or ("503 Service Unavailable", [], b"The analyser did not answer.\n")
    start_response(status, headers)
    return [body]


def _running() -> Installation | None:
    installation = getattr(sys.modules.get("meshtrace.probe.installation"), "Installation", None)
    return installation.current if installation else None
