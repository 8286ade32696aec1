"""Names the time between two calls from the calls alone: a back-off, or a tool that no marker covers."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter

from meshtrace.records.timeline import Phase, SpanKind
from meshtrace.tracing import context
from meshtrace.tracing.calls import WireCall
from meshtrace.tracing.http_calls import HttpCall
from meshtrace.tracing.spans import LiveSpan
from meshtrace.units import NS_PER_S

_START = attrgetter("start_ns")
_LONGEST_BACK_OFF_NS = 120 * NS_PER_S  # The SDKs wait a minute at the most.


class Gaps:
    def __init__(self, lives: Sequence[LiveSpan], parents: dict[int, LiveSpan]) -> None:
        """`parents` has, by a span's id, a parent other than the one that it began in. It is added to."""
        self.lives = lives
        self.found: list[LiveSpan] = []
        self._parents = parents
        self._calls = [live for live in lives if isinstance(live, HttpCall) and live.end_ns]
        if len(self._calls) > 1:
            self.lives = sorted(lives, key=_START)
            self._find_back_offs()
            self._find_tools()

    def _find_back_offs(self) -> None:
        failed: dict[Hashable, list[HttpCall]] = defaultdict(list)
        for call in self._calls:
            waiting = failed[_what_it_asks(call)]
            before = next((one for one in waiting if one.end_ns <= call.start_ns), None)
            if before is not None:
                waiting.remove(before)
            if before is not None and call.start_ns - before.end_ns <= _LONGEST_BACK_OFF_NS:
                before.retried, call.retried = True, _failed(call)
                # Other work in the gap is no back-off. Other calls' attempts may lie in it.
                if all(isinstance(one, HttpCall) or one.retried for one in self._inside(before, call)):
                    self._fill(before, call, "marker", "admission", "back-off").retried = True
            if _failed(call):
                waiting.append(call)

    def _find_tools(self) -> None:
        asking: list[WireCall] = []  # The last to ask is answered first: a tool may run an agent of its own.
        for call in self._calls:
            if not isinstance(call, WireCall) or call.analysed is None:
                continue
            before = next((one for one in reversed(asking) if one.end_ns <= call.start_ns), None)
            if before is not None and before.analysed and call.analysed.carries_a_tool_result:
                asking.remove(before)
                inside = self._inside(before, call)
                if not any(one.kind == "tool" and one not in self.found for one in inside):
                    tool = self._fill(
                        before, call, "tool", "tool", " + ".join(before.analysed.asks_for_tools)
                    )
                    self._adopt(tool, inside)
            if call.analysed.asks_for_tools:
                asking.append(call)

    def _inside(self, before: LiveSpan, after: LiveSpan) -> list[LiveSpan]:
        first, last = (
            bisect_left(self.lives, at_ns, key=_START) for at_ns in (before.end_ns, after.start_ns)
        )
        return [one for one in self.lives[first:last] if 0 < one.end_ns <= after.start_ns]

    def _fill(self, before: LiveSpan, after: LiveSpan, kind: SpanKind, phase: Phase, name: str) -> LiveSpan:
        host = self._parent(before)
        while not context.descends(after, host):
            host = self._parent(host)
        first, last = self._child_of(host, before), self._child_of(host, after)
        if not 0 < first.end_ns <= last.start_ns:
            first, last = before, after
        gap = LiveSpan(kind, phase, name, host, first.outer)
        gap.start_ns, gap.end_ns, gap.automatic = first.end_ns, last.start_ns, True
        gap.start_cpu_ns, gap.end_cpu_ns = first.end_cpu_ns, last.start_cpu_ns
        gap.task, gap.loop = after.task, after.loop
        self.found.append(gap)
        position = bisect_left(self.lives, gap.start_ns, key=_START)
        self.lives = [*self.lives[:position], gap, *self.lives[position:]]
        return gap

    def _adopt(self, tool: LiveSpan, inside: Sequence[LiveSpan]) -> None:
        for live in inside:
            if (
                self._parent(live) is tool.parent
                and tool.start_ns <= live.start_ns <= live.end_ns <= tool.end_ns
            ):
                self._parents[id(live)] = tool

    def _parent(self, live: LiveSpan) -> LiveSpan:
        return self._parents.get(id(live)) or live.parent or live

    def _child_of(self, host: LiveSpan, live: LiveSpan) -> LiveSpan:
        """The call, or the outermost marker around it: a loop may mark each of its steps."""
        while live.parent is not None and live.parent is not host:
            live = live.parent
        return live


def _failed(call: HttpCall) -> bool:
    analysed = call.analysed if isinstance(call, WireCall) else None
    return (analysed or call).outcome in ("error", "timeout")


def _what_it_asks(call: HttpCall) -> Hashable:
    """A retry may go to another engine or model, but with the same prompt."""
    if isinstance(call, WireCall):
        return call.route.operation, call.analysed and call.analysed.prompt_chars
    return call.name, getattr(call, "target_hash", None)
