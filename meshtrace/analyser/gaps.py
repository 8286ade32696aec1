"""Names the time between two calls from the calls alone: a back-off, or a tool that no marker covers."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter

from meshtrace.calls.facts import CallFacts
from meshtrace.records.events import SpanRecord
from meshtrace.records.timeline import FAILED_OUTCOMES, Phase, SpanKind
from meshtrace.units import NS_PER_S

_START = attrgetter("start_ns")
_LONGEST_BACK_OFF_NS = 120 * NS_PER_S  # The SDKs wait a minute at the most.


class Gaps:
    def __init__(
        self,
        records: Sequence[SpanRecord],
        parents: dict[SpanRecord, SpanRecord],
        facts: Mapping[SpanRecord, CallFacts],
    ) -> None:
        """`parents` has a span's parent, where that is not the one that it began in. It is added to."""
        self.records = records
        self.found: list[SpanRecord] = []
        self._parents, self._facts = parents, facts
        self._calls = [record for record in records if record.server and record.end_ns]
        if len(self._calls) > 1:
            self.records = sorted(records, key=_START)
            self._find_back_offs()
            self._find_tools()

    def _find_back_offs(self) -> None:
        failed: dict[Hashable, list[SpanRecord]] = defaultdict(list)
        for call in self._calls:
            waiting = failed[self._what_it_asks(call)]
            before = next((one for one in waiting if one.end_ns <= call.start_ns), None)
            if before is not None:
                waiting.remove(before)
            if before is not None and call.start_ns - before.end_ns <= _LONGEST_BACK_OFF_NS:
                before.retried, call.retried = True, _failed(call)
                # Other work in the gap is no back-off. Other calls' attempts may lie in it.
                if all(one.server or one.retried for one in self._inside(before, call)):
                    self._fill(before, call, "marker", "admission", "back-off").retried = True
            if _failed(call):
                waiting.append(call)

    def _find_tools(self) -> None:
        asking: list[
            SpanRecord
        ] = []  # The last to ask is answered first: a tool may run an agent of its own.
        for call in self._calls:
            if (facts := self._facts.get(call)) is None:
                continue
            before = next((one for one in reversed(asking) if one.end_ns <= call.start_ns), None)
            if before is not None and facts.carries_a_tool_result:
                asking.remove(before)
                inside = self._inside(before, call)
                if not any(one.kind == "tool" and one not in self.found for one in inside):
                    tool = self._fill(
                        before, call, "tool", "tool", " + ".join(self._facts[before].asks_for_tools)
                    )
                    self._adopt(tool, inside)
            if facts.asks_for_tools:
                asking.append(call)

    def _what_it_asks(self, call: SpanRecord) -> Hashable:
        """A retry may go to another engine or model, but with the same prompt."""
        return call.name, self._facts[call].prompt_chars if call in self._facts else call.target_hash

    def _inside(self, before: SpanRecord, after: SpanRecord) -> list[SpanRecord]:
        first, last = (
            bisect_left(self.records, at_ns, key=_START) for at_ns in (before.end_ns, after.start_ns)
        )
        return [one for one in self.records[first:last] if 0 < one.end_ns <= after.start_ns]

    def _fill(
        self, before: SpanRecord, after: SpanRecord, kind: SpanKind, phase: Phase, name: str
    ) -> SpanRecord:
        host = self._parent(before)
        while not after.descends_from(host):
            host = self._parent(host)
        first, last = self._child_of(host, before), self._child_of(host, after)
        if not 0 < first.end_ns <= last.start_ns:
            first, last = before, after
        gap = host.new_child(kind, phase, name)
        gap.start_ns, gap.end_ns, gap.automatic = first.end_ns, last.start_ns, True
        gap.start_cpu_ns, gap.end_cpu_ns = first.end_cpu_ns, last.start_cpu_ns
        gap.foreign_parent = first.foreign_parent
        self.found.append(gap)
        position = bisect_left(self.records, gap.start_ns, key=_START)
        self.records = [*self.records[:position], gap, *self.records[position:]]
        return gap

    def _adopt(self, tool: SpanRecord, inside: Sequence[SpanRecord]) -> None:
        for record in inside:
            if (
                self._parent(record) is tool.parent
                and tool.start_ns <= record.start_ns <= record.end_ns <= tool.end_ns
            ):
                self._parents[record] = tool

    def _parent(self, record: SpanRecord) -> SpanRecord:
        return self._parents.get(record) or record.parent or record

    def _child_of(self, host: SpanRecord, record: SpanRecord) -> SpanRecord:
        """The call, or the outermost marker around it: a loop may mark each of its steps."""
        while record.parent is not None and record.parent is not host:
            record = record.parent
        return record


def _failed(call: SpanRecord) -> bool:
    return call.outcome in FAILED_OUTCOMES
