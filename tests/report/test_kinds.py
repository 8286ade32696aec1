import pytest

from meshtrace.records.model import SettingChange
from meshtrace.records.verdict import Action
from meshtrace.report.levers import Levers
from tests.support.journals import write
from tests.support.shared_engines import turn

HEALTHY = Action("nothing_to_fix", "Nothing to fix")


def action(name, kind, saves_s=None, setting=None):
    text = f"Set {setting[2]}" if setting else name
    return Action(
        name, text, saves_s, saves_s, saves_s, "measured", kind, setting and SettingChange(*setting)
    )


@pytest.fixture
def journal(tmp_path):
    return lambda *actions: write(
        tmp_path / "j", [turn(at, 10, actions=one) for at, one in enumerate(actions)]
    )


@pytest.fixture
def ranked(as_json, journal):
    def of(*actions):
        agent = as_json("report", journal(*actions))["agents"][0]
        return sorted(agent["levers"] + agent["actions_without_estimate"], key=lambda one: one["rank"])

    return of


def test_kinds_rank_before_gains_but_a_small_fix_does_not_go_first(ranked):
    usual = [action("replicas", "hardware", 8), action("halve", "tradeoff", 5), action("move", "code")]
    usual += [action("threads", "setting", 2), action("slots", "setting", 3)]
    found = ranked(*[usual] * 9, [*usual, action("rare", "setting", 2)])
    assert [one["id"] for one in found] == ["slots", "threads", "move", "halve", "replicas", "rare"]


def test_a_tradeoff_with_no_estimate_for_a_few_requests_does_not_go_first(ranked):
    found = ranked(*[[action("replicas", "hardware", 4)]] * 7, *[[action("format", "tradeoff")]] * 3)
    assert [one["id"] for one in found] == ["replicas", "format"]


def test_actions_of_a_journal_without_kinds_rank_by_gain(ranked):
    found = ranked([action("get_evidence", None), action("small", None, 2), action("large", None, 8)])
    assert [one["id"] for one in found] == ["large", "small", "get_evidence"]


def test_a_journal_that_spans_an_upgrade_takes_the_kind_from_its_newer_lines(ranked):
    found = ranked([action("keep", None, 9), action("halve", None, 9.5)], [action("keep", "setting", 2)])
    assert [(one["id"], one["kind"], one["requests"]) for one in found] == [
        ("keep", "setting", 2),
        ("halve", None, 1),
    ]


@pytest.mark.parametrize(
    ("current", "proposals", "proposed"),
    [
        ("2048", ["4096"] * 30 + ["8192"] * 9 + ["131072"], "8192"),
        ("8", ["4"] * 5 + ["2"] * 2, "2"),
        (None, ["2", "16", "4"], "16"),
        ("f16", ["q4_0", "q8_0", "q8_0"], "q8_0"),
        ("", [None, None], None),
    ],
    ids=["raised", "lowered", "not set", "a word", "removed"],
)
def test_a_setting_s_actions_are_summed_with_a_value_that_is_enough_for_nearly_all(
    ranked, current, proposals, proposed
):
    (found,) = ranked(*([action("set", "setting", 5, ("x", current, one))] for one in proposals))
    assert found["setting"].items() >= {"name": "x", "current": current, "proposed": proposed}.items()
    assert (found["text"], found["saves_s"]) == (f"Set {proposed}", 5 * len(proposals))


def test_nothing_to_fix_is_the_answer_only_while_no_fix_is_worth_it(command, journal, tmp_path):
    healthy = [[HEALTHY, action("halve", "tradeoff", 5)]] * 19
    shown = command("report", journal(*healthy, []), "--html", tmp_path / "page")
    assert "Nothing to fix: in 19 of 20 requests" in shown and "What to change" not in shown
    assert "Do first" not in (tmp_path / "page").read_text()
    assert "Do first Nothing to fix" in command("top", journal(*healthy))
    sick = journal(*healthy, *[[action("threads", "setting", 9)]] * 3)
    assert "Nothing to fix" not in command("report", sick)
    assert "Do first [setting, saves 12%] threads" in command("top", sick)


def test_a_fix_that_the_later_requests_no_longer_need_says_so(command, journal):
    needed = [[action("threads", "setting", 9)]] * 100
    assert "since 2026-12-25 12:01 UTC" in command("report", journal(*needed, *[[]] * 100))
    assert "needed it" not in command("report", journal(*[[]] * 100, *needed))


def test_a_count_in_an_action_s_text_is_the_commonest_and_not_an_outlier_s():
    levers = Levers()
    for limit, saves_s, count in (1, 9, 1), (14, 2, 19):
        action = Action("limit_agent:batch", f"Limit agent batch to {limit}", saves_s, kind="code")
        levers.add([action], saves_s + 1, count)
    assert levers.summary(20, 67)["levers"][0]["text"] == "Limit agent batch to 14"
