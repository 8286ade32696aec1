"""Whether tracing is on. Markers look here on every call, so this imports nothing at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshtrace.tracing.recorder import Recorder

recorder: Recorder | None = None
