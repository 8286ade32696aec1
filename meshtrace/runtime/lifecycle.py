"""Starting and stopping. The heavy imports wait for `init()`, so that `import meshtrace` costs little."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshtrace.export.http_server import WsgiApp
    from meshtrace.export.sink import Subscriber
    from meshtrace.runtime.installation import Importing, Installation

_starting = threading.RLock()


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
    instrument: False, or the names of the integrations to use.
    sample_interval: seconds between hardware samples during a request; 0 for none.
    objectives: seconds for each agent, as in {"chat": {"duration": 10, "first_useful": 2}}. "*" is any other.
    """
    from meshtrace import settings

    if settings.is_disabled():
        return
    from meshtrace.integrations import INTEGRATIONS
    from meshtrace.runtime.installation import Installation

    resolved = settings.resolve(
        INTEGRATIONS,
        service_name=service_name,
        journal=journal,
        prometheus_port=prometheus_port,
        console=console,
        bundle=bundle,
        instrument=instrument,
        sample_interval=sample_interval,
        objectives=objectives,
    )
    with _starting:
        running = Installation.current
        if running and running.unasked and running.settings != resolved:  # The app's arguments win.
            running.shutdown(1)
        if Installation.current is None:
            Installation(resolved)
        elif running:
            running.unasked = False
            running.start_now()


def start_unasked(*, at_once: bool = True, serves: bool = False, importing: Importing = nullcontext) -> None:
    """For `meshtrace run` and `opentelemetry-instrument`. One that `serves` metrics does so while idle."""
    from meshtrace import settings

    if not settings.is_disabled():
        from meshtrace.integrations import INTEGRATIONS
        from meshtrace.runtime import greenlets
        from meshtrace.runtime.installation import Installation

        with _starting:
            if Installation.current is None:
                resolved = settings.resolve(INTEGRATIONS)
                wanted = at_once or (serves and resolved.prometheus_port is not None)
                at_once = wanted and not greenlets.may_come_later()
                Installation(resolved, unasked=True, at_once=at_once, importing=importing)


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
    return running is None or running.flush(timeout)


def shutdown(timeout: float = 5.0) -> bool:
    """Flushes, stops, and removes the integrations. Requests that are still open end as cancelled."""
    running = _running()
    return running is None or running.shutdown(timeout)


def subscribe(subscriber: Subscriber) -> None:
    """Hands it every request that finishes from now until `shutdown`. Tracing must be on."""
    running = _running()
    assert running
    running.subscribers.append(subscriber)


def pages() -> WsgiApp:
    """The metrics and the live view, for the proxy to serve. Tracing must be on."""
    running = _running()
    assert running
    return running.pages()


def _running() -> Installation | None:
    installation = getattr(sys.modules.get("meshtrace.runtime.installation"), "Installation", None)
    return installation.current if installation else None
