"""Tries the settings that an engine's own verdicts propose, and proves the gain in interleaved runs."""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from meshtrace.bench.engine_process import StartError
from meshtrace.bench.replay import Played
from meshtrace.engines.launch import Launch
from meshtrace.errors import InputError
from meshtrace.records.model import SettingChange
from meshtrace.records.verdict import ActionKind

_LEAST_GAIN = 0.05  # Two runs of one configuration differ by about this much.
_MOST_TRIES_OF_A_SETTING = 2
# By the number of pairs of runs: Student's t, for an interval of 95%.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36}
# A gain this large stands out from the noise of a shared machine in so few pairs.
_LARGE_GAIN, _PAIRS_FOR_A_LARGE_GAIN = 0.35, 4


@dataclass(frozen=True)
class Trial:
    change: SettingChange
    result: str
    mean_s: float | None = None
    kept: bool = False


@dataclass(frozen=True)
class Gain:
    """The share by which the mean latency fell, with its 95% interval."""

    share: float
    low: float
    high: float
    before_s: float
    after_s: float
    pairs: int


@dataclass
class Tuning:
    """Its fields hold what is known so far, also when it is interrupted."""

    original: Launch
    measure: Callable[[Launch, int], Played]  # Starts the engine, and replays the text of that seed.
    kinds: Collection[ActionKind]
    budget_s: float
    on_trial: Callable[[Trial], None] = lambda _: None
    trials: list[Trial] = field(default_factory=list)
    gain: Gain | None = None
    first: Played | None = None
    failures: tuple[int, int] = (0, 0)  # In the proof, without the changes and with them.
    always_fails_less: bool = False  # In every pair of the proof. One crash of the original proves nothing.
    proof_error: str | None = None
    ran_out_of_time: bool = False

    @property
    def is_better(self) -> bool:
        if self.gain is None:
            return self.always_fails_less
        return self.gain.low > 0 and self.gain.share >= _LEAST_GAIN

    @property
    def best(self) -> Launch:
        launch = self.original
        for trial in self.trials:
            launch = launch.changed(trial.change) if trial.kept else launch
        return launch

    def run(self) -> None:
        """Raises StartError where the user's own command does not start."""
        deadline_s = time.monotonic() + self.budget_s
        self.first, original_s = self._timed(self.original, 0)
        best, best_s = self.first, original_s
        while change := next(self._untried(best), None):
            # Time is kept for the proof, without which no gain may be claimed.
            if time.monotonic() + best_s + min(_T) * (original_s + best_s) > deadline_s:
                self.ran_out_of_time = True
                break
            try:
                played, took_s = self._timed(self.best.changed(change), 0)
                trial = _judged(change, played, best)
            except (StartError, InputError) as error:
                trial = Trial(change, f"it did not run: {error}")
            self.trials.append(trial)
            self.on_trial(trial)
            if trial.kept:
                best, best_s = played, took_s
        if best is not self.first:
            pairs = int((deadline_s - time.monotonic()) / (original_s + best_s))
            # It is settled beforehand: stopping once the gain looks clear would overstate it.
            is_large = (best.mean_s or 0) <= (1 - _LARGE_GAIN) * (self.first.mean_s or math.inf)
            try:
                self._prove(min(max(pairs, min(_T)), _PAIRS_FOR_A_LARGE_GAIN if is_large else max(_T)))
            except (StartError, InputError) as error:
                self.proof_error = str(error)

    def _timed(self, launch: Launch, seed: int) -> tuple[Played, float]:
        began_s = time.monotonic()
        return self.measure(launch, seed), time.monotonic() - began_s

    def _untried(self, played: Played) -> Iterator[SettingChange]:
        """The largest expected saving first."""
        saved_s: dict[SettingChange, float] = {}
        for one in played.finished:
            for action in one.assessment.diagnosis.actions if one.assessment else ():
                if action.setting and not action.setting.set_in and action.kind in self.kinds:
                    saved_s[action.setting] = saved_s.get(action.setting, 0) + (action.saves_s or 0)
        tried = {(trial.change.name, trial.change.proposed) for trial in self.trials}
        tries = Counter(name for name, _ in tried)
        for change in sorted(saved_s, key=lambda one: -saved_s[one]):
            if (change.name, change.proposed) not in tried and tries[change.name] < _MOST_TRIES_OF_A_SETTING:
                yield change

    def _prove(self, pairs: int) -> None:
        """On new runs, since those that chose the settings may have been lucky. The order alternates."""
        before: list[Played] = []
        after: list[Played] = []
        for seed in range(1, pairs + 1):
            sides = [(self.original, before), (self.best, after)]
            for launch, runs in sides if seed % 2 else reversed(sides):
                runs.append(self.measure(launch, seed))
        self.failures = sum(one.errors.total() for one in before), sum(one.errors.total() for one in after)
        self.always_fails_less = all(
            new.errors.total() < old.errors.total() for old, new in zip(before, after, strict=True)
        )
        before_s, after_s = ([one.mean_s for one in runs if one.mean_s] for runs in (before, after))
        # Where other requests succeeded, the means are of different work.
        if self.failures[0] == self.failures[1] and len(before_s) == len(after_s) == pairs:
            logs = [math.log(new / old) for old, new in zip(before_s, after_s, strict=True)]
            middle, margin = statistics.mean(logs), _T[pairs] * statistics.stdev(logs) / math.sqrt(pairs)
            share, low, high = (1 - math.exp(log) for log in (middle, middle + margin, middle - margin))
            self.gain = Gain(share, low, high, statistics.mean(before_s), statistics.mean(after_s), pairs)


def _judged(change: SettingChange, played: Played, best: Played) -> Trial:
    failed, failed_before = played.errors.total(), best.errors.total()
    latency_s = played.mean_s
    if failed != failed_before:
        result = f"{failed} requests failed, and {failed_before} before"
        return Trial(change, result, latency_s, kept=failed < failed_before)
    if not (latency_s and best.mean_s) or (gain := 1 - latency_s / best.mean_s) < _LEAST_GAIN:
        return Trial(change, "no gain", latency_s)
    return Trial(change, f"{gain:.0%} less latency", latency_s, kept=True)
