from itertools import accumulate

import pytest

from meshtrace.calls.rhythm import RhythmTracker
from meshtrace.calls.sharing import Peer, sharing

MS = 1_000_000


def rhythm_of(gaps_ms, piece=500):
    times_ns, tracker = list(accumulate((gap * MS for gap in gaps_ms), initial=0)), RhythmTracker()
    for at in range(0, len(gaps_ms), piece):
        some = times_ns[at : at + piece + 1]
        tracker.add(some[:-1], some[1:])
    return tracker.rhythm(0, times_ns[-1])


def test_a_steady_slow_stream_has_no_long_gaps():
    found = rhythm_of([180, 200, 220] * 30)
    assert (found.usual_gap_s, found.long_gaps) == (0.2, ())


def test_a_stall_is_kept_with_its_time():
    found = rhythm_of([20] * 10 + [8000] + [20] * 80)
    assert (found.usual_gap_s, found.long_gaps) == (0.02, ((200 * MS, 8200 * MS),))


def test_a_stall_straight_after_the_first_token_is_kept_though_it_is_reported_alone():
    tracker, ends_ns = RhythmTracker(), range(8020 * MS, 10_000 * MS, 20 * MS)
    tracker.add([0], [8000 * MS])
    tracker.add([end_ns - 20 * MS for end_ns in ends_ns], ends_ns)
    assert tracker.rhythm(0, ends_ns[-1]).long_gaps == ((0, 8000 * MS),)


def test_a_long_stream_keeps_its_longest_stalls_and_the_sum_of_the_rest():
    found = rhythm_of(([20] * 99 + [520]) * 1000)
    assert len(found.long_gaps) == 32 and found.more_long_gaps_s == pytest.approx(968 * 0.5)


def peer(start_ms, prefill_ms, decode_ms, end_ms, tokens=1000):
    return Peer(
        start_ms * MS, end_ms * MS, tokens, (prefill_ms * MS, decode_ms * MS), (decode_ms * MS, end_ms * MS)
    )


CALL = peer(1000, 1000, 1100, 5100)


def test_a_call_that_was_alone_shares_nothing():
    assert sharing(CALL, [peer(0, 0, 100, 900), peer(5200, 5200, 5300, 6000)]) is None


def test_others_count_for_the_part_of_the_decode_that_they_shared():
    found = sharing(CALL, [peer(0, 0, 100, 9000), peer(2000, 2000, 3100, 9000, tokens=700)])
    assert (found.decoding, found.prompts, found.prompt_tokens) == (1.5, ((2000 * MS, 3100 * MS),), 700)


def test_a_call_whose_first_token_came_after_this_one_s_end_may_only_have_waited():
    found = sharing(CALL, [peer(2000, 2000, 5400, 9000)])
    assert (found.decoding, found.prompts) == (0, ())
