"""From the requests to the advice, on an engine whose true hits are known."""

import json
import random
import uuid

import pytest

from meshtrace.engines.options import COMPLETE
from meshtrace.records.model import KvLayers, ModelFacts, SettingChange
from tests.support.caching_engine import CachingEngine, prose, said
from tests.support.exchanges import Client, whole
from tests.support.scenes import Host, judge

RULES = prose(600)
TOOLS = [{"name": f"tool_{name}", "description": prose(150)} for name in "abcdef"]


@pytest.fixture(params=[True, False], ids=["counted", "timed"])
def counts(request, driver):
    return request.param


def missed(call):
    return call.cache.miss_tokens if call.cache else 0


def first_action(engine):
    found = engine.diagnosis()
    assert found.cause == "prefix_cache_miss"
    return found.detail, found.actions[0]


def turns(engine, rewrite, count=4, **more):
    """A conversation whose client rewrites what it sends."""
    history = []
    for turn in range(count):
        history.append(said("user", prose(200)))
        call = engine.ask(rewrite(turn, history), **more)
        history.append(engine.answer)
    return call


@pytest.mark.parametrize("block", [1, 128])
def test_conversations_that_the_engine_keeps_have_no_miss(counts, block):
    engine, chats = CachingEngine(counts, block=block), [[said("system", RULES)] for _ in range(30)]
    calls = [(engine.chat(chat), engine.hit) for _ in range(4) for chat in chats]
    assert not any(missed(call) for call, _ in calls)
    assert all(call.cache.hit_tokens == pytest.approx(hit, abs=block + 10) for call, hit in calls[60:])
    assert [call.reuse.conversation for call, _ in calls] == [*range(1, 31)] * 4
    assert [call.reuse.follows for call, _ in calls[30:]] == [*range(1, 91)]


@pytest.mark.parametrize("shared", [0, 1500])
@pytest.mark.parametrize("count", [2, 5, 40])
def test_conversations_that_take_turns_push_each_other_out(counts, count, shared):
    engine, system = CachingEngine(counts, prompts=1), said("system", prose(shared))
    engine.settings = {"--cache-ram": "0"}
    chats = [[system] for _ in range(count)]
    for _ in range(4):
        calls = [engine.chat(chat, 300) for chat in chats]
        assert len(chats[0]) == 3 or all(call.cache.reason == "evicted" for call in calls)
    detail, action = first_action(engine)
    assert f"{count - 1} other conversation" in detail
    assert calls[-1].cache.hit_tokens == pytest.approx(engine.hit, rel=0.1, abs=20)
    if counts:
        assert (action.kind, action.setting.name) == ("setting", "--cache-ram")
        assert "memory to spare" in action.text
    else:  # More slots do not keep Ollama's chats.
        assert (action.id, action.kind, action.setting) == ("prefix_cache", "tradeoff", None)


@pytest.mark.parametrize(
    "stamp",
    [
        lambda turn: f"9:{5 * turn}:07 {'AP'[turn % 2]}M",
        lambda turn: f"{7**turn}",
        lambda turn: f"0{uuid.UUID(int=random.Random(turn).getrandbits(128))}",
    ],
    ids=["clock", "counter", "id"],
)
@pytest.mark.parametrize("has_history", [True, False])
def test_a_clock_in_the_system_prompt_is_found_by_its_place(counts, stamp, has_history):
    engine, start = CachingEngine(counts), "You are a careful helper for our bank. Be brief. It is now: "

    def rewrite(turn, history):
        return [said("system", f"{start}{stamp(turn)}. {RULES}"), *history[0 if has_history else -1 :]]

    call = turns(engine, rewrite)
    detail, action = first_action(engine)
    assert "digits changed in the system prompt, at about character 60" in detail
    assert (action.id, action.kind) == ("stable_prefix", "code")
    assert call.reuse.conversation == (1 if has_history else 4)
    assert call.cache.new_tokens < 400


def test_a_sliding_window_drops_turns(counts):
    engine = CachingEngine(counts)
    call = turns(engine, lambda _, history: [said("system", RULES), *history[-7:]], 6)
    detail, action = first_action(engine)
    assert "earlier turns were dropped from message 1 on" in detail and action.text.startswith("Drop old")
    assert call.reuse.conversation == 1


def test_an_edited_message_is_named(counts):
    engine = CachingEngine(counts)

    def rewrite(turn, history):
        return [*history[:2], said("user", "Never mind."), *history[3:]] if turn == 5 else history

    turns(engine, rewrite, 6)
    assert "the text changed in message 3, at the start" in first_action(engine)[0]


