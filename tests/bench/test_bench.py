import asyncio
import contextlib
import csv
import json
import signal
import threading
import time

import pytest

from meshtrace.bench.loop import Loop
from tests.support.canned_engine import Answer, recorded
from tests.support.journals import write
from tests.support.real_engines import free_port
from tests.support.traced import read_journal


class Slots:
    """An engine with one slot, which counts a word as a token."""

    def __init__(self, engine, context=10_000):
        engine.pages["/v1/models"] = b'{"data": [{"id": "smol:latest"}]}'
        engine.pages["/api/version"] = b'{"version": "0.20.7"}'
        engine.pages["/api/tags"] = b'{"models": [{"name": "smol:latest", "digest": "ab12"}]}'
        engine.pages["/api/ps"] = b"{}"
        engine.responder = self.answer
        self.context, self.prompts, self.lock, self.on_call = context, [], threading.Lock(), lambda: None

    def answer(self, _, asked):
        started = time.monotonic()
        self.prompts += [message["content"] for message in asked["messages"]]
        with self.lock:
            self.on_call()
            time.sleep(0.05)
        tokens = min(sum(len(message["content"].split()) for message in asked["messages"]) + 9, self.context)
        total_ns = round((time.monotonic() - started) * 1e9)
        return Answer(
            recorded("ollama-chat.json", prompt_eval_count=tokens, total_duration=total_ns), wait_s=0
        )


@pytest.fixture
def slots(engine):
    return Slots(engine)


@pytest.fixture
def options(engine, tmp_path):
    tasks = write(tmp_path / "tasks", [{"name": "fruit", "prompt": "Name a fruit.", "matches": "banana"}])
    matrix = ["--input-tokens", 200, "--output-tokens", 8, "--requests", 4, "--tasks", tasks]
    return ["bench", "--url", engine.url, "--output", tmp_path / "out", *matrix]


def test_the_highest_load_that_meets_the_objective_and_what_binds_beyond_it(
    as_json, slots, options, tmp_path, monkeypatch
):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("NO_PROXY")
    results = as_json(*options, "--concurrency", "1,20", "--slo", "900ms")
    alone, crowded = results["cells"]
    assert (alone["attempted"], alone["accepted"], alone["output_tokens_made"], crowded["attempted"]) == (
        4,
        4,
        32,
        20,
    )
    assert alone["counted_input_tokens"] == pytest.approx(200, abs=2) and alone["peak_ram_bytes"]
    (answer,) = results["answers"]
    assert (answer["highest_load"], answer["beyond"]["verdict"]["cause"]) == ("1 at once", "overload")
    assert crowded["breakdown"][0]["cause"] == "overload"
    assert sum(part["seconds"] for part in crowded["breakdown"]) == pytest.approx(
        20 * crowded["latency_s"]["mean"]
    )
    # No two share a start.
    assert len({prompt[:8] for prompt in slots.prompts[1:]}) == len(slots.prompts) - 1

    folder = tmp_path / "out"
    measured = [entry for entry in read_journal(folder / "journal.jsonl") if entry["name"] == crowded["cell"]]
    assert sorted(entry["duration_s"] for entry in measured)[-1] == pytest.approx(crowded["latency_s"]["max"])
    assert (
        measured[0]["bench"].items()
        >= {"digest": "sha256:ab12", "tools": "fixtures", "task": "fruit"}.items()
    )
    assert [row["cause"] for row in csv.DictReader((folder / "results.csv").read_text().splitlines())][
        1
    ] == "overload"
    assert "engine_queue: overload" in (folder / "report.html").read_text()
    names = {agent["name"] for agent in as_json("report", folder / "journal.jsonl")["agents"]}
    assert names == {"cold load", "ramp", alone["cell"], crowded["cell"]}


def test_a_truncated_cell_is_invalid_and_broken_contracts_meet_no_objective(command, slots, options):
    slots.context = 300
    output = command(*options[:-2], "--input-tokens", "200,1k", "--concurrency", 1, "--slo", "9s")
    assert (
        "0 of 4 requests were accepted (4 rejected)" in output
        and "truncated: the engine counted 300 tokens" in output
    )


def test_rejections_are_shown_with_their_reason(as_json, command, slots, options, tmp_path):
    write(options[-1], [{"name": "nut", "prompt": "Name a nut.", "matches": "almond"}])
    options += ["--concurrency", 1]
    reason = "nut: the answer does not match the task's pattern, and --output-tokens cut it off"
    output = command(*options)
    assert "n OK Rej Err T/o" in output and "1 at once 4 0 4 0 0" in output
    assert (
        f"Rejected Because 4 {reason}" in output
        and "nut: the answer" in (tmp_path / "out/report.html").read_text()
    )
    assert as_json(*options, "--resume")["cells"][0]["rejections"] == {reason: 4}


