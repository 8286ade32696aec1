"""All that an app imports: markers, context, integrations, and the near end of the analyser's channel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from meshtrace.probe.recorder import Recorder


class Running(Protocol):
    def connect(self) -> object: ...
    def flush_before_death(self) -> object: ...
    def end_with_the_process(self) -> object: ...


# Both are set while tracing is on. Markers look here on every call, so nothing is imported for them.
active: Recorder | None = None
running: Running | None = None
