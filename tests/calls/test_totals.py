"""vLLM with default flags: its replies have no timings, and its metrics page does."""

from dataclasses import replace

import pytest

from meshtrace.discovery.engine_load import parse_load
from meshtrace.engines import ENGINES
from meshtrace.records.hardware import EngineLoad
from tests.support.canned_engine import REPLIES
from tests.support.exchanges import Client, stages, stream, whole

TOTALS = {
    "finished": 1,
    "queue_s": 0,
    "prefill_s": 0.5,
    "decode_s": 2,
    "input_tokens": 41,
    "output_tokens": 8,
}


def around(**growth):
    growth = TOTALS | growth
    return EngineLoad(0, **dict.fromkeys(growth, 100)), EngineLoad(
        0, **{key: 100 + n for key, n in growth.items()}
    )


def call(reply, end_s=2.52, first_s=None, **more):
    return Client(ENGINES["vllm"]).call(reply, end_s, first_s, **{"loads": around(), **more})


def test_real_pages_give_a_call_s_timings_and_its_cached_blocks():
    pages = [parse_load((REPLIES / f"vllm-metrics-{when}.txt").read_text()) for when in ("before", "after")]
    prefill_s, decode_s = pages[1].prefill_s - pages[0].prefill_s, pages[1].decode_s - pages[0].decode_s
    found = call((REPLIES / "vllm-v1-cached.json").read_bytes(), prefill_s + decode_s + 0.02, loads=pages)
    assert stages(found) == pytest.approx(
        {"engine_queue": 0, "prefill": prefill_s, "decode": decode_s}, abs=0.01
    )
    assert (found.call.split, found.call.cached_tokens, found.call.preemptions) == ("engine", 256, 0)


@pytest.mark.parametrize("form", ["json", "stream"])
@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_every_route_is_split_streamed_or_whole(route, form):
    path = "/v1/chat/completions" if route == "chat" else f"/v1/{route}"
    reply = (REPLIES / f"vllm-v1-{route}.{form}").read_bytes()
    found = call(reply, first_s=0.52 if form == "stream" else None, path=path)
    assert (found.call.engine, stages(found)) == ("vllm", {"prefill": 0.5, "decode": 2})
    assert (found.call.input_tokens, found.call.output_tokens, found.call.decode_steps) == (41, 8, 7)


def test_a_wait_that_the_engine_does_not_report_is_still_a_queue():
    found = call(whole(41, 8), 4.8, ahead=1)
    assert stages(found) == {"engine_queue": 2.3, "prefill": 0.5, "decode": 2}
    assert not found.call.queue_reported


def test_a_wait_that_it_reports_is_marked_so():
    found = call(whole(41, 8), 4.8, loads=around(queue_s=2.28))
    assert (stages(found)["engine_queue"], found.call.queue_reported) == (2.28, True)


@pytest.mark.parametrize(
    "loads",
    [
        around(output_tokens=9),
        around(input_tokens=40),
        around(finished=0),
        around(finished=2, output_tokens=50),
        around(decode_s=9),
        around()[::-1],
    ],
    ids=["other answer", "other prompt", "nothing ended", "two calls ended", "too long", "restart"],
)
def test_totals_that_are_not_this_call_s_are_left_out(loads):
    assert call(whole(41, 8), loads=loads).call.split == "none"


def test_like_calls_that_end_together_share_the_mean():
    found = call(whole(41, 8), loads=around(**{key: 3 * value for key, value in TOTALS.items()}), ahead=2)
    assert (found.call.split, stages(found)["decode"]) == ("estimated", 2)


def test_choices_are_sequences_of_the_same_steps():
    loads = around(**{key: 3 * value for key, value in TOTALS.items()})
    for form, first_s in (("json", None), ("stream", 0.52)):
        reply = (REPLIES / f"vllm-v1-choices.{form}").read_bytes()
        found = call(reply, first_s=first_s, asked={"n": 3, "max_tokens": 8}, loads=loads).call
        assert (found.sequences, found.output_tokens, found.decode_steps) == (3, 24, 7)


def test_accepted_drafts_are_no_steps():
    found = call(whole(41, 31), loads=around(output_tokens=31, drafts=10, accepted_draft_tokens=20)).call
    assert (found.drafted, found.decode_steps) == (True, 10)


def test_drafts_that_were_counted_in_part_leave_the_steps_to_the_frames():
    before, after = around(output_tokens=31, drafts=4, accepted_draft_tokens=8)
    loads = replace(before, running=1), after
    assert call(whole(41, 31), loads=loads).call.decode_steps is None
    assert call(stream(11), first_s=0.52, loads=loads).call.decode_steps == 10
