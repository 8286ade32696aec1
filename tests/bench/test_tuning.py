import random
import signal
import sys
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from meshtrace.bench import engine_process
from meshtrace.bench.replay import Played
from meshtrace.bench.tuning import Tuning
from meshtrace.cli import tune
from meshtrace.engines.launch import Launch
from meshtrace.records.model import SettingChange
from meshtrace.records.verdict import Action
from tests.support.traced import ROOT

ORIGINAL = Launch(("llama-server",))
JOURNAL = ROOT / "tests" / "released" / "6ceba5b" / "journal.jsonl"


def machine(effects, noise=0.02, seed=1, kind="setting"):
    """Its verdicts propose each flag that is not set. An effect is a factor, "crash" or "fail"."""
    draw, launches = random.Random(seed), []

    def measure(launch, _):
        launches.append(launch)
        given = [effect for flag, effect in effects.items() if flag in launch.command]
        if "crash" in given:
            raise engine_process.StartError("it ended with status 1 before it listened")
        mean_s = draw.gauss(1, noise)
        for effect in given:
            mean_s *= 0.1 if effect == "fail" else effect
        changes = [SettingChange(flag, None, "") for flag in effects if flag not in launch.command]
        actions = [Action("", "", 1, kind=kind, setting=change) for change in changes]
        request = SimpleNamespace(assessment=SimpleNamespace(diagnosis=SimpleNamespace(actions=actions)))
        return SimpleNamespace(
            mean_s=mean_s, finished=[request], errors=Counter(["500"] * given.count("fail"))
        )

    return measure, launches


def tuned(measure, kinds=("setting",), budget_s=3600):
    tuning = Tuning(ORIGINAL, measure, kinds, budget_s)
    tuning.run()
    return tuning


def test_it_keeps_what_gains_and_passes_over_what_crashes_fails_or_does_nothing():
    measure, launches = machine({"--a": "crash", "--b": 0.5, "--c": "fail", "--d": 1, "--e": 0.6})
    tuning = tuned(measure)
    assert str(tuning.best) == "llama-server --b --e" and tuning.is_better
    assert tuning.gain.low < 0.7 < tuning.gain.high
    assert "did not run" in tuning.trials[0].result and "1 requests failed" in tuning.trials[2].result
    assert [launch == ORIGINAL for launch in launches[-8:]] == [True, False, False, True] * 2


def test_a_small_gain_is_given_more_runs_to_show():
    tunings = [tuned(machine({"--a": 0.8}, 0.08, seed)[0]) for seed in range(100)]
    assert sum(one.is_better for one in tunings) >= 80


def test_noise_is_seldom_taken_for_a_gain():
    claims = [tuned(machine({"--a": 1, "--b": 1}, 0.1, seed)[0]).is_better for seed in range(200)]
    assert sum(claims) <= 10


@pytest.mark.parametrize("mishap", ["dies", "does not start"])
def test_one_mishap_of_the_original_in_the_proof_is_no_gain(mishap):
    measure, launches = machine({"--a": 0.5})

    def unlucky(launch, seed):
        played = measure(launch, seed)
        if len(launches) == 3 and mishap == "dies":
            played.errors["the reply was cut off"] += 5
        elif len(launches) == 3:
            raise engine_process.StartError("it ended")
        return played

    tuning = tuned(unlucky)
    assert tuning.trials[0].kept and not tuning.is_better
    assert bool(tuning.proof_error) == (mishap == "does not start")


def test_a_setting_that_ends_the_failures_of_every_run_is_better():
    measure, _ = machine({"--a": 1})

    def failing(launch, seed):
        played = measure(launch, seed)
        played.errors["status 400"] += 3 * (launch == ORIGINAL)
        return played

    assert tuned(failing).is_better


def test_a_setting_that_alters_answers_is_tried_only_when_allowed():
    measure, _ = machine({"--a": 0.5}, kind="tradeoff")
    assert not tuned(measure).trials
    assert tuned(measure, ("setting", "tradeoff")).is_better


