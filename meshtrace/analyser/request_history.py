"""What earlier requests tell us about later ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from meshtrace import limits
from meshtrace.records.timeline import WAITING_PHASES, Phase, Timeline
from meshtrace.records.verdict import Assessment
from meshtrace.units import NS_PER_S

_REMEMBERED_REQUESTS = 64


class RequestHistory:
    def __init__(self) -> None:
        self._model_routes: set[str] = set()
        self._served: deque[tuple[int, set[str], Mapping[Phase, int]]] = deque(maxlen=_REMEMBERED_REQUESTS)

    def is_model_route(self, route: str, calls_a_model: bool) -> bool:
        """Once a route has called a model, all its requests count: also those that it refuses at once."""
        if calls_a_model and len(self._model_routes) < limits.MODELS:
            self._model_routes.add(route)
        return route in self._model_routes

    def remember(self, assessment: Assessment) -> None:
        timeline = assessment.timeline
        self._served.append((timeline.root.end_ns, _queues(timeline), assessment.phases_ns))

    def with_the_work_ahead(self, timeline: Timeline) -> Timeline:
        """Adds the phases of the requests that ended while it waited for the same agent or engine."""
        waits = [span for span in timeline.spans if span.phase in WAITING_PHASES]
        totals_ns: dict[Phase, int] = {}
        if waits:
            # A slot is handed over a moment before its last holder's request ends.
            start_ns, end_ns = min(s.start_ns for s in waits), max(s.end_ns for s in waits) + NS_PER_S // 20
            queues = _queues(timeline)
            for ended_ns, theirs, phases_ns in self._served:
                if start_ns <= ended_ns <= end_ns and not queues.isdisjoint(theirs):
                    for phase, spent_ns in phases_ns.items():
                        totals_ns[phase] = totals_ns.get(phase, 0) + spent_ns
        return replace(timeline, ahead_ns=totals_ns) if totals_ns else timeline


def _queues(timeline: Timeline) -> set[str]:
    return {timeline.root.name, *(span.call.endpoint for span in timeline.spans if span.call)}
