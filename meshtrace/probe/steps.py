"""A span over a generator: current, and running, only while the generator takes a step."""

from __future__ import annotations

from time import monotonic_ns

from meshtrace import faults
from meshtrace.probe import context
from meshtrace.probe.spans import LiveSpan


class Steps:
    def __init__(self, span: LiveSpan) -> None:
        """Made in the first step, just after the span was entered."""
        self._span = span
        self._outside = span.outer
        self._inside = context.get_current()
        self._yielded_ns = 0
        self._closing: GeneratorExit | None = None

    @faults.guarded
    def suspend(self, item: object) -> None:
        self._inside = context.get_current()
        context.attach(self._outside)
        self._span.on_yield(item)
        self._yielded_ns = monotonic_ns()

    @faults.guarded
    def resume(self, thrown: BaseException | None) -> None:
        self._outside = context.get_current()
        context.attach(self._inside)
        if isinstance(thrown, GeneratorExit):
            self._closing = thrown
        else:
            self._span.pause(self._yielded_ns, monotonic_ns())

    @faults.guarded
    def finish(self, error: BaseException | None) -> None:
        context.attach(self._outside)
        # An abandoned generator may be closed much later. The app left it at its last item.
        self._span.finish(error or self._closing, self._yielded_ns if self._closing else 0)