def test_without_time_for_a_proof_it_claims_nothing():
    tuning = tuned(machine({"--a": 0.5})[0], budget_s=0)
    assert tuning.ran_out_of_time and not tuning.is_better


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setattr(tune.psutil, "cpu_percent", lambda _: 0)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(engine_process, "_LONGEST_IDLE_S", 1)
    monkeypatch.chdir(tmp_path)

    def write(script):
        (path := tmp_path / "llama-server").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    return write


def test_a_command_that_never_listens_is_an_error_and_leaves_no_process(command, program, tmp_path):
    engine = program("sleep 600 & echo $! > child; echo loading; wait")
    said = command("tune", JOURNAL, "--", engine, status=2)
    assert "did not listen at http://127.0.0.1:" in said and "loading" in said
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_command_that_ends_is_an_error_with_its_output_and_never_had_the_user_s_port(command, program):
    said = command("tune", JOURNAL, "--", program('echo "$@"; exit 3'), "--port", "8080", "-t", "2", status=2)
    assert "status 3" in said and "-t 2 --host 127.0.0.1 --port " in said and "--port 8080" not in said


def test_the_credentials_in_a_command_are_neither_shown_nor_stored(command, program):
    engine = program('echo "$@" "$HF_TOKEN"; exit 3')
    words = ["HF_TOKEN=canary1", str(engine), "--api-key", "canary2", "canary 3", "--hf-token=canary4"]
    words += ["--max-num-batched-tokens", "512", "--model-url", "http://me:canary5@127.0.0.1/m"]
    tuning = Tuning(Launch.from_words(words), None, (), 0)
    stored = tune._results(tuning, tune.replay.read_traffic(str(JOURNAL), 60), interrupted=False)
    for said in str(stored), command("tune", JOURNAL, "--", *words, status=2):
        assert "canary" not in said and "--api-key REDACTED" in said and "tokens 512" in said


def test_a_command_whose_requests_all_failed_is_not_called_one_to_keep(monkeypatch):
    monkeypatch.setattr(tune.figures, "warnings", lambda *_: ())
    tuning = tuned(lambda *_: Played(1, errors=Counter(["the engine closed the connection"])))
    (said,) = tune._lines(tune._results(tuning, None, interrupted=False))
    assert said.startswith("No request succeeded")


def test_a_hangup_that_is_ignored_stays_ignored(monkeypatch):
    handled = []
    monkeypatch.setattr("signal.getsignal", {signal.SIGHUP: signal.SIG_IGN}.get)
    monkeypatch.setattr("signal.signal", lambda number, _: handled.append(number))
    tune._stop_on_signals()
    assert handled == [signal.SIGTERM]


def test_a_command_that_is_no_engine_is_not_started(command, program):
    assert "starts no engine" in command("tune", JOURNAL, "--", sys.executable, "-V", status=2)


def test_an_engine_behind_a_launcher_with_variables_of_its_own_is_not_started(command, program, tmp_path):
    said = command("tune", JOURNAL, "--", "nice", "env", "A=1", program("touch started"), status=2)
    assert "behind `env`" in said and not (tmp_path / "started").exists()


def test_a_machine_that_is_busy_or_full_is_refused(command, program, monkeypatch, tmp_path):
    engine = program("touch started")
    monkeypatch.setattr(tune.ceilings, "free_bytes", lambda: 0)
    monkeypatch.setattr("meshtrace.bench.traffic._weights", lambda _: (10**9, False))
    assert "the model needs 1 GB of memory" in command("tune", JOURNAL, "--", engine, status=2)
    monkeypatch.setattr(tune.psutil, "cpu_percent", lambda _: 80)
    assert "80% of this machine's cores busy" in command("tune", JOURNAL, "--", engine, status=2)
    assert not (tmp_path / "started").exists()
