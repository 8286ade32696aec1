import time

import pytest

from meshtrace import units
from meshtrace.report.times import moment
from tests.support.journals import NOON_NS, request, write
from tests.support.shared_engines import turn

NOON = NOON_NS / 1e9


@pytest.fixture(autouse=True)
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def journal(tmp_path):
    """The prompt is mended at 12:10 UTC."""
    before = [turn(at * 30, 8 + at % 2, cache=(0, 900 + at, 100, "digits")) for at in range(20)]
    after = [turn(600 + at * 30, 2 + at % 2, cache=(900 + at, 0, 100)) for at in range(10)]
    return write(tmp_path / "journal", before + after)


@pytest.mark.parametrize(
    ("typed", "hours"),
    [
        ("12:00", 0),
        ("9:30", -2.5),
        ("12pm", 0),
        ("12 AM", -12),
        ("2:30pm", 2.5),
        ("23:00", -13),
        ("13:00 local", 0),
        ("13:00+01:00", 0),
        ("17:30 UTC+5:30", 0),
        ("7am America/New_York", 0),
        ("2026-12-24 12:00", -24),
        ("2026-12-25T12:00:00.000Z", 0),
        ("2026-12-25 1pm local", 0),
        ("2026-12-25", -12),
    ],
)
def test_a_clock_time_is_its_last_occurrence_and_in_utc_unless_it_names_a_zone(typed, hours):
    assert moment(typed, NOON + 6 * 3600) == NOON + hours * 3600


@pytest.mark.parametrize(
    "typed", ["25:00", "13pm", "12:60", "12:00 EST", "12:00 ../x", "12:00+99", "14", "", "noon"]
)
def test_what_is_no_time_or_could_be_several_is_refused(typed):
    with pytest.raises(units.QuantityError, match="is not a time"):
        moment(typed)


def test_one_journal_is_compared_before_and_after_with_its_cache(as_json, command, journal):
    result = as_json("compare", journal, "--split", "12:10")
    (agent,) = result["agents"]
    assert (result["split"], agent["attempts"], agent["verdict"]) == (
        "2026-12-25T12:10:00Z",
        [20, 10],
        "better",
    )
    assert [(row["name"], row["moved"]) for row in agent["cache_tokens"]] == [
        ("hit", True),
        ("miss", True),
        ("new", False),
    ]
    shown = command("compare", "--split", "13:10 local", "--journal", journal)
    assert (
        "Split at 2026-12-25 12:10:00 UTC (13:10:00 local time, CET)" in shown and "miss 910 0 -910*" in shown
    )


def test_since_and_until_narrow_both_sides(as_json, journal):
    bounds = "--since", "2026-12-25 12:05", "--until", "2026-12-25 12:12"
    assert as_json("compare", journal, "--split", "12:10", *bounds)["agents"][0]["attempts"] == [10, 4]


def test_a_split_that_leaves_a_side_empty_says_how_it_was_taken(command, journal, tmp_path):
    said = command("compare", journal, "--split", "13:10", status=2)
    assert all(part in said for part in ("13:10:00 UTC", "from 2026-12-25 12:00:00 UTC", "'14:05 local'"))
    assert "1970" in command("compare", journal, "--split", "1e30h", status=2)
    assert "needs a date" in command("compare", "-", "--split", "12:10", status=2)
    assert "needs a journal" in command("compare", "--split", "12:10", status=2)
    assert "--split TIME" in command("compare", journal, status=2)
    untimed = write(tmp_path / "untimed", [request(("decode", 0, 1), started_at=None)])
    assert "has a start time" in command("compare", untimed, "--split", "12:10", status=2)


def test_an_option_may_still_stand_between_the_two_journals(as_json, journal):
    assert as_json("compare", journal, "--agent", "answer", journal)["split"] is None
