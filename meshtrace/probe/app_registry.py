"""Shows a worker's metrics in prometheus-client's default registry, once the app has imported that."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from meshtrace import faults


class _Entry:
    """Registered once. A forked child points it at its own metrics, without taking the registry's lock."""

    ask_for_families: Callable[[], Any] | None = None
    registry: Any = None

    def describe(self) -> tuple[()]:
        return ()

    def collect(self) -> Iterator[Any]:
        """It runs in the app's own /metrics handler."""
        ask = self.ask_for_families
        samples, metrics = sys.modules["prometheus_client.samples"], sys.modules["prometheus_client"]
        for name, description, kind, rows in (ask and faults.guarded(ask)()) or ():
            family = metrics.Metric(name, description, kind)
            for sample, labels, value, exemplar in rows:
                family.add_sample(sample, labels, value, exemplar=exemplar and samples.Exemplar(*exemplar))
            yield family


_ENTRY = _Entry()


def show(ask_for_families: Callable[[], Any]) -> None:
    was_shown, _ENTRY.ask_for_families = _ENTRY.ask_for_families, ask_for_families
    if not was_shown:
        wrapt.register_post_import_hook(_register, "prometheus_client")


def hide() -> None:
    registry, _ENTRY.registry, _ENTRY.ask_for_families = _ENTRY.registry, None, None
    if registry is not None:
        faults.guarded(registry.unregister)(_ENTRY)


@faults.guarded
def _register(prometheus_client: Any) -> None:
    if _ENTRY.ask_for_families and _ENTRY.registry is None:
        _ENTRY.registry = prometheus_client.REGISTRY
        _ENTRY.registry.register(_ENTRY)
