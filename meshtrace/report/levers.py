"""An agent's levers: its requests' own actions, summed and ranked."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import get_args

from meshtrace import units
from meshtrace.diagnosis import assess
from meshtrace.diagnosis.actions import FIXES, NOTHING_TO_FIX
from meshtrace.diagnosis.causes import CAUSES
from meshtrace.json_fields import Json
from meshtrace.records.codec import DecodeError
from meshtrace.records.journal import Line
from meshtrace.records.verdict import Action, ActionKind
from meshtrace.report.times import stamp

_KINDS = get_args(ActionKind)
_LEAST_REAL_SHARE = 0.05  # Of all the time. A smaller gain comes after the larger ones of any kind.
_HEALTHY_SHARE = 0.9  # Of all the time, in requests that have nothing to fix.
_COVERED_SHARE = 0.95  # Of the time of the requests that ask for a setting. The rest may be outliers.
_MOST_VALUES = 64
_LEAST_SHARE = 0.01  # Of all the time. A smaller gain is not worth a line.
_LEAST_UNESTIMATED_SHARE = 0.1  # Of all the time, in the requests that name an action with no estimate.
_MOST_ESTIMATED, _MOST_UNESTIMATED = 8, 3
_MOST_KINDS = 1000
_ONE_ID_FOR_MANY_TEXTS = ("get_evidence", "")


@dataclass(slots=True, eq=False)
class _Total:
    best: Action  # Of the request that gains most.
    requests: float = 0
    requests_s: float = 0
    saves_s: float = 0
    low_s: float = 0
    high_s: float = 0
    last_at: float = 0
    # By each value that is proposed, or else by each text: an action with it, and its requests' time.
    actions: dict[str | None, Action] = field(default_factory=dict)
    asking_s: dict[str | None, float] = field(default_factory=lambda: defaultdict(float))

    def note_value(self, action: Action, requests_s: float) -> None:
        value = action.setting.proposed if action.setting else action.text
        if action.kind and (value in self.actions or len(self.actions) < _MOST_VALUES):
            self.actions[value] = action
            self.asking_s[value] += requests_s

    def for_all(self) -> Action:
        """Each request proposes what it needed. This has the value that is enough for nearly all of them."""
        if not self.actions:
            return self.best
        commonest = max(self.asking_s, key=self.asking_s.__getitem__)
        if (change := self.actions[commonest].setting) is None:
            return self.actions[commonest]
        try:
            # Where the present value is not known, a number that differs by request is a capacity.
            direction = -1 if change.current and float(commonest or "") < float(change.current) else 1
            values = sorted(self.actions, key=lambda value: direction * float(value or ""))
        except ValueError:
            return self.actions[commonest]
        wanted_s = _COVERED_SHARE * sum(self.asking_s.values())
        covered = zip(values, accumulate(self.asking_s[value] for value in values), strict=True)
        return self.actions[next(value for value, covered_s in covered if covered_s >= wanted_s)]


class Levers:
    def __init__(self) -> None:
        self._totals: dict[tuple[object, ...], _Total] = {}

    def add(
        self, actions: Iterable[Action], duration_s: float, count: float = 1, scale: float = 1, at: float = 0
    ) -> None:
        """For `count` requests like this one, each `scale` times as long."""
        weight = count * scale
        for action in actions:
            text = action.text if action.id in _ONE_ID_FOR_MANY_TEXTS else ""
            key = (
                action.id,
                action.saves_s is None,
                text,
                action.setting and (action.setting.name, action.setting.current),
            )
            if (total := self._totals.get(key)) is None:
                if len(self._totals) >= _MOST_KINDS:
                    continue
                total = self._totals[key] = _Total(action)
            if action.kind and not total.best.kind:  # The journal began with an earlier release.
                total.best = action
            total.note_value(action, weight * duration_s)
            total.last_at = max(total.last_at, at)
            total.requests += count
            total.requests_s += weight * duration_s
            total.high_s += weight * (action.high_s or 0)
            if action.saves_s is not None:
                total.saves_s += weight * action.saves_s
                total.low_s += weight * (action.low_s or 0)
                if action.saves_s > (total.best.saves_s or 0) and (action.kind or not total.best.kind):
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

    def summary(self, count: int, total_s: float) -> Json:
        has_kinds = any(one.best.kind for one in self._totals.values())
        totals = sorted(self._totals.values(), key=lambda one: _rank(one, total_s, has_kinds=has_kinds))
        healthy = next((one for one in totals if one.best.id == NOTHING_TO_FIX.id), None)
        estimated = [one for one in totals if one.saves_s >= _LEAST_SHARE * total_s > 0][:_MOST_ESTIMATED]
        unestimated = [one for one in totals if one.best.saves_s is None and one is not healthy]
        # That something will not help is said of an agent only if its gain is bounded in every request.
        futile = [
            f"{one.best.text}: it saves at most {units.seconds(one.high_s / count)} of the mean request"
            for one in unestimated
            if one.best.high_s is not None and one.requests == count
        ]
        others = [
            one
            for one in unestimated
            if one.best.high_s is None
            # A call that a setting makes fail is over at once, so it has little of the time.
            and max(one.requests_s / (total_s or 1), one.requests / count * (one.best.kind in FIXES))
            >= _LEAST_UNESTIMATED_SHARE
            and all(one.best.id != other.best.id for other in estimated)
        ][:_MOST_UNESTIMATED]
        shown = [one for one in totals if one in estimated or one in others]
        has_a_fix = any(one.best.kind in FIXES and not _is_small(one, total_s) for one in shown)
        will_not_help = futile[0] if futile else None
        return {
            "levers": [
                _action(one, shown) | _gain(one, count, total_s) | {"will_not_help": will_not_help}
                for one in estimated
            ],
            "actions_without_estimate": [_action(one, shown) for one in others],
            "will_not_help": will_not_help,
            "healthy_requests": round(healthy.requests) if healthy else 0,
            "nothing_to_fix": bool(
                healthy and healthy.requests_s >= _HEALTHY_SHARE * total_s and not has_a_fix
            ),
        }


def _is_small(total: _Total, total_s: float) -> bool:
    if total.best.saves_s is None:  # A sacrifice of unknown worth, for a minority of the time.
        return total.best.kind in ("tradeoff", "hardware") and total.requests_s < total_s / 2
    return total.saves_s < _LEAST_REAL_SHARE * total_s


def _rank(total: _Total, total_s: float, *, has_kinds: bool) -> tuple[bool, float, float, float]:
    """By kind, and then by gain. Actions of an earlier release have no kind, so only their gain ranks."""
    kind = total.best.kind
    place: float = _KINDS.index(kind) if kind in _KINDS else len(_KINDS)
    if has_kinds and kind is None and total.best.saves_s is None and total.requests_s > total_s / 2:
        place = len(FIXES) - 0.5  # Until most of the time is explained, nobody should pay for a change.
    return has_kinds and _is_small(total, total_s), place, -total.saves_s, -total.requests_s


def _action(total: _Total, shown: list[_Total]) -> Json:
    action = total.for_all()
    return {
        "rank": shown.index(total) + 1,
        "id": action.id or None,
        "text": action.text,
        "kind": action.kind,
        "setting": action.setting and asdict(action.setting),
        "requests": round(total.requests),
        "last_needed_at": stamp(total.last_at or None),
    }


def _gain(total: _Total, count: int, total_s: float) -> Json:
    """The ranges are added, since an error of the model is much the same in every request."""
    return {
        "lever": total.for_all().text,
        "assuming": f"it is done for the {units.plural(round(total.requests), 'request')} that it shortens",
        "basis": total.best.basis,
        "saves_s": total.saves_s,
        "low_s": total.low_s,
        "high_s": total.high_s,
        "saves_each_s": total.saves_s / count,
        "low_each_s": total.low_s / count,
        "high_each_s": total.high_s / count,
        "share": total.saves_s / total_s,
    }
