import pytest

from meshtrace.diagnosis import assess
from meshtrace.diagnosis.causes import CAUSES
from meshtrace.records.journal import Line
from tests.support.journals import as_the_first_release_wrote, on_a_cpu, on_a_gpu, request, write


@pytest.fixture
def agent_of(as_json, tmp_path):
    return lambda lines: as_json("report", write(tmp_path / "j", lines))["agents"][0]


def test_a_lever_is_the_sum_of_the_requests_own_actions(agent_of):
    lines = [request(("tool:rates", 0, 2), ("tool:rates", 2, 4))] * 3 + [request(("model_load", 0, 60))]
    first, second = agent_of(lines)["levers"]
    (action,) = lines[0]["diagnosis"]["actions"]
    assert [(one["id"], one["requests"]) for one in (first, second)] == [
        ("keep_loaded", 1),
        (action["id"], 3),
    ]
    for key in ("low_s", "saves_s", "high_s"):
        assert second[key] == pytest.approx(3 * action[key])
    assert (second["saves_each_s"], second["share"]) == pytest.approx((6 / 4, 6 / 72))


def test_an_action_with_no_estimate_gets_no_figure(agent_of):
    agent = agent_of([request(("model_unsplit", 0, 5))])
    assert agent["levers"] == [] and [one["id"] for one in agent["actions_without_estimate"]] == [
        "get_evidence"
    ]


def test_a_faster_engine_is_ruled_out_only_if_it_is_for_every_request(agent_of):
    tool_bound = [request(("tool:rates", 0, 9), ("tool:rates", 9, 19), ("decode", 19, 20))] * 9
    agent = agent_of(tool_bound)
    assert (
        "will not help: it saves at most 1 s" in agent["will_not_help"] == agent["levers"][0]["will_not_help"]
    )
    assert "will not help" not in str(agent_of([*tool_bound, request(("decode", 0, 200))]))


def test_a_line_of_the_first_release_keeps_its_cause_and_gets_levers(agent_of):
    line = request(("tool:rates", 0, 2), ("decode", 2, 10))
    agent = agent_of([as_the_first_release_wrote(line, cause="cpu_contention", domain="none")] * 2)
    assert [(one["cause"], one["seconds"]) for one in agent["breakdown"]] == [("cpu_contention", 16)]
    assert {one["id"]: one["saves_s"] for one in agent["levers"]}["shorter_answer"] == pytest.approx(
        8, rel=0.1
    )
    assert agent["actions_without_estimate"][0]["text"] in CAUSES["cpu_contention"].advice


@pytest.mark.parametrize("run", [on_a_cpu(9e10), on_a_gpu(1e11, batch=4)], ids=["CPU", "GPU"])
def test_the_verdict_can_be_worked_out_again_from_a_line(run):
    stored = Line(request(("admission", 0, 1), ("decode", 1, 11), run=run)).entry().assessment
    assert stored.diagnosis.cause == "saturated"
    assert assess(stored.timeline, stored.runs, stored.critical_ns) == stored
