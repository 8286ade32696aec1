"""Notes the spans that others make with OpenTelemetry's SDK, whichever provider they use."""

from __future__ import annotations

from time import monotonic_ns
from typing import Any

from meshtrace import faults, probe
from meshtrace.probe import foreign
from meshtrace.probe.foreign import ForeignSpan
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument


def install(sdk: Any, patches: Patches) -> None:
    patches.wrap(sdk.Span, "start", _start)
    patches.wrap(sdk.Span, "end", _end)


def _start(wrapped: Any, span: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    _began(span, argument(args, kwargs, 1, "parent_context"))
    return result


def _end(wrapped: Any, span: Any, args: Args, kwargs: Kwargs) -> Any:
    _ended(span)
    return wrapped(*args, **kwargs)


@faults.guarded
def _began(span: Any, parent_context: Any) -> None:
    recorder = probe.active
    if recorder is None or getattr(span.instrumentation_scope, "name", None) == "meshtrace":
        return
    note = ForeignSpan(span, foreign.current_in(parent_context))
    setattr(span, foreign.NOTE, note)
    if host := recorder.current():
        host.request.note_foreign(note, host)


@faults.guarded
def _ended(span: Any) -> None:
    note: ForeignSpan | None = getattr(span, foreign.NOTE, None)
    if note is None or note.end_ns:
        return
    note.refresh(span)
    note.end_ns, note.failed = monotonic_ns(), not span.status.is_ok
    if probe.active:
        probe.active.end_foreign(note)
