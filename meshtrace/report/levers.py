"""An agent's levers: its requests' own actions, summed and ranked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from meshtrace import units
from meshtrace.diagnosis import assess
from meshtrace.diagnosis.causes import CAUSES
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Line
from meshtrace.records.verdict import Action

_LEAST_SHARE = 0.01  # Of all the time. A smaller gain is not worth a line.
_LEAST_UNESTIMATED_SHARE = 0.1  # Of all the time, in the requests that name an action with no estimate.
_MOST_ESTIMATED, _MOST_UNESTIMATED = 8, 3
_MOST_KINDS = 1000
_ONE_ID_FOR_MANY_TEXTS = ("get_evidence", "")


@dataclass(slots=True)
class _Total:
    best: Action  # Of the request that gains most, since a few texts hold a figure.
    requests: float = 0
    requests_s: float = 0
    saves_s: float = 0
    low_s: float = 0
    high_s: float = 0


class Levers:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, bool, str], _Total] = {}

    def add(self, actions: Iterable[Action], duration_s: float, weight: float = 1) -> None:
        """`weight` is the number of requests that this one stands for."""
        for action in actions:
            key = (
                action.id,
                action.saves_s is None,
                action.text if action.id in _ONE_ID_FOR_MANY_TEXTS else "",
            )
            if (total := self._totals.get(key)) is None:
                if len(self._totals) >= _MOST_KINDS:
                    continue
                total = self._totals[key] = _Total(action)
            total.requests += weight
            total.requests_s += weight * duration_s
            total.high_s += weight * (action.high_s or 0)
            if action.saves_s is not None:
                total.saves_s += weight * action.saves_s
                total.low_s += weight * (action.low_s or 0)
                if action.saves_s > (total.best.saves_s or 0):
                    total.best = action

    def add_older(self, sample: Sequence[Line], count: int) -> None:
        """Lines of the first release have no actions, so these are worked out from a sample of them.

        Such a line lacks most of the hardware's conditions. Where its cause is not found again, that cause's
        general advice is given, with no estimate.
        """
        for line in sample:
            with contextlib.suppress(DecodeError, ArithmeticError):  # Damaged spans, or impossible figures.
                stored = line.entry().assessment
                again = assess(stored.timeline, stored.runs, stored.critical_ns).diagnosis
                actions = [one for one in again.actions if one.saves_s is not None]
                if again.cause != stored.diagnosis.cause and (cause := CAUSES.get(stored.diagnosis.cause)):
                    actions.append(Action("", cause.advice.removesuffix(".")))
                self.add(actions, line.header.duration_s, count / len(sample))

    def texts(self) -> dict[str, str]:
        return {total.best.id: total.best.text for total in self._totals.values() if total.best.id}

    def summary(self, count: int, total_s: float) -> dict[str, Any]:
        totals = sorted(self._totals.values(), key=lambda one: (-one.saves_s, -one.requests_s))
        estimated = [one for one in totals if one.saves_s >= _LEAST_SHARE * total_s > 0][:_MOST_ESTIMATED]
        unestimated = [one for one in totals if one.best.saves_s is None]
        # That something will not help is said of an agent only if its gain is bounded in every request.
        futile = [
            f"{one.best.text}: it saves at most {units.seconds(one.high_s / count)} of the mean request"
            for one in unestimated
            if one.best.high_s is not None and one.requests == count
        ]
        others = [
            {"id": one.best.id or None, "text": one.best.text, "requests": round(one.requests)}
            for one in unestimated
            if one.best.high_s is None
            and one.requests_s >= _LEAST_UNESTIMATED_SHARE * total_s
            and all(one.best.id != other.best.id for other in estimated)
        ]
        will_not_help = futile[0] if futile else None
        return {
            "levers": [_lever(one, count, total_s) | {"will_not_help": will_not_help} for one in estimated],
            "actions_without_estimate": others[:_MOST_UNESTIMATED],
            "will_not_help": will_not_help,
        }


def _lever(total: _Total, count: int, total_s: float) -> dict[str, Any]:
    """The ranges are added, since an error of the model is much the same in every request."""
    return {
        "id": total.best.id,
        "lever": total.best.text,
        "assuming": f"it is done for the {units.plural(round(total.requests), 'request')} that it shortens",
        "basis": total.best.basis,
        "requests": round(total.requests),
        "saves_s": total.saves_s,
        "low_s": total.low_s,
        "high_s": total.high_s,
        "saves_each_s": total.saves_s / count,
        "low_each_s": total.low_s / count,
        "high_each_s": total.high_s / count,
        "share": total.saves_s / total_s,
    }
