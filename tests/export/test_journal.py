import json
import os
import time
from datetime import datetime, timezone

import pytest

import meshtrace
from meshtrace import faults
from meshtrace.diagnosis import assess
from meshtrace.export import journal
from meshtrace.records.events import Trace
from meshtrace.records.timeline import Span, Timeline
from meshtrace.records.verdict import FinishedRequest
from tests.support.traced import Traced, read_journal, run_python


def ask(name="answer"):
    meshtrace.request(name)(lambda: None)()
    meshtrace.flush()


def names(path):
    return [entry["name"] for entry in read_journal(path)]


def test_a_line(tmp_path):
    traced = Traced(tmp_path / "new folder" / "journal", bundle="v7")
    before = datetime.now(timezone.utc).isoformat()[:19]
    with meshtrace.request("answer"), meshtrace.tool("rates"):
        time.sleep(0.02)
    entry = traced.one()
    assert entry.items() >= {"schema": 1, "name": "answer", "bundle": "v7", "outcome": "accepted"}.items()
    assert (
        len(entry["trace_id"]) == 32 and entry["started_at"] >= before and entry["started_at"].endswith("Z")
    )
    assert entry["diagnosis"]["evidence"][0].keys() == {"name", "value", "unit", "source"}
    assert sum(span["critical_s"] for span in entry["spans"]) == pytest.approx(entry["duration_s"])
    assert {"ram_used"} <= {reading["name"] for reading in entry["readings"]}


def test_a_request_that_cannot_be_written_costs_no_other_and_an_unexplained_one_has_a_line(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(faults, "strict", False)
    timeline = Timeline((Span("answer", "request", "other", 0, 10**9),))
    sound = FinishedRequest(timeline, assess(timeline, {}), Trace(1, False, (), False))
    sink = journal.Journal(tmp_path / "journal", "test", None, {})
    sink.write(
        [sound._replace(trace=None), sound, FinishedRequest(timeline, None, Trace(2, False, (), False))]
    )
    assert sink.ask_to_flush()(20)
    sink.close()
    lines = read_journal(tmp_path / "journal")
    assert [(int(line["trace_id"]), "unexplained" in line) for line in lines] == [(1, False), (2, True)]
    assert faults.dropped() == {"internal_error": 1}


def test_a_torn_line_does_not_swallow_the_next(traced):
    ask("first")
    with traced.path.open("a") as killed:
        killed.write('{"schema": 1, "name": "to')
    ask("second")
    first, torn, second = traced.path.read_text().splitlines()
    assert (json.loads(first)["name"], torn[-2:], json.loads(second)["name"]) == ("first", "to", "second")


def test_a_full_disk_is_counted_and_writing_resumes(tmp_path):
    done = run_python(
        """
        import resource, sys, meshtrace
        from tests.support.analysers import own_analyser
        from tests.support.scrapes import scrape
        meshtrace.init(journal=sys.argv[1])
        for name, limit in (("lost", 100), ("lost", 100), ("kept", resource.RLIM_INFINITY)):
            own_analyser().rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            meshtrace.request(name)(lambda: None)()
            meshtrace.flush()
        print(scrape().value("meshtrace_dropped_total", reason="journal"))
        """,
        tmp_path / "journal",
    )
    assert (done.stdout, done.stderr.count("cannot write")) == ("2.0\n", 1)
    assert json.loads((tmp_path / "journal").read_text().splitlines()[1])["name"] == "kept"


@pytest.mark.parametrize("how", ["move", "truncate"])
def test_another_program_may_rotate_it(traced, how):
    ask("old")
    traced.path.rename(f"{traced.path}.old") if how == "move" else os.truncate(traced.path, 0)
    ask("new")
    assert names(traced.path) == ["new"]


def test_it_rotates_at_its_size_and_keeps_four(traced, monkeypatch):
    monkeypatch.setattr(journal, "ROTATE_BYTES", 1)
    for number in range(7):
        ask(str(number))
    files = sorted(traced.path.parent.glob("journal*"))
    assert [names(file) for file in files] == [["6"], ["5"], ["4"], ["3"], ["2"]]
    assert not faults.dropped()


@pytest.mark.parametrize(("existing", "expected"), [(None, 0o600), (0o640, 0o640)])
def test_it_is_private_unless_the_user_has_opened_it_up(tmp_path, monkeypatch, existing, expected):
    monkeypatch.setattr(journal, "ROTATE_BYTES", 1)
    path = tmp_path / "journal"
    if existing:
        path.touch()
        path.chmod(existing)
    Traced(path)
    ask(), ask(), ask()
    assert [file.stat().st_mode & 0o777 for file in tmp_path.glob("journal*")] == [expected] * 3
    path.unlink()
    ask()
    assert path.stat().st_mode & 0o777 == 0o600


def test_several_writers_lose_and_mix_nothing_across_rotations(tmp_path):
    run_python(
        """
        import os, sys, meshtrace
        from meshtrace.export import journal
        journal.ROTATE_BYTES, journal.KEPT_FILES = 20_000, 500
        meshtrace.init(journal=sys.argv[1], sample_interval=0)
        children = [pid for pid in (os.fork(), os.fork()) if pid]
        for number in range(100):
            meshtrace.request(f"{os.getpid()} {number}")(lambda: None)()
            meshtrace.flush()
        while True:
            try:
                os.wait()
            except ChildProcessError:
                break
        """,
        tmp_path / "journal",
    )
    written = [name for file in tmp_path.glob("journal*") for name in names(file)]
    assert len(written) == len(set(written)) == 400


def test_the_console_is_the_default_and_names_cannot_steer_the_terminal(capsys):
    meshtrace.init()
    with meshtrace.request("an\x1b[2Jswer\nforged"), meshtrace.tool("rates"):
        time.sleep(0.02)
    meshtrace.flush()
    heading, part, *_ = capsys.readouterr().err.splitlines()
    assert heading.startswith("an\\x1b[2Jswer\\nforged  ") and heading.endswith("): slow_tool")
    assert "slow_tool  rates took " in part


def test_the_console_is_silent_beside_another_output(traced, capsys):
    ask()
    assert capsys.readouterr() == ("", "")
