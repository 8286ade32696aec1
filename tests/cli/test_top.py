import json
import os

import pytest

import meshtrace
from meshtrace.cli.top.sources import JournalTail
from tests.support.journals import write
from tests.support.real_engines import free_port
from tests.support.shared_engines import chat_beside_a_batch_job
from tests.support.terminal import DOWN, Terminal
from tests.support.traced import run_python


def ask(clock, name, tool="search"):
    with meshtrace.request(name), meshtrace.tool(tool):
        clock.wait(2)
    meshtrace.flush()


@pytest.mark.parametrize("env", [{}, {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}], ids=["UTF-8", "ASCII"])
def test_one_screen_at_80_by_24_follows_a_journal_through_its_rotation(traced, clock, env):
    ask(clock, "first")
    with Terminal("top", traced.path, **env) as top:
        shown = top.shows("Bound by  tool: slow_tool", "q quits")
        assert all(word in shown for word in ("HBM", "PCIe", "DRAM", "Network", "Seconds by cause"))
        ask(clock, "before rotation", "rates")
        traced.path.rename(f"{traced.path}.1")
        ask(clock, "after rotation")
        top.shows("first", "before rotation", "after rotation")
        top.press(f"{DOWN}{DOWN}\n")
        top.shows("rates took 2", "Trace ", "Enter goes back")
        top.press("\n")
        top.resize(160, 40)
        top.shows("Seconds by cause", "rates took 2")
        assert {cell.fg for row in top.screen.buffer.values() for cell in row.values()} == {"default"}
        top.resize(20, 4)
        top.press("q")
        assert top.process.wait() == 0


def test_names_from_the_data_stay_text(traced, clock):
    ask(clock, "\x1b[2J[red]名\n", "\x1b]0;title\x07")
    with Terminal("top", traced.path) as top:
        top.shows("\\x1b[2J[red]名")
        top.press("\n")
        top.shows("\\x1b]0;title\\x07", "Trace ")
        assert top.screen.title == ""


def test_an_app_s_address_shows_every_worker_s_requests_and_those_in_flight():
    done = run_python(
        """
        import os, subprocess, sys, time, meshtrace
        from tests.support.scrapes import until
        meshtrace.init(prometheus_port=int(sys.argv[1]))
        if not (child := os.fork()):
            meshtrace.request("ended")(lambda: None)()
            with meshtrace.request("open"), meshtrace.tool("rates"):
                time.sleep(60)
        from meshtrace.cli.top import View
        view = View(f":{sys.argv[1]}")
        def shown():
            view.refresh()
            text = "\\n".join(row.text for row in view.rows(80, 24))
            return "ended" in text and "rates" in text and text
        try:
            print(until(shown, 30))
        finally:
            os.kill(child, 9)
        """,
        free_port(),
    )
    assert (
        "In flight: 1" in done.stdout and "tool (rates)" in done.stdout and done.stdout.count("ended ") == 1
    )


def test_only_the_end_of_a_large_journal_is_read_and_a_torn_line_waits(tmp_path):
    line = json.dumps({"duration_s": 1, "name": "last"})
    with (tmp_path / "journal").open("w") as file:
        file.seek(256 * 2**20)
        print(f"\nnot JSON\n{line}\n{line[:9]}", end="", file=file, flush=True)
        tail = JournalTail(file.name)
        assert [one.header.name for one in tail.read().finished] == ["last"]
        print(line[9:], file=file, flush=True)
        assert len(tail.read().finished) == 1
        print(line, end="", file=file, flush=True)
        assert len(tail.read().finished) == 1 and tail.read().finished == []
        os.truncate(file.name, 0)
        assert tail.read().finished == []
        tail.close()


def test_without_a_terminal_it_prints_one_screen_and_a_wrong_source_is_named(
    command, traced, engine, tmp_path
):
    assert "No request has ended yet" in command("top", traced.path)
    assert "No such file" in command("top", tmp_path / "missing", status=2)
    (tmp_path / "notes").write_text("hello\n")
    assert "not a journal" in command("top", tmp_path / "notes", status=2)
    assert "neither" in command("top", engine.url, status=2)
    assert "refused" in command("top", f":{free_port()}", status=2)


def test_the_objective_the_cache_and_the_engine_s_agents_fit_80_columns(command, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    shown = command("top", write(tmp_path / "j", chat_beside_a_batch_job(objective={"duration_s": 8.5})))
    assert "Objective duration within 8.5 s: met by 10 of 20 (50%)" in shown
    assert "Cache 10% hit, 80% miss, 10% new; digits or an id changed" in shown
    assert "Engine 127.0.0.1:8000: batch 90% (cost others 60 s), chat 10%" in shown
