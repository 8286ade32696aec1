import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.errors import InputError
from meshtrace.report import what_if
from tests.support.journals import dram, request, write

SERIAL = (("admission", 0, 2), ("tool:search", 2, 6), ("prefill", 6, 8), ("decode", 8, 18))


@pytest.mark.parametrize(
    ("change", "expected_s"),
    [
        ("tool search twice as fast", 16),
        ("search 4x faster", 15),
        ("tools 100% faster", 16),
        ("prefill three times as slow", 22),
        ("half the output tokens", 8 + 4.95),  # The first token comes out of prefill.
        ("30% fewer prompt tokens", 17.4),
        ("weights of 4 GB", 13),
        ("320 GB/s", 10.5),
        ("No queue, and weights of 4GB and 160GB/s", 8.5),
    ],
)
def test_each_kind_of_change(change, expected_s):
    assert what_if.parse(change).duration_s(request(*SERIAL)) == pytest.approx(expected_s)


def test_another_branch_may_then_bind():
    parallel = request(("tool:slow", 0, 10), ("tool:quick", 0, 8), ("decode", 10, 12))
    assert what_if.parse("tool slow twice as fast").duration_s(parallel) == pytest.approx(10)
    assert what_if.parse("tool quick twice as fast").duration_s(parallel) == pytest.approx(12)
    assert what_if.parse("tool quick twice as slow").duration_s(parallel) == pytest.approx(18)


@pytest.mark.parametrize(("with_a_child", "expected_s"), [(False, 4 + 6 / 2), (True, 4 + 2 + 4 / 2)])
def test_a_faster_stream_leaves_its_consumers_time_as_it_was(with_a_child, expected_s):
    entry = request(("tool:pages", 0, 10), *[("prompt_prep", 0, 2)] * with_a_child)
    entry["spans"][1]["paused_s"] = 4
    if with_a_child:
        entry["spans"][2]["parent"] = 1
    assert what_if.parse("tool pages twice as fast").duration_s(entry) == pytest.approx(expected_s)


@pytest.mark.parametrize(
    ("ceiling", "change", "expected_s"),
    [(9e10, "weights of 4GB", 5), (4e11, "weights of 4GB", 10), (4e11, "40GB/s", 20), (1e11, "200GB/s", 5)],
)
def test_fewer_bytes_help_only_where_memory_binds(ceiling, change, expected_s):
    entry = request(("decode", 0, 10), readings=dram(8e10, ceiling))
    assert what_if.parse(change).duration_s(entry) == pytest.approx(expected_s)


@given(
    st.lists(
        st.tuples(st.sampled_from(["tool:a", "tool:b", "decode"]), st.integers(0, 20), st.integers(0, 9)),
        min_size=1,
        max_size=8,
    )
)
def test_no_change_gives_the_same_time_and_a_gain_is_never_a_loss(steps):
    entry = request(*((what, start, start + length) for what, start, length in steps))
    assert what_if.Change().duration_s(entry) == pytest.approx(entry["duration_s"])
    assert (
        entry["duration_s"] / 2 - 1e-6
        <= what_if.parse("a twice as fast").duration_s(entry)
        <= entry["duration_s"] + 1e-6
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [("weights of 4", "Give the unit"), ("weights of 4G", "4GB or 4GiB"), ("a 0x faster", "above zero")],
)
def test_an_unclear_change_is_asked_about(change, cause):
    with pytest.raises(InputError, match=cause):
        what_if.parse(change)


def test_it_says_what_it_leaves_out_and_names_a_tool_that_is_not_there(command, tmp_path):
    path = write(tmp_path / "j", [request(*SERIAL)])
    assert "arithmetic may bind instead" in command("report", path, "--what-if", "weights of 4 GB")
    assert "The tools are: search" in command(
        "report", path, "--what-if", "tool serach twice as fast", status=2
    )


@pytest.mark.parametrize(
    ("lengths", "expected_s"), [(range(400, 1601, 200), 1 + 0.55), ([1000] * 7, 1 + 1.05)]
)
def test_a_shorter_prompt_speeds_up_decode_where_the_journal_shows_by_how_much(lengths, expected_s):
    trial = what_if.WhatIf("half the prompt tokens")
    for tokens in lengths:
        entry = request(("decode", 0, 1 + (tokens + 50) / 1000))
        entry["spans"][1]["call"]["input_tokens"] = tokens
        trial.add("answer", entry)
    assert trial.result("answer")["latency_s"]["p50"] == pytest.approx(expected_s)
