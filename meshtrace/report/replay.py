"""Replays a request with some of its work made faster or slower. Another branch may then be the longest.

The journal has times, not dependencies. A span is taken to have waited for every sibling that had ended
before it began, so a gain is never overstated for work that ran in parallel.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from meshtrace.report import Entry

Span = dict[str, Any]
# Gives what a span's own time is multiplied by. It also gets the span's parent, and the tool that it is in.
Factor = Callable[[Span, "Span | None", "str | None"], float]


def spans_of(entry: Entry) -> list[Span]:
    """Where an entry has no spans, its phases stand for them, one after another."""
    if spans := entry.get("spans"):
        return list(spans)
    made: list[Span] = [{"name": entry.get("name"), "kind": "request", "phase": "other", "parent": None}]
    made[0] |= {"start_s": 0, "duration_s": entry["duration_s"]}
    start_s = 0.0
    for phase, spent_s in (entry.get("phases_s") or {}).items():
        made.append(
            {
                "name": phase,
                "kind": "marker",
                "phase": phase,
                "parent": 0,
                "start_s": start_s,
                "duration_s": spent_s,
            }
        )
        start_s += spent_s
    return made


def replay(entry: Entry, factor: Factor) -> float:
    spans = spans_of(entry)
    children: list[list[int]] = [[] for _ in spans]
    tools: list[str | None] = [None] * len(spans)
    for index, span in enumerate(spans[1:], 1):
        parent = span["parent"]
        if not 0 <= parent < index:
            raise ValueError("a span comes before its parent")
        tools[index] = span["name"] if span["kind"] == "tool" else tools[parent]
        if not span.get("unfinished"):  # Nothing waited for it.
            children[parent].append(index)

    lengths_s = [0.0] * len(spans)
    for index in reversed(range(len(spans))):  # Children come after their parents.
        span = spans[index]
        own = factor(span, spans[span["parent"]] if index else None, tools[index])
        if children[index]:
            below = [(spans[child], lengths_s[child]) for child in children[index]]
            if own != 1 and span.get("paused_s"):
                own += (1 - own) * _paused_share(span, [child for child, _ in below])
            lengths_s[index] = _with_children(span, own, below)
        else:
            paused_s = min(span.get("paused_s", 0), span["duration_s"])
            lengths_s[index] = (span["duration_s"] - paused_s) * own + paused_s
    return lengths_s[0]


def _paused_share(span: Span, children: list[Span]) -> float:
    """How much of the time between its children is its consumer's, which no change to it makes shorter."""
    between_s = _with_children(span, 1, [(child, 0) for child in children])
    paused_s = span["paused_s"] - sum(child.get("paused_s", 0) for child in children)
    return float(min(max(paused_s, 0) / between_s, 1)) if between_s > 0 else 0


def _with_children(span: Span, own: float, children: list[tuple[Span, float]]) -> float:
    origin_s, length_s = span["start_s"], span["duration_s"]
    events = []  # Each child's start and end, on the old clock.
    for number, (child, _) in enumerate(children):
        start_s = max(child["start_s"] - origin_s, 0)
        end_s = child["start_s"] + child["duration_s"] - origin_s
        if end_s <= length_s + 1e-6:  # One that outlived its parent did not hold it up.
            events.append((start_s, max(end_s, start_s), number))
    events.sort()
    by_end = sorted(events, key=lambda event: event[1])
    ends_s = [event[1] for event in by_end]

    new_ends_s: dict[int, float] = {}
    old_s = new_s = 0.0  # When the last child to have ended did so, on each clock.
    passed = 0
    for start_s, _, number in [*events, (length_s, length_s, -1)]:
        for _, end_s, earlier in by_end[passed : bisect_right(ends_s, start_s + 1e-6)]:
            if earlier not in new_ends_s:
                break
            old_s, new_s, passed = end_s, max(new_s, new_ends_s[earlier]), passed + 1
        new_start_s = new_s + max(start_s - old_s, 0) * own
        new_ends_s[number] = new_start_s + (children[number][1] if number >= 0 else 0)
    return new_ends_s[-1]
