"""The app's OpenTelemetry providers, where it has set any. We never take the global ones ourselves.

A global provider can be set only once, so taking it would lock out an app that sets its own after `init()`.
"""

from __future__ import annotations

import os
import sys
import uuid
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.resources import Resource

from meshtrace.export import names
from meshtrace.settings import Settings


def app_tracer_provider() -> Any:
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider


def app_meter_provider() -> Any:
    provider = metrics.get_meter_provider()
    # The API's own providers are its placeholder and its no-op.
    return None if type(provider).__module__.startswith("opentelemetry.metrics") else provider


class Providers:
    """What our own providers say about this process."""

    def __init__(self, settings: Settings, *, forked: bool = False) -> None:
        detected = Resource.create()
        known = (getattr(app_tracer_provider(), "resource", detected), detected)
        named = (str(getattr(resource, "attributes", {}).get(names.SERVICE, "")) for resource in known)
        inherited = next((name for name in named if name and not name.startswith("unknown_service")), None)
        self.service: str = settings.service_name or inherited or _program_name()

        attributes = {names.SERVICE: self.service}
        # Workers that shared an instance id would overwrite each other's cumulative series.
        if forked or "service.instance.id" not in detected.attributes:
            attributes["service.instance.id"] = str(uuid.uuid4())
        if settings.bundle:
            attributes[names.BUNDLE] = settings.bundle
        self.resource = detected.merge(Resource(attributes))


def _program_name() -> str:
    script = os.path.basename(sys.argv[0] if sys.argv else "").removesuffix(".py")
    return script if script.isprintable() and script[:1].isalnum() else "unknown_service"