def test_tools_in_another_order(counts):
    engine = CachingEngine(counts)
    for tools in (TOOLS, TOOLS[::-1]):
        engine.ask([said("system", prose(12) if not tools else "Be brief."), said("user", prose(30))], tools)
    assert "the order changed in the tools" in first_action(engine)[0]


def test_a_history_that_outgrows_the_context_needs_a_larger_one(driver):
    engine, chat = CachingEngine(counts=False, context=1024), [said("system", prose(60))]
    calls = [engine.chat(chat) for _ in range(9)]
    assert not any(map(missed, calls[:3])) and calls[-1].cache.reason == "truncated"
    true_tokens = sum(len(one["content"].split()) + 1 for one in chat[:-1])
    assert calls[-1].reuse.sent_tokens == pytest.approx(true_tokens, rel=0.1)
    change = first_action(engine)[1].setting
    assert (change.name, change.current) == ("num_ctx", "1024") and int(change.proposed) > true_tokens


def test_reasoning_that_the_template_drops_is_no_eviction(counts):
    engine, chat = CachingEngine(counts), [said("system", RULES), said("user", prose(30))]
    for _ in range(4):
        assert not missed(engine.ask(chat))
        chat += [engine.answer | {"reasoning_content": prose(12)}, said("tool", prose(300))]
    engine.ask(chat)
    chat.append(engine.answer)
    assert engine.chat(chat, 24).cache.reason == "reasoning"
    assert "reasoning, from message 2 on" in first_action(engine)[0]


@pytest.mark.parametrize(
    "prompt",
    [
        lambda: [said("user", f"{prose(30)} {RULES}")],
        lambda: [said("system", prose(30)), said("user", RULES)],
        lambda: [said("user", prose(30)), said("assistant", "Reading it."), said("tool", RULES)],
        lambda: [said("user", RULES, images=[uuid.uuid4().hex])],
        lambda: [said("user", " ".join(one["description"] for one in random.sample(TOOLS, 4)) + prose(12))],
    ],
    ids=["after a question", "after other instructions", "as a result", "after an image", "retrieved"],
)
def test_a_document_that_conversations_share_is_no_miss(counts, prompt):
    engine = CachingEngine(counts)
    random.seed(0)
    assert not any(missed(engine.ask(prompt())) for _ in range(8))


def test_dense_text_after_a_shared_system_prompt_is_no_miss(counts):
    engine, draw = CachingEngine(counts), random.Random(0)
    for _ in range(6):
        table = " ".join(draw.choices("0123456789,", k=3000))
        assert not missed(engine.ask([said("system", RULES), said("user", table)]))


def test_a_conversation_from_yesterday_is_no_miss(counts):
    engine, chat = CachingEngine(counts, prompts=1), []
    for one in (chat, []):
        engine.chat(one, 600)
    engine.client.now_s += 86_400
    call = engine.chat(chat)
    assert (call.cache.hit_tokens <= 1, call.cache.miss_tokens, call.reuse.conversation) == (True, 0, 1)


def test_what_an_engine_lost_by_a_restart_is_no_miss(counts):
    engine, chats = CachingEngine(counts), ([], [])
    for chat in chats * 2:
        engine.chat(chat, 600)
    engine.held.clear()
    engine.client.known["engine_started_ns"] = round((engine.client.now_s + 1) * 1e9)
    assert [missed(engine.chat(chat)) for chat in chats] == [0, 0]
    engine.held.clear()
    assert missed(engine.chat(chats[0])) > 1000


def test_an_engine_that_reports_its_hits_had_none_where_it_reports_none():
    client, asked = Client(), {"messages": [said("user", RULES)]}
    usages = [{}, {}, {"prompt_tokens_details": {"cached_tokens": 592}}, {}]
    calls = [client.call(whole(600, 1, usage=usage), 1, asked=asked).call for usage in usages]
    assert [call.cached_tokens for call in calls] == [None, None, 592, 0] and missed(calls[-1]) == 600
    other_route = client.call(whole(600, 1), 1, asked={"prompt": RULES}, path="/v1/completions")
    assert other_route.call.cached_tokens is None


def test_a_cache_that_has_room_is_not_enlarged(driver):
    engine, chat = CachingEngine(prompts=1), []
    engine.settings = {COMPLETE: ""}
    for one in (chat, [], chat):
        engine.chat(one, 600 if not one else 24)
    found = engine.diagnosis()
    assert found.cause == "prefix_cache_miss" and "prefix_cache" not in {one.id for one in found.actions}


