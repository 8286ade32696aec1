"""Runs one plant: as planted, with its cause removed, and after its first action."""

import contextlib
import itertools
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass

import meshtrace
from benchmarks.accuracy.plants import CONVERSATIONS, HEALTHY, RIVALS_CAUSES, Setup
from benchmarks.accuracy.rivals import AGENT, RivalProcess
from benchmarks.accuracy.subjects import Served
from benchmarks.accuracy.through_proxy import Proxies
from meshtrace.diagnosis.readings.observe import ENGINE_PHASES
from meshtrace.records.timeline import UNTRACED
from meshtrace.records.verdict import Diagnosis

_LEAST_SHARE_IN_A_MIXTURE = 0.05
_FUTILE_SHARE = 0.1
_conversations = itertools.cycle(range(CONVERSATIONS))


@dataclass(frozen=True)
class Run:
    duration_s: float
    diagnosis: Diagnosis
    verdicts: tuple[tuple[str, str], ...]
    mixture: bool
    names: str
    rival: str | None = None  # The subject that a verdict on other calls' work must have.

    @property
    def phase_right(self):
        return any(self.diagnosis.phase == phase for phase, _ in self.verdicts)

    @property
    def cause_right(self):
        seconds = Counter()
        for part in self.diagnosis.breakdown:
            seconds[part.cause] += part.seconds
        shown = all(
            seconds[cause] >= _LEAST_SHARE_IN_A_MIXTURE * self.duration_s for _, cause in self.verdicts
        )
        named = any(self.names in text for text in (self.diagnosis.detail, *self.diagnosis.warnings))
        verdict = self.diagnosis.phase, self.diagnosis.cause
        if self.rival and self.diagnosis.cause in RIVALS_CAUSES:
            named &= self.diagnosis.subject == self.rival
        return verdict in self.verdicts and named and (shown or not self.mixture)

    @property
    def blames_the_engine(self):
        return self.diagnosis.phase in ENGINE_PHASES and self.diagnosis.cause != "event_loop_blocked"

    @property
    def confidently_wrong(self):
        return self.diagnosis.cause != "unknown" and not self.cause_right


@dataclass(frozen=True)
class Advice:
    action: str
    promised_s: float
    low_s: float
    high_s: float
    gained_s: float

    @property
    def in_range(self):
        return self.low_s <= self.gained_s <= self.high_s

    @property
    def error(self):
        return abs(self.promised_s / self.gained_s - 1) if self.gained_s > 0 else float("inf")


@dataclass(frozen=True)
class Trial:
    engine: str
    planted: list[Run]
    control: list[Run]
    advice: Advice | str  # Or why there is none to check.
    futile_was_true: bool | None  # None where nothing was said not to help.
    rivals: str = ""  # "traced" or "untraced", where they are in another process.


def median_s(runs):
    return statistics.median(run.duration_s for run in runs)


def run_trial(plant, engine, size, count, *, take_advice=True):
    """The control comes first: a service is usually healthy before it is not."""
    few = max(count // 2, 1)
    control = _measure(plant, engine, Setup(size, control=True), few)
    setup = Setup(size)
    planted = _measure(plant, engine, setup, count)
    if not take_advice:
        return Trial(engine.name, planted, control, "its action was not tried", None)

    def gain_s(action):
        return median_s(planted) - median_s(_measure(plant, engine, Setup(size, taken=action), few))

    futile_was_true = None
    if "faster_engine" in setup.offered and any(_action(run, "faster_engine") for run in planted):
        futile_was_true = gain_s("faster_engine") < _FUTILE_SHARE * median_s(planted)
    firsts = Counter(_kind(run.diagnosis.actions[0]) for run in planted if run.diagnosis.actions)
    first = max(firsts, key=firsts.get, default="no action")
    promises = [one for run in planted if (one := _action(run, first)) and one.saves_s is not None]
    if not promises:
        advice = f"{first} has no estimate"
    elif first not in setup.offered:
        advice = f"{first} cannot be applied here"
    else:
        figures = (
            statistics.median(getattr(one, key) for one in promises) for key in ("saves_s", "low_s", "high_s")
        )
        advice = Advice(first, *figures, gain_s(first))
    return Trial(engine.name, planted, control, advice, futile_was_true)


def _action(run, name):
    return next((action for action in run.diagnosis.actions if _kind(action) == name), None)


def _kind(action):
    return action.id.partition(":")[0]


def _measure(plant, engine, setup, count):
    judged = setup.taken is None and (not setup.control or plant.healthy_control)
    verdicts, runs = HEALTHY if setup.control else plant.verdicts, []
    variant = setup.taken or ("control" if setup.control else "planted")
    name = f"{plant.kind} on {engine.name}, size {setup.size:.2g}, {variant}"
    process = RivalProcess.current
    rival = UNTRACED if process and not process.is_traced else AGENT
    with contextlib.closing(plant.works(engine, setup)) as works:
        next(works)()  # Not judged: it sets up what the later runs find in the engine's caches.
        for _ in range(count):
            work = next(works)
            session = {}
            if Served.conversation is not None:
                Served.conversation = next(_conversations)
                session = {"session": f"conversation {Served.conversation}"}
            started = time.monotonic()
            with (Proxies.current or meshtrace).request(name, **session) as request:
                work()
            duration_s, planted = time.monotonic() - started, not setup.control
            run = Run(
                duration_s,
                request.diagnosis,
                verdicts,
                plant.mixture and planted,
                plant.names * planted,
                rival if plant.has_rivals and planted and not Proxies.current else None,
            )
            runs.append(run)
            if judged and not run.cause_right:
                parts = ", ".join(f"{one.cause} {one.seconds:.2f}" for one in run.diagnosis.breakdown[:4])
                print(
                    f"    miss ({name}): {run.diagnosis.summary} ({run.diagnosis.subject}): {parts}",
                    file=sys.stderr,
                )
    return runs
