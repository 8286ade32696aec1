"""Plants bottlenecks on real engines, and prints how often the verdict is right. It needs an idle machine."""

import argparse
import contextlib
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass

import meshtrace
from benchmarks.accuracy import subjects
from benchmarks.accuracy.limits import NotAllowedError
from benchmarks.accuracy.plants import ALL, HEALTHY, PLANTS
from meshtrace.cli import main as command
from meshtrace.hardware import calibration

_CONFIRMING_RATIO = 1.5  # Removing the cause must make the request this many times as fast.


@dataclass(frozen=True)
class Run:
    kind: str
    duration_s: float
    phase: str
    cause: str
    phase_right: bool
    cause_right: bool

    @property
    def confidently_wrong(self):
        return not self.cause_right and self.cause != "unknown"


def measure(plant, engine, planted, count):
    phase, causes = (plant.phase, plant.causes) if planted else HEALTHY
    runs = []
    with contextlib.closing(plant.works(engine, planted)) as works:
        next(works)()  # Not judged: it sets up what the later runs find in the engine's caches.
        for _ in range(count):
            work = next(works)
            started = time.monotonic()
            with meshtrace.request(plant.kind) as request:
                work()
            duration_s, found = time.monotonic() - started, request.diagnosis
            right = found.phase == phase
            kind = plant.kind if planted else "healthy"
            runs.append(
                Run(kind, duration_s, found.phase, found.cause, right, right and found.cause in causes)
            )
            if not runs[-1].cause_right:
                print(f"    miss ({kind}): {found.summary}: {found.detail}", file=sys.stderr)
    return runs


def print_matrix(runs):
    verdicts = list(dict.fromkeys((run.phase, run.cause) for run in runs))
    counts = Counter((run.kind, run.phase, run.cause) for run in runs)
    print(f"\n{'planted / verdict':20}", *(f"{number:>4}" for number in range(1, len(verdicts) + 1)))
    for kind in sorted(dict.fromkeys(run.kind for run in runs), key=lambda kind: kind == "healthy"):
        print(f"{kind:20}", *(f"{counts[(kind, *verdict)] or '.':>4}" for verdict in verdicts))
    print()
    for number, (phase, cause) in enumerate(verdicts, 1):
        print(f"{number:>4}  {phase}, {cause}")


def print_scores(title, runs):
    figures = ("phase_right", "cause_right", "confidently_wrong")
    phase, cause, wrong = (sum(getattr(run, figure) for run in runs) / len(runs) for figure in figures)
    scores = f"phase right {phase:.1%}, cause right {cause:.1%}, confident and wrong {wrong:.1%}"
    print(f"{title} (n={len(runs)}): {scores}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="of each plant; its control gets half as many")
    parser.add_argument("--engine", choices=ALL, action="append")
    parser.add_argument("--kind", choices=[plant.kind for plant in PLANTS], action="append")
    parser.add_argument("--journal")
    arguments = parser.parse_args()
    if not calibration.load().dram_bytes_per_s and command(["calibrate"]):
        return 1
    meshtrace.init(service_name="accuracy", console=False, journal=arguments.journal)

    runs, unconfirmed = [], 0
    for name in arguments.engine or ALL:
        with subjects.start(name) as engine:
            for plant in PLANTS:
                if name not in plant.engines or plant.kind not in (arguments.kind or [plant.kind]):
                    continue
                engine.ask()
                try:
                    planted = measure(plant, engine, True, arguments.runs)
                    control = measure(plant, engine, False, max(arguments.runs // 2, 1))
                except NotAllowedError as error:
                    print(f"{name:13} {plant.kind:19} left out: {error}")
                    continue
                slow_s, fast_s = (
                    statistics.median(run.duration_s for run in one) for one in (planted, control)
                )
                confirmed = slow_s >= _CONFIRMING_RATIO * fast_s
                unconfirmed += not confirmed
                right = sum(run.cause_right for run in planted)
                print(
                    f"{name:13} {plant.kind:19} {right:2}/{len(planted)} right; "
                    f"{slow_s:5.2f} s, and {fast_s:.2f} s with the cause removed",
                    "" if confirmed else "NOT CONFIRMED",
                    flush=True,
                )
                runs += planted + control

    print_matrix(runs)
    print()
    print_scores("Planted", [run for run in runs if run.kind != "healthy"])
    print_scores("Healthy", [run for run in runs if run.kind == "healthy"])
    print_scores("All", runs)
    print("Target: phase right 99%, cause right 95%, confident and wrong under 1%")
    return int(bool(unconfirmed))


if __name__ == "__main__":
    sys.exit(main())