def test_a_long_message_whose_start_changed_after_a_long_history_is_a_miss(counts):
    engine, history = CachingEngine(counts), [said("user", prose(9000)), said("assistant", prose(9000))]
    for turn in range(3):
        call = engine.ask([*history, said("user", f"Try {turn}. {RULES * 2}")])
    assert missed(call) == pytest.approx(1200, rel=0.15) and call.cache.reason == "digits"


def test_calls_that_run_together_could_not_share_their_prefix():
    engine = CachingEngine(prompts=0)
    for _ in range(3):
        engine.client.now_s = 1000
        assert not missed(engine.ask([said("system", RULES), said("user", prose(30))]))
    assert missed(engine.ask([said("system", RULES), said("user", prose(30))]))


def test_a_prompt_that_the_engine_had_from_someone_else_is_not_said_to_be_evaluated(driver):
    engine, other, chat = CachingEngine(counts=False), CachingEngine(counts=False), []
    other.held = engine.held
    for _ in range(2):
        engine.chat([], 600)
    other.chat(chat, 2400)
    assert engine.chat(chat, 100).cache is None
    evidence = {one.name: one.value for one in engine.diagnosis().evidence}
    assert evidence["prefill_rate"] == pytest.approx(400, rel=0.1)


def test_a_second_run_of_the_app_takes_no_rate_from_a_prompt_that_was_still_cached(driver):
    engine, chat = CachingEngine(counts=False), [said("system", RULES)]
    engine.held.append(["system", *RULES.split()])
    assert not any(missed(engine.chat(chat, 24)) for _ in range(5))


@pytest.mark.parametrize("one_analyser", [True, False], ids=["app", "sidecars"])
def test_turns_that_go_to_each_replica_in_turn_have_moved(counts, one_analyser):
    first = CachingEngine(counts)
    second = CachingEngine(counts, client=first.client if one_analyser else None, url="http://other")
    chat = [said("system", RULES)]
    first.chat([])
    calls = [(first, second)[turn % 2].chat(chat, 900 - 80 * turn) for turn in range(9)]
    assert [call.cache.reason for call in calls[2 if one_analyser else 6 :: 2]] == ["moved"] * (
        4 if one_analyser else 2
    )
    assert first_action(first)[1].id == "session_affinity"


def test_unseen_turns_have_moved_only_where_the_agent_s_conversations_are_known_to_move():
    here, there = CachingEngine(), CachingEngine()

    def arrives(system):
        chat = [said("system", system)]
        there.chat(chat)
        return here.chat(chat).cache.reason

    assert arrives(RULES) is None  # It may have begun before we did.
    here.client.now_s += 3600
    assert arrives(RULES) is None  # They may be examples.
    chat = [said("system", RULES)]
    for replica in (here, *(there, here) * 3):
        replica.chat(chat)
    assert (arrives(RULES), arrives(prose(100))) == ("moved", None)


def test_an_answer_that_the_app_wrote_itself_has_not_moved(counts):
    engine, chat = CachingEngine(counts), [said("system", RULES)]
    for turn in range(12):
        if turn % 4 == 1:
            chat += [said("user", prose(900)), said("assistant", "Ok, I have read those files.")]
        assert not missed(engine.chat(chat))


def test_a_history_that_was_summarised_is_no_miss(counts):
    engine, chat = CachingEngine(counts), []
    for _ in range(20):
        engine.chat(chat)
    assert not missed(engine.chat([said("user", prose(100)), *chat[-7:]]))


def test_examples_from_a_pool_never_move(counts):
    engine, draw = CachingEngine(counts), random.Random(0)
    pool = [[said("user", prose(60)), said("assistant", prose(60))] for _ in range(8)]
    for _ in range(60):
        engine.client.now_s += 100
        examples = [one for pair in draw.sample(pool, draw.randint(2, 4)) for one in pair]
        assert not missed(engine.ask([said("system", RULES), *examples, said("user", prose(60))]))


@pytest.mark.parametrize("gap", ["another model", "a skipped call"])
def test_a_turn_that_went_to_no_replica_has_not_moved(gap):
    engine, chat = CachingEngine(), []
    other = CachingEngine(client=engine.client if gap == "another model" else None)
    engine.chat(chat)
    chat.append(said("user", prose(200)))
    other.ask(chat, model="larger")
    chat.append(other.answer)
    if gap == "a skipped call":
        engine.client.history.skip_call(engine.url, "m", round((engine.client.now_s + 1) * 1e9))
    assert not missed(engine.chat(chat))


def claude_code(turn, history):
    header = f"x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch={turn}a690;"
    return [said("system", f"{header}\n{RULES}"), *history]


