"""What runs in the app's own threads: markers, context, and the spans of requests that are under way."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshtrace.tracing.recorder import Recorder

# Set by the runtime while tracing is on. Markers look here on every call, so nothing is imported for it.
active: Recorder | None = None
