"""Tells the lookup of a name from the rest of connecting. httpx and http.client do both in one step."""

from __future__ import annotations

from typing import Any

from meshtrace.probe.http_calls import connecting
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument


def install(socket: Any, patches: Patches) -> None:
    patches.wrap(socket, "getaddrinfo", _resolve)


def _resolve(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    if not connecting:
        return wrapped(*args, **kwargs)
    host = argument(args, kwargs, 0, "host")
    host = host.decode("latin-1") if isinstance(host, bytes) else host
    calls = [call for call in connecting.copy().values() if call.host == host and not call.resolved]
    for call in calls:
        call.resolved = True
        call.begin("dns")
    found = wrapped(*args, **kwargs)
    for call in calls:
        if call.leg == "dns":
            call.begin("connect")
    return found
