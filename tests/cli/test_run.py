import signal
import subprocess
import sys

import pytest

from tests.support.traced import read_journal

RUN = [sys.executable, "-m", "meshtrace", "run"]


def run(*arguments, **options):
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, text=True, **options)


def test_the_program_keeps_its_arguments_its_status_and_its_own_sitecustomize(engine, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "app.py").write_text(f"""
import sitecustomize, sys, urllib.request
urllib.request.urlopen("{engine.url}/api/chat", b'{{"model": "smol"}}').read()
print(sitecustomize.MINE, sys.argv[1:])
sys.exit(7)
""")
    done = run("--journal", "j", "--", sys.executable, "app.py", "--journal", "a b", "--", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (7, "True ['--journal', 'a b', '--']\n", "")
    assert [entry["service"] for entry in read_journal(tmp_path / "j")] == ["app"]


def test_signals_go_to_the_program_itself():
    source = "import os; print(os.getpid(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, sys.executable, "-c", source], **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_the_app_s_own_init_wins(tmp_path):
    source = "import meshtrace; meshtrace.init(bundle='own'); meshtrace.request(lambda: 0)()"
    run("--journal", tmp_path / "j", "--bundle", "outer", "--", sys.executable, "-c", source, check=True)
    assert [entry["bundle"] for entry in read_journal(tmp_path / "j")] == ["own"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "name a program"),
        (["--", "app.py"], 127, "meshtrace run -- python app.py"),
        (["--prometheus-port", "x", "--", "true"], 2, "1 to 65535"),
    ],
)
def test_bad_input_is_named(arguments, status, cause):
    done = run(*arguments)
    assert done.returncode == status and cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("first_line", "warns"),
    [("#!/usr/bin/env perl", True), ("#!/bin/sh", False), (f"#!{sys.executable}", False)],
)
def test_a_program_in_another_language_still_runs_and_is_pointed_to_the_proxy(tmp_path, first_line, warns):
    program = tmp_path / "agent"
    program.write_text(f"{first_line}\n")
    program.chmod(0o755)
    done = run("--", program)
    assert (done.returncode, "meshtrace proxy" in done.stderr) == (0, warns)
