"""Who took the engine, and what to do about that agent. The request that is judged is agent `agent`'s."""

from dataclasses import replace

import pytest

from meshtrace.calls.sharing import MOST_PEERS, Peer, sharing
from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.rivals import delays
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.records.hardware import EngineLoad
from meshtrace.records.timeline import UNTRACED, Rhythm, Rival, Sharing
from tests.diagnosis.test_sharing_an_engine import (
    DRAM,
    LONE_STEPS,
    SMALL,
    STALLS,
    TWO_PROMPTS,
    on_cpu,
    with_load,
)
from tests.support.scenes import ENDPOINT, Host, S, action, scene, seconds

ONE_SLOT = replace(SMALL, slots=1)
UNSEEN = with_load(lambda _: EngineLoad())
SHORT_ANSWER = {"decode_steps": 20, "decode_s": 0.4, "output_tokens": 21}


def queued(*rivals, facts=ONE_SLOT, wait_s=6, demand=1, **more):
    shared, ahead = Sharing(rivals=rivals, demand=demand), sum(one.at_once for one in rivals)
    figures = SHORT_ANSWER | {"sharing": shared if rivals else None, "callers_ahead": ahead} | more
    return on_cpu("engine_queue", wait_s, facts=facts, **figures)


def interval_of(*arguments, **keywords):
    timeline, runs = scene(*arguments, **keywords)
    return Account(timeline, runs, critical_times_ns(timeline.spans)).intervals[-1]


def test_a_batch_client_that_is_ahead_is_named_and_limited(driver):
    found = queued(Rival("batch", 10, ahead_s=5.4), Rival("agent", 1, ahead_s=0.6))
    assert (found.cause, found.subject) == ("overload", "batch")
    assert "mostly behind 10 calls from agent batch" in found.detail
    first = found.actions[0]
    assert (first.id, first.kind, first.text) == (
        "limit_agent:batch",
        "code",
        "Limit agent batch to 1 call at once",
    )
    assert first.saves_s == pytest.approx(5.4 * 9 / 10)


def test_a_limit_leaves_a_slot_for_each_other_caller(driver):
    found = queued(Rival("batch", 10, ahead_s=24), facts=SMALL)
    assert found.actions[0].text == "Limit agent batch to 3 calls at once"
    assert found.actions[0].saves_s == pytest.approx(6)


def test_a_limit_goes_by_what_a_full_kv_cache_holds(driver):
    host = with_load(lambda _: EngineLoad(running=37, waiting=63, kv_used_share=0.99))
    found = queued(Rival("batch", 99, ahead_s=222), facts=replace(SMALL, slots=256), engine="vllm", host=host)
    assert action(found, "limit_agent:batch").text == "Limit agent batch to 36 calls at once"


def test_one_title_call_cannot_be_limited_so_it_is_moved_or_cut_short(driver):
    found = queued(Rival("title", ahead_s=6, longest_answer_tokens=320))
    assert [(one.id, one.kind) for one in found.actions[:2]] == [
        ("move_agent:title", "code"),
        ("shrink_agent:title", "tradeoff"),
    ]
    assert found.actions[1].text == "Cap agent title's answers at 32 tokens"
    assert found.actions[1].saves_s == pytest.approx(5.4)


def test_the_seconds_lost_are_divided_among_the_agents(driver):
    rivals = (Rival("batch", 3, ahead_s=4.5), Rival("title", ahead_s=0.5))
    timeline, runs = scene(
        "engine_queue", 6, ONE_SLOT, UNSEEN, sharing=Sharing(rivals=rivals), callers_ahead=4
    )
    account = Account(timeline, runs, critical_times_ns(timeline.spans))
    found = delays((one.rule, one.claims) for one in account.entries)
    assert [(one.agent, one.endpoint) for one in found] == [
        (one, ENDPOINT) for one in ("batch", UNTRACED, "title")
    ]
    assert [one.seconds for one in found] == pytest.approx([4.5, 1, 0.5])


def test_the_moments_between_two_traced_calls_are_no_sign_of_untraced_ones(driver):
    assert [one.agent for one in queued(Rival("batch", 5, ahead_s=5.9), host=UNSEEN).delays] == ["batch"]


def test_untraced_callers_are_not_told_to_move_since_they_may_be_this_service_s_other_hosts(driver):
    found = queued(facts=SMALL, host=with_load(lambda _: EngineLoad(running=4)))
    assert (found.cause, found.subject) == ("overload", UNTRACED)
    assert not [one for one in found.actions if "_agent" in one.id]


def test_a_wait_at_an_engine_whose_other_slots_are_idle_is_no_queue(driver):
    assert queued(facts=SMALL, host=with_load(lambda _: EngineLoad(running=1))).cause == "unknown"


def test_untraced_callers_are_not_blamed_where_no_other_process_was_connected(driver):
    found = queued(engine="ollama", queue_reported=True, host=with_load(lambda _: EngineLoad(connections=0)))
    assert found.subject != UNTRACED


@pytest.mark.parametrize(
    ("demand", "text", "saves_s"), [(1, "Add 1 replica", 6 * 6 / 10.5), (2, "Add 2 replicas", 6 * 8 / 10.5)]
)
def test_an_agent_that_is_its_own_rival_gets_a_count_of_replicas(driver, demand, text, saves_s):
    found = action(queued(Rival("agent", 11, ahead_s=6), demand=demand), "more_replicas")
    assert (found.kind, found.text.partition(" of ")[0]) == ("hardware", text)
    assert found.saves_s == pytest.approx(saves_s)


