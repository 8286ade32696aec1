"""Whether tracing is on. Markers look here on every call, so this imports nothing at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from meshtrace.tracing.recorder import Recorder

recorder: Recorder | None = None
# For an integration that knows the process is about to die without its exit handlers.
last_flush: Callable[[], object] = lambda: None  # noqa: E731
