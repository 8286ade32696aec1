import random

import pytest

from tests.support.journals import request, unexplained, write

OBJECTIVE = {"objective": {"duration_s": 1, "first_useful_s": 0.5}}


def calm(count, from_s=0):
    return [request(("tool:rates", 0, 0.2), at_s=from_s + at) for at in range(count)]


def peak(count, from_s=0, wait_s=1.0):
    return [
        request(("admission", 0, wait_s + at % 7 / 100), ("tool:rates", 1.1, 1.2), at_s=from_s + at / 10)
        for at in range(count)
    ]


def keeping(every, lines):
    return [unexplained(line) if at % every else line for at, line in enumerate(lines)]


def shares(agent):
    return {part["cause"]: part["share"] for part in agent["breakdown"]}


@pytest.fixture
def report(as_json, tmp_path):
    def of(lines, *options):
        found = as_json("report", write(tmp_path / "journal", lines), "--html", tmp_path / "page", *options)
        assert found["skipped"]["count"] == 0
        return found["agents"][0]

    return of


@pytest.mark.parametrize("shed", [0.1, 0.9, 1])
def test_counts_percentiles_and_objectives_are_exact_at_any_degree_of_shedding(report, shed):
    draw = random.Random(1)
    outcomes = ["accepted", "accepted", "error", "cancelled"]
    lines = [
        request(
            ("decode", 0, draw.lognormvariate(0, 1)),
            outcome=draw.choice(outcomes),
            at_s=at,
            session=str(at % 9),
            **OBJECTIVE,
        )
        for at in range(120)
    ]
    thinned = [unexplained(line) if draw.random() < shed else line for line in lines]
    whole, partly = report(lines), report(thinned, "--what-if", "half the output tokens")
    exact = ("attempts", "outcomes", "latency_s", "objectives", "tokens", "turns")
    assert [partly[key] for key in exact] == [whole[key] for key in exact]
    assert partly["unexplained"]["requests"] == sum("unexplained" in line for line in thinned)
    assert sum(shares(partly).values()) + partly["unexplained"]["share"] == pytest.approx(1)


def test_the_few_explained_requests_of_a_peak_weigh_as_much_as_the_peak(report):
    whole = report([*peak(200), *calm(100, 20)], "--what-if", "no queue")
    partly = report([*keeping(20, peak(200)), *calm(100, 20)], "--what-if", "no queue")
    assert partly["unexplained"].items() >= {"requests": 190, "represented": 190, "share": 0}.items()
    assert shares(partly) == pytest.approx(shares(whole), abs=0.01) and partly["typical"] == whole["typical"]
    assert partly["levers"][0]["share"] == pytest.approx(whole["levers"][0]["share"], abs=0.01)
    predicted, expected = (one["what_if"][0]["latency_s"]["p50"] for one in (partly, whole))
    assert predicted == pytest.approx(expected, abs=0.05)


def test_a_peak_with_no_explanation_borrows_none_from_a_faster_request_or_another_time(
    report, command, tmp_path
):
    cold_start = request(("model_load", 0, 1.2), at_s=-600)
    agent = report([cold_start, *calm(20, -20), *map(unexplained, peak(100))])
    assert agent["typical"] is agent["slowest_5_percent"] is None and agent["latency_s"]["cold"]["n"] == 1
    assert sum(shares(agent).values()) == pytest.approx(5.2 / 125.2)
    for said in (command("report", tmp_path / "journal"), (tmp_path / "page").read_text()):
        assert (
            "100 of 121 requests have no explanation" in said and "96% of the time is given no cause" in said
        )
        assert "earlier release" not in said and "A typical request" not in said


def test_compare_fails_a_release_whose_slow_requests_were_not_explained(as_json, command, tmp_path):
    before, after = (
        write(tmp_path / "a", calm(40)),
        write(tmp_path / "b", [*calm(10), *map(unexplained, peak(30))]),
    )
    (agent,) = as_json("compare", before, after, "--max-regression", "10%", status=1)["agents"]
    assert (agent["attempts"], agent["unexplained"], agent["phases_s"], agent["causes_s"]) == (
        [40, 40],
        [0, 30],
        [],
        [],
    )
    assert "30 of B have no explanation" in command("compare", before, after)


def test_compare_counts_a_shared_explanation_as_one_observation(as_json, tmp_path):
    def overload(lines):
        (agent,) = as_json(
            "compare", write(tmp_path / "a", peak(100, wait_s=0.5)), write(tmp_path / "b", lines)
        )["agents"]
        return next(row for row in agent["causes_s"] if row["name"] == "overload")

    whole, partly = overload(peak(100)), overload(keeping(10, peak(100)))
    assert partly["change"] == pytest.approx(0.5, abs=0.01) and partly["moved"]
    assert partly["high"] - partly["low"] > 2 * (whole["high"] - whole["low"])


def test_top_counts_them_and_names_no_cause_for_them(command, tmp_path):
    journal = write(tmp_path / "journal", [*calm(5), *map(unexplained, peak(20, 5))])
    screen = command("top", journal, "--once")
    assert "The last 25 requests: p50 1.2 s, slowest 1.2 s, 20 not explained." in screen
    assert (
        "Bound by not known" in screen and "Do first" not in screen and "not explained 960 ms 96%" in screen
    )