def test_the_app_s_own_journal_gets_none_of_the_load(command, slots, options, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHTRACE_JOURNAL", str(tmp_path / "production"))
    command(*options, "--concurrency", 1)
    assert not (tmp_path / "production").exists()


def test_damaged_results_are_refused_by_the_name_of_the_field(command, slots, options, tmp_path):
    command(*options, "--concurrency", 1)
    results = tmp_path / "out/results.json"
    results.write_text(results.read_text().replace('"busy_s"', '"other"'))
    assert "runs[0].busy_s is missing" in command(*options, "--concurrency", 1, "--resume", status=2)


def test_the_paced_mode_shows_a_stall_that_a_closed_loop_would_hide(as_json, slots, options):
    stalls = [0] * 25 + [1]
    slots.on_call = lambda: time.sleep(stalls.pop(0) if stalls else 0)
    (run,) = as_json(*options, "--rate", 10, "--requests", 14)["runs"]
    assert max(run["latencies_s"]) >= 1 and sum(latency_s > 0.5 for latency_s in run["latencies_s"]) >= 3


def test_a_driver_that_falls_behind_counts_from_the_schedule_and_says_so(
    as_json, slots, options, monkeypatch
):
    monkeypatch.setattr("meshtrace.bench.load.MOST_IN_FLIGHT", 1)
    (cell,) = as_json(*options, "--rate", 200)["cells"]
    assert cell["latency_s"]["max"] >= 8 * 0.05 - 7 / 200 and "fell behind" in cell["warnings"][0]


def test_ctrl_c_keeps_the_finished_cells_and_resume_goes_on(as_json, command, slots, options, tmp_path):
    options += ["--concurrency", "1,2", "--repeat", 2]

    def interrupt():
        if json.loads((tmp_path / "out/results.json").read_text())["runs"]:
            slots.on_call = lambda: None
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    slots.on_call = lambda: (tmp_path / "out/results.json").exists() and interrupt()
    (kept,) = as_json(*options, status=130)["runs"]
    assert "--resume" in command(*options, status=2)
    assert "seed was 1" in command(*options, "--resume", "--seed", 2, status=2)
    results = as_json(*options, "--resume")
    assert results["runs"][0] == kept
    assert [(cell["runs"], cell["latency_s"]["n"]) for cell in results["cells"]] == [(2, 8), (2, 8)]


def test_ctrl_c_in_the_middle_of_a_task_is_raised_once():
    async def step():
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(60)

    with contextlib.closing(Loop()) as loop, pytest.raises(KeyboardInterrupt) as raised:
        loop.run(asyncio.wait_for(step(), 60))
    assert "step" not in [frame.name for frame in raised.traceback]


def test_an_engine_that_dies_gives_counted_errors_and_the_results_are_kept(as_json, engine, slots, options):
    slots.on_call = lambda: len(slots.prompts) == 12 and engine.__exit__()
    results = as_json(*options, "--concurrency", 1, "--input-tokens", "200,300,400", status=1)
    whole, cut = results["cells"]
    assert whole["errors"] == 0 < cut["errors"] and cut["attempted"] == 4


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_the_user_s_own_agent(as_json, tmp_path, monkeypatch, kind):
    module = f"advisor_{kind[0]}"
    (tmp_path / f"{module}.py").write_text(f"""
import time, meshtrace
@meshtrace.request
{kind} answer(prompt):
    with meshtrace.tool("rates"):
        time.sleep(0.02)
    return "How much? I cannot say."
""")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    results = as_json(
        "bench", "--agent", f"{module}:answer", "--input-tokens", 64, "--concurrency", 1, "--requests", 4
    )
    (cell,) = results["cells"]
    assert (cell["accepted"], cell["rejected"], cell["verdict"]["cause"]) == (2, 2, "slow_tool")
    assert results["settings"]["tools"] == "live"


def test_what_fails_before_the_run(command, engine, slots, options, tmp_path, monkeypatch):
    assert "ollama pull big" in command(*options, "--model", "big", status=2)
    assert "no engine answers" in command(*options, "--url", f"http://127.0.0.1:{free_port()}", status=2)
    assert "2048 or 2k" in command(*options, "--input-tokens", "2,048", status=2)
    assert "10s or 10ms" in command(*options, "--slo", 10, status=2)
    assert "nothing to resume" in command(*options, "--resume", status=2)
    assert "module:function" in command("bench", "--agent", "nowhere:answer", status=2)
    tasks = write(tmp_path / "bad", [{"prompt": "a"}, {"prompt": "b", "matches": "("}])
    assert "line 2: matches is not a regular expression" in command(*options, "--tasks", tasks, status=2)
    engine.answers = [Answer(b"{}", 307, wait_s=0, headers={"Location": f"{engine.url}/api/chat"})] * 2
    assert "status 307" in command(*options, status=2)
    monkeypatch.setattr("meshtrace.discovery.ports.addresses_of", lambda _: {"192.0.2.1"})
    assert "--allow-remote" in command(*options, status=2)
    assert not (tmp_path / "out").exists() and not slots.prompts
