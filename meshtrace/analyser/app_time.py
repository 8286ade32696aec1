"""Turns what the watcher saw into figures for each span: its own code, and blocks of its event loop."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from meshtrace.calls.transport import delayed_from_ns
from meshtrace.performance.critical_path import active_intervals
from meshtrace.performance.intervals import merged, overlap_ns, without
from meshtrace.records.events import SHORTEST_BLOCK_NS, Slice, SpanRecord
from meshtrace.records.timeline import Blocked, Function, FunctionTime, Profile, Span
from meshtrace.units import NS_PER_S

_MOST_FUNCTIONS = 3


def profile(slices: Sequence[Slice], others: Sequence[SpanRecord]) -> Profile | None:
    """`others` is time that turned out to be a tool's, or a back-off."""
    own = [one for one in slices if not any(gap.start_ns < one.end_ns <= gap.end_ns for gap in others)]
    if not any(one.function for one in own):
        return None
    times: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0])
    lines: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for one in own:
        if function := one.function:
            spent_s = (one.seen_ns - one.waiting_ns if one.was_running else one.waiting_ns) / NS_PER_S
            times[function.name, function.file][not one.was_running] += spent_s
            lines[function.name, function.file][function.line] += one.seen_ns
    longest = sorted(times, key=lambda key: -sum(times[key]))[:_MOST_FUNCTIONS]
    return Profile(
        tuple(FunctionTime(Function(*key, lines[key].most_common(1)[0][0]), *times[key]) for key in longest),
        waiting_s=sum(one.waiting_ns for one in own) / NS_PER_S,
    )


def own_cpu_ns(
    root: SpanRecord, records: Sequence[SpanRecord], parents: Mapping[SpanRecord, SpanRecord]
) -> dict[SpanRecord, int]:
    """The process's CPU time while each span ran, less that of its children."""
    own_ns = {one: one.end_cpu_ns - one.start_cpu_ns for one in (root, *records) if one.end_cpu_ns}
    for record in records:
        if record.end_cpu_ns and (above := parents.get(record) or record.parent or root) in own_ns:
            consumer_ns = sum(end_ns - start_ns for start_ns, end_ns in record.pauses or ())
            own_ns[above] -= max(record.end_cpu_ns - record.start_cpu_ns - consumer_ns, 0)
    return {record: max(spent_ns, 0) for record, spent_ns in own_ns.items()}


def with_blocks(spans: list[Span], indexes: Mapping[SpanRecord, int]) -> list[Span]:
    """A block of its event loop cost a request nothing unless the request went on at the block's end."""
    holds = {index: record.holds for record, index in indexes.items() if record.holds}
    if not holds:
        return spans
    steps_ns = {
        at_ns
        for one in indexes
        for at_ns in (one.start_ns, one.end_ns, one.sent_ns, *(leg.end_ns for leg in one.legs))
    }
    costly = {
        block: any(delayed_from_ns(at_ns, [(block[0] + SHORTEST_BLOCK_NS, block[1])]) for at_ns in steps_ns)
        for block in {hold.block for found in holds.values() for hold in found}
    }
    children: dict[int | None, list[Span]] = defaultdict(list)
    for index, span in enumerate(spans):
        children[span.parent].append(span)
        if span.kind == "stage" and span.phase in ("admission", "transport") and span.parent in holds:
            holds[index] = holds[span.parent or 0]  # The engine's own stages went on regardless.
    changed = list(spans)
    for index, found in holds.items():
        below = merged(one for child in children[index] for one in active_intervals(child))
        own = without(active_intervals(spans[index]), below)
        lost_ns: Counter[Function | None] = Counter()
        for hold in found:
            lost_ns[hold.function] += overlap_ns([hold.interval], own) * costly[hold.block]
        if lost_ns.total():
            share = lost_ns.total() / sum(end_ns - start_ns for start_ns, end_ns in own)
            changed[index] = replace(spans[index], blocked=Blocked(share, lost_ns.most_common(1)[0][0]))
    return changed
