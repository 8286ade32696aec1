"""Plants bottlenecks on real engines. Prints how often the verdict is right, and the first action comes true.

It needs an idle machine.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace

import meshtrace
from benchmarks.accuracy import app_plants, subjects  # noqa: F401 (it adds its plants)
from benchmarks.accuracy.limits import NotAllowedError
from benchmarks.accuracy.plants import PLANTS
from benchmarks.accuracy.rivals import RivalProcess
from benchmarks.accuracy.through_proxy import Proxies
from benchmarks.accuracy.trials import Advice, median_s, run_trial
from meshtrace.cli import main as command
from meshtrace.hardware import calibration
from tests.support.analysers import analysers
from tests.support.scrapes import until

_CONFIRMING_RATIO = 1.25  # Removing the cause must make the request this many times as fast.


def print_trial(name, plant, size, trial):
    slow_s, fast_s, advice = median_s(trial.planted), median_s(trial.control), trial.advice
    if isinstance(advice, Advice):
        promise = f"{advice.promised_s:.2f} s ({advice.low_s:.2f} to {advice.high_s:.2f})"
        miss = "" if advice.in_range else " OUT OF RANGE"
        advice = f"{advice.action} promised {promise}, gave {advice.gained_s:.2f}{miss}"
    right = sum(run.cause_right for run in trial.planted)
    print(
        f"{name:14} {plant.kind:24} {'full' if size == 1 else 'third':5} {trial.rivals:8} "
        f"{right:2}/{len(trial.planted)} right; "
        f"{slow_s:5.2f} s, {fast_s:.2f} without{'' if confirmed(trial) else ' NOT CONFIRMED'}; {advice}",
        flush=True,
    )


def confirmed(trial):
    return median_s(trial.planted) >= _CONFIRMING_RATIO * median_s(trial.control)


def print_scores(title, runs):
    figures = ("phase_right", "cause_right", "confidently_wrong")
    phase, cause, wrong = (sum(getattr(run, figure) for run in runs) / len(runs) for figure in figures)
    scores = f"phase right {phase:.1%}, cause right {cause:.1%}, confident and wrong {wrong:.1%}"
    print(f"{title:34} n={len(runs):<4} {scores}")


def print_verdicts(trials):
    groups = defaultdict(list)
    for plant, size, trial in trials:
        one_cause = len({cause for _, cause in plant.verdicts}) == 1
        kind = "Mixtures" if plant.mixture else "Healthy, either of two causes"
        title = f"One cause, {'full' if size == 1 else 'a third of the'} size" if one_cause else kind
        if trial.rivals:
            title = f"Rivals in another process, {trial.rivals}"
        groups["The app's side" if plant.app_side else title] += trial.planted
        groups["Healthy, either of two causes"] += trial.control if plant.healthy_control else []
    print()
    for title in sorted(groups):
        if groups[title]:
            print_scores(title, groups[title])
    if not Proxies.current:
        served = (
            trial for plant, _, trial in trials if plant.is_the_engine_s and trial.engine != "transformers"
        )
        if planted := [run for trial in served for run in trial.planted]:
            print_scores("The plants that --proxy runs", planted)
    elif planted := [run for *_, trial in trials for run in trial.planted]:
        print_scores("The plants, without their controls", planted)
    if every := [run for runs in groups.values() for run in runs]:
        print_scores("All", every)
    if ours := groups.get("The app's side"):
        print(f"Of the app's side, blamed on the engine: {sum(run.blames_the_engine for run in ours)}")
    print("Target: cause right 95%, confident and wrong under 1%\n")


def print_advice(trials):
    checked = [trial.advice for *_, trial in trials if isinstance(trial.advice, Advice)]
    if checked:
        in_range = sum(advice.in_range for advice in checked) / len(checked)
        error = statistics.median(advice.error for advice in checked)
        print(f"First actions (n={len(checked)}): gain in its range {in_range:.0%}, median error {error:.1%}")
    for reason, count in Counter(
        trial.advice for *_, trial in trials if isinstance(trial.advice, str)
    ).items():
        print(f"  not checked in {count}: {reason}")
    futile = [trial.futile_was_true for *_, trial in trials if trial.futile_was_true is not None]
    print(f'"Will not help" was true in {sum(futile)} of the {len(futile)} plants that test it')
    print('Target: in range 80%, median error under 15%, no false "will not help"')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=6, help="of each plant; control and action get half as many"
    )
    parser.add_argument("--engine", choices=subjects.ENGINES, action="append")
    parser.add_argument("--kind", action="append", help="the start of a plant's name")
    parser.add_argument("--size", choices=("full", "third"), action="append")
    parser.add_argument("--journal")
    parser.add_argument("--proxy", action="store_true", help="the engine's plants, through `meshtrace proxy`")
    parser.add_argument(
        "--many",
        action="store_true",
        help="the engine's plants at full size, in 12 conversations, with rivals in another process",
    )
    parser.add_argument("--rivals", choices=("traced", "untraced"), action="append", help="with --many")
    arguments = parser.parse_args()
    if arguments.many and arguments.proxy:
        parser.error("--many and --proxy cannot be combined")
    if not calibration.load().dram_bytes_per_s and command(["calibrate"]):
        return 1
    sizes = [
        1 if size == "full" else 1 / 3 for size in arguments.size or ("full", "third")[: 2 - arguments.many]
    ]
    with tempfile.TemporaryDirectory() as cache:  # With the calibration, and with no baseline of another run.
        measured, os.environ["XDG_CACHE_HOME"] = calibration.path(), cache
        calibration.path().parent.mkdir()
        shutil.copy(measured, calibration.path())
        settings = {"service_name": "accuracy", "console": False, "journal": arguments.journal}
        if not arguments.proxy:
            meshtrace.init(**settings)
        with Proxies(cache) as proxies, contextlib.ExitStack() as stack:
            subjects.Served.conversation = 0 if arguments.many else None
            processes = {}
            for kind in arguments.rivals or ("traced", "untraced") if arguments.many else ():
                processes[kind] = RivalProcess(settings if kind == "traced" else None)
                stack.callback(processes[kind].close)
            Proxies.current = proxies if arguments.proxy else None
            names = arguments.engine or subjects.ENGINES
            trials = [one for name in names for one in run_on(name, arguments, sizes, processes)]
        meshtrace.shutdown()
        until(lambda: not analysers())  # A proxy's outlives it, and saves its baselines in this folder.
    # A plant that slowed nothing has no known cause to score. Its advice was still given, and counts.
    print_verdicts([one for one in trials if confirmed(one[2])])
    print_advice(trials)
    unconfirmed = sum(not confirmed(trial) for *_, trial in trials)
    print(f"Verdicts left out as not confirmed: {unconfirmed} of {len(trials)} plants")
    return 0


def run_on(name, arguments, sizes, processes):
    plants = [
        one for one in PLANTS if name in one.engines and one.kind.startswith(tuple(arguments.kind or [""]))
    ]
    if arguments.many and not arguments.kind:
        plants = [one for one in plants if not one.own_server]
    if arguments.proxy or arguments.many:
        plants = [one for one in plants if one.is_the_engine_s and name != "transformers"]
    if not plants:
        return
    with subjects.start(name) as engine:
        cases = [
            (plant, size, rivals)
            for plant in plants
            for size in sizes
            if size == 1 or plant.small_too
            for rivals in (processes if processes and plant.has_rivals else [""])
        ]
        for plant, size, rivals in cases:
            engine.ask()
            RivalProcess.current = processes.get(rivals)
            try:
                trial = run_trial(plant, engine, size, arguments.runs, take_advice=not arguments.many)
                trial = replace(trial, rivals=rivals)
            except NotAllowedError as error:
                print(f"{name:14} {plant.kind:18} left out: {error}")
                continue
            print_trial(name, plant, size, trial)
            yield plant, size, trial


if __name__ == "__main__":
    sys.exit(main())