def aider(_, history):
    repo_map = f"Here are summaries of some files present in my git repository.\n{prose(100)}"
    return [said("system", RULES), said("user", repo_map), said("assistant", "Ok."), *history]


def opencode(turn, history):
    result = said("tool", "[Old tool result content cleared]" if turn == 3 else RULES)
    return [said("system", "You are opencode, an agent."), history[0], result, *history[1:]]


def open_webui(_, history):
    context = f"### Task:\nRespond to the user query using the provided context.\n{RULES}\n"
    return [*history[:-1], said("user", context + history[-1]["content"])]


@pytest.mark.parametrize(
    ("client", "name", "value"),
    [
        (claude_code, "CLAUDE_CODE_ATTRIBUTION_HEADER", "0"),
        (aider, "--map-refresh", "files"),
        (opencode, "OPENCODE_DISABLE_PRUNE", "true"),
        (open_webui, "RAG_SYSTEM_CONTEXT", "true"),
    ],
)
def test_a_well_known_client_s_own_switch_is_named(counts, client, name, value):
    engine = CachingEngine(counts)
    turns(engine, client)
    assert first_action(engine)[1].setting == SettingChange(name, None, value)


def test_a_header_that_the_engine_strips_is_no_miss(counts):
    engine = CachingEngine(counts)
    render = engine._render
    engine._render = lambda *asked: [one for one in render(*asked) if not one.startswith("cch=")]
    assert not missed(turns(engine, claude_code, 6))


def diagnosis_of(engine, facts, host):
    call = {name: getattr(engine.call, name) for name in ("input_tokens", "cached_tokens", "reuse")}
    return judge("prefill", engine.prefill_s, facts, host, **call)


@pytest.mark.parametrize(
    ("first", "second", "is_cut"), [(365, 373, True), (365, 384, False), (320, 328, False)]
)
def test_a_count_that_grows_by_less_than_the_turn_shows_the_first_cut(first, second, is_cut):
    """The first case is from a real Ollama. In the last, the turn fits, so the client cut the answer."""
    client, answer = Client(), said("assistant", "It rained all day.")
    chat = [said("user", "Go on. " * 100), said("assistant", "Very well."), said("user", "Say more. " * 20)]
    for tokens in (first, second):
        frame = {"message": answer, "done": True, "prompt_eval_count": tokens, "eval_count": 6}
        frame |= {"prompt_eval_duration": 10**9, "eval_duration": 10**8, "total_duration": 11 * 10**8}
        asked = {"messages": chat, "options": {"num_ctx": 384}}
        call = client.call(json.dumps(frame).encode(), 1.1, asked=asked, path="/api/chat").call
        chat = [*chat, answer, said("user", "And then?")]
    assert (call.reuse.broken and call.reuse.broken.reason) == ("truncated" if is_cut else None)


def test_a_stable_prefix_also_saves_the_contention_of_the_work_that_it_avoids(driver):
    engine = CachingEngine()
    turns(engine, lambda turn, history: [said("system", f"It is 9:0{turn}. {RULES}"), *history])
    hosts = Host(2, accelerated=False), Host(2, accelerated=False, run_queue_s=1, host={"cpu_busy_s": 4})
    calm, busy = (diagnosis_of(engine, ModelFacts(270_000_000), host) for host in hosts)
    assert "cpu_contention" in {part.cause for part in busy.breakdown}
    saved_s = [
        next(one.saves_s for one in each.actions if one.id == "stable_prefix") for each in (calm, busy)
    ]
    assert saved_s[1] == pytest.approx(saved_s[0])


def test_a_prompt_lost_with_no_other_conversation_asks_for_no_larger_cache(driver):
    engine, chat = CachingEngine(prompts=0), []
    for words in (600, 24):
        engine.chat(chat, words)
    facts = ModelFacts(270_000_000, kv=(KvLayers(1000, 512, "sliding"),), settings={"--cache-ram": "0"})
    found = diagnosis_of(engine, facts, Host(2, accelerated=False))
    assert "a sliding window" in found.detail and "prefix_cache" not in {one.id for one in found.actions}


def test_documents_retrieved_into_the_system_prompt_in_any_order_are_no_miss(counts):
    engine, documents = CachingEngine(counts), [prose(200) for _ in range(6)]
    for chosen in ((0, 1, 2, 3), (2, 4, 1, 0), (3, 2, 5, 1), (5, 0, 4, 2)):
        system = said("system", "\n".join(["Use these.", *(documents[at] for at in chosen)]))
        assert not missed(engine.ask([system, said("user", prose(20))]))
