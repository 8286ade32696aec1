"""Misconfigure, ask, apply, measure: how much of the lost time does the first action's setting bring back?

It needs an idle machine.
"""

import argparse
import contextlib
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import meshtrace
from benchmarks.advice import cases, servers, workloads
from meshtrace.cli import main as command
from meshtrace.diagnosis.actions import FIXES
from meshtrace.engines.launch import Launch
from meshtrace.hardware import calibration
from meshtrace.records.verdict import Diagnosis
from tests.support.analysers import analysers
from tests.support.scrapes import until

_CONFIRMING_RATIO = 1.25  # A setting that slows the request by less is no misconfiguration on this host.
_ENOUGH_BACK = 0.8
_LONGEST_S = 8  # No further run begins after so long.
# A shared machine's speed drifts by up to twice, which would hide a slowdown below this ratio.
_CLEAR_RATIO, _ROUNDS = 4, 3


class Measured(NamedTuple):
    launch: Launch
    seconds: float  # The median.
    diagnoses: list[Diagnosis]

    def typical(self):
        """The verdict of the request that took the median time."""
        ordered = sorted(self.diagnoses, key=lambda one: sum(part.seconds for part in one.breakdown))
        return ordered[len(ordered) // 2]

    def already_set(self):
        changes = (action.setting for one in self.diagnoses for action in one.actions if action.setting)
        return [
            one
            for one in changes
            if one.current == one.proposed or _same(self.launch.changed(one), self.launch)
        ]


class Bench:
    def __init__(self, runs, journal):
        self._runs, self._journal = runs, journal
        self._calibration = calibration.path()
        self.everything = []

    def measure(self, engine, launch, names):
        """By workload, on one start of the engine."""
        with servers.started(engine, launch) as client:
            client.chat([{"role": "user", "content": "Hi"}], 1)
            found = {name: self._run(launch, getattr(workloads, name), client) for name in names}
        self.everything += found.values()
        return found

    def _run(self, launch, workload, client):
        durations_s, diagnoses = [], []
        with self._new_analyser(), contextlib.closing(workload(client)) as works:
            with meshtrace.request("first contact"):  # It finds the engine.
                client.chat([{"role": "user", "content": "Hi"}], 1)
            meshtrace.flush()
            for work in itertools.islice(works, self._runs):
                started = time.monotonic()
                with meshtrace.request(workloads.AGENT) as request:
                    work()
                durations_s.append(time.monotonic() - started)
                diagnoses.append(request.diagnosis)
                if sum(durations_s) > _LONGEST_S:
                    break
        return Measured(launch, statistics.median(durations_s), diagnoses)

    @contextlib.contextmanager
    def _new_analyser(self):
        """With the calibration and no baseline, so that it has never seen the engine healthy."""
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
            calibration.path().parent.mkdir()
            shutil.copy(self._calibration, calibration.path())
            meshtrace.init(service_name="advice", console=False, journal=self._journal)
            try:
                yield
            finally:
                meshtrace.shutdown()
                until(lambda: not analysers())


def _same(first, second):
    return replace(first, command=sorted(first.command)) == replace(second, command=sorted(second.command))


def _with(launch, settings):
    for name, value in settings:
        launch = launch.with_setting(name, None if value is None else str(value))
    return launch


def run_engine(bench, engine, chosen, controls):
    """Yields each case with the share of the lost time that came back, or None if none was lost."""
    wanted = defaultdict(dict, {(): dict.fromkeys(cases.EVERYDAY)} if controls is not None else {})
    for case in chosen:
        wanted[tuple((case.beside or {}).items())][case.workload] = None
    for beside, names in wanted.items():
        healthy = bench.measure(engine, _with(servers.healthy(engine), beside), names)
        for name, found in healthy.items():
            fixes = [action.text for one in found.diagnoses for action in one.actions if action.kind in FIXES]
            print(
                f"{engine}, healthy, {name}: {found.seconds:.2f} s; {'; '.join(set(fixes)) or 'no fix'}",
                flush=True,
            )
            if controls is not None:
                controls += found.diagnoses
        for case in chosen:
            if tuple((case.beside or {}).items()) == beside:
                yield case, run_case(bench, case, healthy[case.workload])


def run_case(bench, case, healthy):
    def measure(launch):
        return bench.measure(case.engine, launch, [case.workload])[case.workload]

    slow = measure(_with(healthy.launch, case.wrong.items()))
    action, fixed = next(iter(slow.typical().actions), None), slow
    if action and action.setting:
        fixed = measure(slow.launch.changed(action.setting))
    measured = [healthy], [slow], [fixed]
    # vLLM takes a minute to start.
    is_repeated = (
        fixed is not slow and case.engine != "vllm" and slow.seconds < _CLEAR_RATIO * healthy.seconds
    )
    for _ in range(_ROUNDS - 1 if is_repeated else 0):
        for runs in measured:
            runs.append(measure(runs[0].launch))
    healthy_s, slow_s, fixed_s = (statistics.median(one.seconds for one in runs) for runs in measured)
    back = (slow_s - fixed_s) / (slow_s - healthy_s) if slow_s >= _CONFIRMING_RATIO * healthy_s else None
    promised = f", promised {action.saves_s:.2f} s" if action and action.saves_s else ""
    print(
        f"{case.name}: {healthy_s:.2f} s healthy, {slow_s:.2f} wrong, {fixed_s:.2f} after; "
        f"{'NOT CONFIRMED' if back is None else f'{back:.0%} back' + ' MISS' * (back < _ENOUGH_BACK)}\n"
        f"    {slow.typical().cause}: {action.text if action else 'no action'}{promised}",
        flush=True,
    )
    return back


def print_scores(bench, results, controls):
    print()
    for title, group in (
        ("Known", cases.KNOWN),
        ("Unseen", cases.UNSEEN),
        ("All", [*cases.KNOWN, *cases.UNSEEN]),
    ):
        if shares := [back for case, back in results if case in group and back is not None]:
            enough = sum(back >= _ENOUGH_BACK for back in shares)
            print(f"{title}: 80% or more came back in {enough} of {len(shares)} (target: 90%)")
    print(f"Left out, since they slowed nothing here: {sum(back is None for _, back in results)}")
    if controls:
        quiet = sum(not any(action.kind in FIXES for action in one.actions) for one in controls)
        print(f"Healthy requests with no setting or code action: {quiet} of {len(controls)} (target: 95%)")
    repeated = [change for run in bench.everything for change in run.already_set()]
    print(f"Proposed, though already set: {repeated or 'none'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of cases' names, such as ollama or threads")
    parser.add_argument(
        "--unseen", action="store_true", help="only the cases that were written after the rules"
    )
    parser.add_argument("--runs", type=int, default=3, help="requests in each measurement")
    parser.add_argument("--journal")
    arguments = parser.parse_args()
    chosen = [
        case
        for case in (cases.UNSEEN if arguments.unseen else [*cases.KNOWN, *cases.UNSEEN])
        if any(name in case.name for name in arguments.names or [""])
    ]
    if not chosen:
        parser.error("no case has such a name")
    if not calibration.load().dram_bytes_per_s and command(["calibrate"]):
        return 1
    bench, results = Bench(arguments.runs, arguments.journal), []
    controls = None if arguments.names or arguments.unseen else []
    for engine in dict.fromkeys(case.engine for case in chosen):
        results += run_engine(bench, engine, [case for case in chosen if case.engine == engine], controls)
    print_scores(bench, results, controls)
    return 0


if __name__ == "__main__":
    sys.exit(main())
