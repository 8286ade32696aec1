"""What every HTTP tap shares."""

from __future__ import annotations

from meshtrace import faults, tracing
from meshtrace.protocols import routes
from meshtrace.tracing.calls import WireCall

_DEFAULT_PORTS = {"http": 80, "https": 443}


@faults.guarded
def is_model_route(method: str, path: str) -> bool:
    return method == "POST" and path.partition("?")[0].endswith(routes.SUFFIXES)


def start_call(scheme: str, host: str, port: int | None, path: str) -> WireCall | None:
    """The endpoint is built from these parts alone, so a URL's credentials and query never reach a record."""
    recorder = tracing.active
    if recorder is None:
        return None
    route, prefix = routes.match(path.partition("?")[0])
    host = f"[{host}]" if ":" in host else host
    return recorder.start_wire_call(
        route, f"{scheme}://{host}:{port or _DEFAULT_PORTS.get(scheme, 80)}{prefix}"
    )
