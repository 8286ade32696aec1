"""llama-server's /slots page. It is on by default, and shows every caller's calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from meshtrace.calls.untraced import PromptCount
from meshtrace.json_fields import Json, child, children, count, parse_value


class Slot(NamedTuple):
    task: int | None  # Its newest call, which may have ended.
    is_busy: bool
    has_decoded: bool


def parse_slots(page: str) -> tuple[Slot, ...] | None:
    listed = parse_value(page.encode())
    if not (isinstance(listed, list) and listed and all(map(_is_a_slot, listed))):
        return None
    return tuple(Slot(count(one, "id_task"), one["is_processing"], _has_decoded(one)) for one in listed)


def prompts_between(before: Sequence[Slot] | None, after: Sequence[Slot]) -> PromptCount:
    """The fewest calls whose prompts were evaluated between two readings, or before the first."""
    if before is None or len(before) != len(after):
        # Tasks are numbered in order, so those after the oldest that still runs began while it ran.
        oldest = min(
            (slot.task for slot in after if slot.is_busy and slot.task is not None), default=math.inf
        )
        return PromptCount(sum(slot.task is not None and slot.task >= oldest for slot in after), 0)
    begun = continued = 0
    for old, new in zip(before, after, strict=True):
        if new.task not in (old.task, None):
            begun += 1
        elif old.is_busy and not old.has_decoded:
            continued += 1
    return PromptCount(begun, continued)


def _is_a_slot(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("is_processing"), bool)


def _has_decoded(slot: Json) -> bool:
    """Older versions give one object, and newer ones a list of them."""
    return any(count(one, "n_decoded") for one in (*children(slot, "next_token"), child(slot, "next_token")))
