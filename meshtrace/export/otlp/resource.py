"""What our own exports say about the service."""

from __future__ import annotations

import os
import socket
import uuid

from opentelemetry.sdk.resources import Resource

from meshtrace.export import names

_INSTANCE = "service.instance.id"


def resource_of(service: str, bundle: str | None) -> Resource:
    detected, attributes = Resource.create(), {names.SERVICE: service}
    if _INSTANCE not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        # Two processes that shared one would overwrite each other's series. As in a scrape's `instance`,
        # the host comes first: the dashboards name an engine on loopback by it.
        attributes[_INSTANCE] = f"{socket.gethostname()}:{detected.attributes.get(_INSTANCE) or uuid.uuid4()}"
    if bundle:
        attributes[names.BUNDLE] = bundle
    return detected.merge(Resource(attributes))