def test_a_cpu_gets_more_slots_only_for_a_short_call_behind_a_long_one(driver):
    assert action(queued(Rival("agent", 3, ahead_s=1.2), wait_s=1.2), "more_slots") is None
    first = queued(Rival("agent", ahead_s=6)).actions[0]
    assert (first.id, first.setting.proposed) == ("more_slots", "2")


def test_the_agent_that_fills_the_batch_is_limited(driver):
    sharing = Sharing(decoding=3, rivals=(Rival("batch", 3, decoding_s=24),))
    found = on_cpu("decode", 8, 96, baseline=LONE_STEPS, sharing=sharing)
    assert (found.cause, found.subject) == ("batching", "batch")
    assert found.actions[0].text == "Limit agent batch to 1 call at once"
    assert found.actions[0].saves_s == pytest.approx(seconds(found)["batching"] * 2 / 3)


def test_the_agent_whose_prompts_stopped_an_answer_is_moved(driver):
    sharing = replace(TWO_PROMPTS, rivals=(Rival("index", 2, prompts_s=16, longest_prompt_tokens=1700),))
    found = on_cpu("decode", 17.7, 96, rhythm=Rhythm(0.02, STALLS), sharing=sharing)
    assert (found.subject, found.actions[0].id) == ("index", "move_agent:index")
    assert found.detail.endswith("prompts from agent index, the longest with 1,700 new tokens")


def test_a_wait_behind_an_untraced_prompt_shows_in_the_engine_s_count(driver):
    host = with_load(lambda now_s: EngineLoad(running=1, waiting=0, prompt_tokens=900 * (now_s > 2)))
    found = queued(facts=replace(SMALL, slots=None), wait_s=2, engine="vllm", host=host)
    assert (found.cause, found.subject) == ("prefill_interference", UNTRACED)


def test_a_late_first_token_with_no_timings_goes_to_the_prompts_that_the_engine_counted(driver):
    host = with_load(lambda now_s: EngineLoad(running=1, waiting=0, prompt_tokens=1400 * (now_s > 1.6)))
    facts = replace(SMALL, slots=None)
    found = on_cpu("prefill", 1.2, facts=facts, host=host, engine="vllm", split="arrival", **SHORT_ANSWER)
    assert (found.cause, found.subject) == ("prefill_interference", UNTRACED)


def test_without_evidence_of_being_alone_the_excess_over_the_baseline_is_unknown(driver):
    found = on_cpu("decode", 6, 96, baseline=LONE_STEPS, host=UNSEEN)
    assert found.cause == "unknown" and "other processes" in found.detail
    assert seconds(found)["compute"] == pytest.approx(96 * 0.02)
    assert "slower_than_usual" not in found.warnings


@pytest.mark.parametrize(("duration_s", "baseline"), [(6, None), (2, LONE_STEPS)])
def test_a_lone_user_s_ordinary_call_needs_no_such_evidence(driver, duration_s, baseline):
    assert set(seconds(on_cpu("decode", duration_s, 96, baseline=baseline, host=UNSEEN))) == {"compute"}


@pytest.mark.parametrize(
    ("engine", "slots", "load", "alone"),
    [
        ("llama.cpp", 4, None, False),
        ("llama.cpp", 4, EngineLoad(running=1), True),
        ("llama.cpp", 4, EngineLoad(running=2), False),
        ("llama.cpp", 1, None, True),
        ("ollama", None, None, True),
        ("ollama", 4, EngineLoad(connections=0), True),
        ("ollama", 4, EngineLoad(connections=1), False),
        ("unknown", None, None, False),
    ],
)
def test_what_shows_that_a_call_was_alone(driver, engine, slots, load, alone):
    host = Host(2, accelerated=False, load=lambda _: load or EngineLoad())
    assert (
        interval_of("decode", 2, replace(SMALL, slots=slots), host, DRAM, 40, engine=engine).was_alone
        is alone
    )


@pytest.mark.parametrize(("running", "agents"), [(3, {"batch"}), (5, {"batch", UNTRACED})])
def test_a_traced_call_in_its_prefill_is_not_taken_for_an_untraced_one(driver, running, agents):
    sharing = Sharing(decoding=1, rivals=(Rival("batch", 2, prompts_s=8, decoding_s=8),))
    host = with_load(lambda _: EngineLoad(running=running))
    found = on_cpu("decode", 8, 96, baseline=LONE_STEPS, sharing=sharing, host=host)
    assert {one.agent for one in found.delays} == agents


def behind(agents):
    """A call that waits while one call of each of these agents is served, for a second."""
    own = Peer(100, (len(agents) + 1) * S, 0, served_ns=len(agents) * S)
    peers = [Peer(0, (at + 1) * S, 0, agent=agent, served_ns=at * S + 1) for at, agent in enumerate(agents)]
    return queued(wait_s=len(agents), sharing=sharing(own, peers[:MOST_PEERS]), callers_ahead=len(agents))


def test_a_crowd_of_traced_agents_has_no_culprit_and_is_not_taken_for_untraced_callers(driver):
    found = behind([f"agent {number}" for number in range(20)])
    assert "behind 20 calls" in found.detail and not any("_agent" in one.id for one in found.actions)
    assert [one.seconds for one in found.delays] == pytest.approx([1] * 8, rel=0.01)


def test_a_batch_of_more_calls_than_are_looked_at_is_still_that_agent_s(driver):
    found = behind(["batch"] * 400)
    assert (found.subject, [one.agent for one in found.delays]) == ("batch", ["batch"])
