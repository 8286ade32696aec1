import random

import pytest

from meshtrace.records.journal import Line
from meshtrace.report import comparison
from meshtrace.report.requests import Agents
from tests.support.journals import request, write


def workload(draw, count, tool_s=1.0, accepted=0.9, skew=0.3):
    for _ in range(count):
        phases = {"tool": tool_s * draw.lognormvariate(0, skew), "decode": 2 * draw.lognormvariate(0, skew)}
        outcome = "accepted" if draw.random() < accepted else "rejected"
        yield {
            "schema": 1,
            "name": "answer",
            "outcome": outcome,
            "duration_s": sum(phases.values()),
            "phases_s": phases,
        }


def test_which_phase_moved_and_the_gate(as_json, command, tmp_path):
    draw = random.Random(1)
    before, after = (
        write(tmp_path / name, workload(draw, 400, tool_s)) for name, tool_s in (("a", 1), ("b", 2))
    )
    (agent,) = as_json("compare", before, after)["agents"]
    tool, decode = agent["phases_s"]
    assert (agent["verdict"], tool["name"], tool["moved"], decode["moved"]) == ("worse", "tool", True, False)
    assert tool["low"] < 1.046 < tool["high"]  # The mean of that log-normal.
    assert "Failed: mean, accepted rose by more than 10%" in command(
        "compare", before, after, "--max-regression", "10%", status=1
    )
    command("compare", before, after, "--max-regression", "80%")
    assert "B is better" in command("compare", after, before, "--max-regression", "10%")


def test_which_cause_moved(as_json, command, tmp_path):
    def side(name, wait_s):
        lines = (request(("admission", 0, wait_s + at / 50), ("tool:rates", 5, 6)) for at in range(20))
        return write(tmp_path / name, lines)

    result = as_json("compare", side("a", 1), side("b", 4), "--max-regression", "10%")
    moved = {row["name"]: round(row["change"], 3) for row in result["agents"][0]["causes_s"] if row["moved"]}
    assert moved == {"overload": 3, "unknown": -3} and result["max_regression"] == 0.1
    assert "By cause" in command("compare", tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("count", [3, 50])
def test_a_bundle_that_refuses_everything_at_once_does_not_win(as_json, tmp_path, count):
    serving = [request(("decode", 0, 3 + at / 10), bundle="v1") for at in range(count)]
    refusing = [request(("assembly", 0, 0.001), outcome="rejected", bundle="v2")] * count
    path = write(tmp_path / "j", serving + refusing)
    (agent,) = as_json("compare", "v1", "v2", "--journal", path, "--max-regression", "10%", status=1)[
        "agents"
    ]
    assert (agent["verdict"], agent["failures"]) == ("worse", ["the acceptance rate fell"])


def test_refusing_only_the_hard_requests_does_not_win_either(as_json, tmp_path):
    hard = {"v1": request(("decode", 0, 30)), "v2": request(("assembly", 0, 0.001), outcome="rejected")}
    paths = [
        write(tmp_path / name, [request(("decode", 0, 1))] * 60 + [one] * 40) for name, one in hard.items()
    ]
    assert as_json("compare", *paths)["agents"][0]["verdict"] == "worse"


@pytest.mark.parametrize(("count", "skew"), [(5, 0.3), (30, 1.2), (150, 0.6)])
def test_two_samples_of_one_workload_seldom_raise_an_alarm(count, skew):
    draw, alarms, trials = random.Random(count), 0, 200
    for _ in range(trials):
        sides = Agents(), Agents()
        for side in sides:
            [side.add(Line(entry), "{}") for entry in workload(draw, count, skew=skew)]
        (agent,) = comparison.compare(*sides)["agents"]
        alarms += agent["verdict"] in ("worse", "better") or any(row["moved"] for row in agent["phases_s"])
    assert alarms <= 0.05 * trials


def test_bad_input_is_named(command, tmp_path):
    path = write(tmp_path / "j", [request(("decode", 0, 1), bundle="v1")])
    assert "no request has the bundle 'v9'. There are: v1" in command(
        "compare", "v1", "v9", "--journal", path, status=2
    )
    assert "at least 2 accepted" in command("compare", path, path, "--max-regression", "10%", status=2)
    assert "not a percentage" in command("compare", path, path, "--max-regression", "0.1", status=2)
