import random
from typing import get_args

import pytest

from meshtrace.records.prompts import MissReason
from meshtrace.report.wording import MISS_REASONS
from tests.support.journals import request, unexplained, write
from tests.support.shared_engines import chat_beside_a_batch_job, turn


@pytest.fixture
def journals(tmp_path):
    return lambda *files: [write(tmp_path / f"j{at}", lines) for at, lines in enumerate(files)]


@pytest.mark.parametrize("only", [(), ("--agent", "chat")], ids=["all agents", "one agent"])
def test_each_agent_has_its_share_of_the_engine_and_what_it_cost_the_others(as_json, journals, only):
    (engine,) = as_json("report", *journals(chat_beside_a_batch_job()), *only)["engines"]
    found = [(one["name"], one["share"], one["cost_others_s"], one["delayed_s"]) for one in engine["agents"]]
    assert found == [("batch", 0.9, 60, {"chat": 60}), ("chat", 0.1, 0, {})]


def test_the_terminal_and_the_page_show_shares_the_cache_and_conversations(command, journals, tmp_path):
    shown = command("report", *journals(chat_beside_a_batch_job()), "--html", tmp_path / "page")
    assert "batch 10 90% 60 s chat" in shown and "user-0 chat 5 40 s" in shown
    for text in (shown, (tmp_path / "page").read_text()):
        assert (
            "10% hit, 80% miss, 10% new. 8,000 tokens were evaluated again: digits or an id changed" in text
        )
        assert "Cost to others" in text and "user-1" in text
    assert "12:00:20 UTC" in (tmp_path / "page").read_text()


def test_every_reason_for_a_miss_has_its_words():
    assert set(MISS_REASONS) == {*get_args(MissReason), "unknown"}


def test_a_journal_without_those_figures_gets_no_shares_and_no_cache(command, as_json, journals):
    files = journals([turn(0, name="chat"), turn(5, name="batch")])
    assert [one["share"] for one in as_json("report", *files)["engines"][0]["agents"]] == [None, None]
    assert not any(words in command("report", *files) for words in ("Cost to others", "Prompt cache"))


def test_a_conversation_is_shown_turn_by_turn_in_order_across_journals(as_json, command, journals, tmp_path):
    first = [turn(0, session="a", cache=(0, 0, 500), host="pod-1"), turn(1, session="b")]
    second = [turn(30, 5, session="a", cache=(0, 500, 80, "moved"), host="pod-2")]
    files = journals(second, first)
    report = as_json("report", *files, "--session", "a")
    turns = [
        (one["turn"], one["pause_s"], one["duration_s"], one["engines"]) for one in report["session"]["turns"]
    ]
    assert turns == [(1, None, 2, ["pod-1:8000"]), (2, 28, 5, ["pod-2:8000"])]
    assert report["agents"][0]["attempts"] == 2
    shown = command("report", *files, "--session", "a", "--html", tmp_path / "page")
    assert "2 12:00:30 28 s 5 s 0 500 80 pod-2:8000" in shown
    assert "moved to another replica" in shown and "pod-2:8000" in (tmp_path / "page").read_text()


def test_an_unknown_conversation_is_an_error_that_lists_those_there_are(command, journals):
    assert "'user-0', 'user-1'" in command(
        "report", *journals(chat_beside_a_batch_job()), "--session", "x", status=2
    )
    assert "belongs to a conversation" in command("report", *journals([turn(0)]), "--session", "x", status=2)


def sidecars(replica_of, keeps=True):
    """Each sidecar's lines of 10 conversations of 12 turns. A replica holds what it has seen of each."""
    files, seen = {"pod-1": [], "pod-2": []}, {}
    for at in range(120):
        user, prompt, host = at % 10, 1000 * (at // 10 + 1), f"pod-{1 + replica_of(at)}"
        hit = seen.get((host, user), 0) * keeps
        files[host].append(turn(at * 3, session=f"u{user}", cache=(hit, 0, prompt - hit), host=host))
        seen[host, user] = prompt
    return files.values()


def test_sidecars_with_the_same_upstream_are_replicas_and_sticky_routing_gets_no_finding(as_json, journals):
    (found,) = as_json("report", *journals(*sidecars(lambda at: at % 2)))["replicas"]
    assert {one["engine"]: one["share"] for one in found["replicas"]} == {
        "pod-1:8000": 0.5,
        "pod-2:8000": 0.5,
    }
    assert not found["uneven"] and found["moves"]["moved_calls"] == found["moves"]["lost_calls"] == 0


def test_an_uneven_load_is_named_but_a_replica_that_replaced_another_is_none(command, journals):
    assert "uneven: pod-1:8000 has 90%" in command("report", *journals(*sidecars(lambda at: at % 10 == 3)))
    assert "uneven" not in command("report", *journals(*sidecars(lambda at: at >= 110)))


def test_conversations_that_move_are_followed_by_their_ids(as_json, command, journals):
    files = journals(*sidecars(lambda at: at // 10 == 5))
    moves = as_json("report", *files)["replicas"][0]["moves"]
    # The sixth turn finds nothing of 5,000 tokens. The seventh, back home, finds 5,000 of 6,000.
    assert [moves[key] for key in ("conversations", "moved_calls", "lost_calls", "lost_tokens")] == [
        10,
        20,
        10,
        50_000,
    ]
    assert "Send each conversation to one replica" in command("report", *files)


def test_routing_is_not_blamed_where_calls_that_stay_lose_the_cache_too(command, journals):
    coin = random.Random(1)
    shown = command("report", *journals(*sidecars(lambda _: coin.random() < 0.5, keeps=False)))
    assert "routing alone will not fix" in shown and "Send each" not in shown


def test_the_analyser_s_own_word_on_a_move_needs_no_id_and_counts_once_with_one(as_json, journals):
    lines = [
        turn(at * 10 + step, server=f"localhost:800{step}", cache=cache, session=session)
        for at, session in enumerate((None, "a"))
        for step, cache in enumerate([(0, 0, 900), (0, 900, 50, "moved")])
    ]
    moves = as_json("report", *journals(lines))["replicas"][0]["moves"]
    assert (moves["lost_calls"], moves["lost_tokens"]) == (2, 1800)


def calling(span_id, seconds):
    line = request(("tool:ask", 0, seconds), ("decode", seconds, 10), name="chat")
    line["spans"][1] |= {"kind": "dependency", "sent_span_id": span_id}
    return line


def called(span_id, seconds):
    return request(("tool:query", 0, seconds), name="research", service="rag", parent_span_id=span_id)


@pytest.mark.parametrize(
    ("inner", "said"),
    [
        ([called("ab", 7.2)], "research (service rag) 1 80% 90% tool: slow_tool (query)"),
        ([called("ab", 2)], "research (service rag) 1 80% 75% outside that service"),
        ([unexplained(called("ab", 7.2)) | {"parent_span_id": "ab"}], "research (service rag) 1 80% What"),
    ],
    ids=["its verdict", "the way there", "unexplained"],
)
def test_a_call_to_our_other_service_is_explained_by_that_service(command, journals, inner, said):
    shown = command("report", *journals([calling("ab", 8)], inner), "--agent", "chat")
    assert said.removesuffix(" What") in shown and ("Its own verdict" in shown) != said.endswith("What")


@pytest.mark.parametrize(
    "inner", [[called("cd", 7)], [called("ab", 7), called("ab", 1)]], ids=["none", "two"]
)
def test_without_one_certain_match_nothing_is_said_of_the_other_service(as_json, journals, inner):
    report = as_json("report", *journals([calling("ab", 8)], inner), "--agent", "chat")
    assert report["agents"][0]["sub_agents"] == []


def test_a_sub_agent_s_share_leaves_out_its_own_sub_agents_and_a_route_s_marker_is_none(as_json, journals):
    line = request(("other", 0, 10))
    spans = [("route", "request", 0, 1), ("ask", "tool", 1, 0), ("research", "request", 2, 2)]
    spans += [("search", "tool", 3, 4), ("ranker", "request", 4, 3)]
    line["spans"][1:] = [
        dict(zip(("name", "kind", "parent", "critical_s"), one, strict=True)) for one in spans
    ]
    found = as_json("report", *journals([line]))["agents"][0]["sub_agents"]
    assert {one["name"]: one["share"] for one in found} == {"research": 0.6, "ranker": 0.3}


def test_damaged_fields_are_left_out_and_names_stay_text(command, journals, tmp_path):
    lines = chat_beside_a_batch_job(host="<b>\x1b[2J")
    for line, wrong in zip(lines, (None, -1, "x", [], {"a": 1}, 1e300, True), strict=False):
        line["spans"][1] |= {"parent": wrong, "sent_span_id": wrong, "start_s": wrong}
        line["spans"][1]["call"] |= {"cache": {"hit_tokens": wrong}, "engine_s": wrong, "server": wrong}
        line["diagnosis"]["delays"] = [wrong, {"agent": wrong, "endpoint": "http://[", "seconds": 1}]
    shown = command("report", *journals(lines), "--html", tmp_path / "page")
    assert (
        "<b>\\x1b[2J:8000" in shown and "\x1b" not in shown and "<b>" not in (tmp_path / "page").read_text()
    )


def test_an_agent_with_an_engine_of_its_own_is_no_uneven_load(as_json, journals):
    lines = [turn(at * 3, server="gpu1:80", name="batch") for at in range(100)]
    lines += [turn(at * 30, server="gpu2:80", name="chat") for at in range(10)]
    assert not as_json("report", *journals(lines))["replicas"][0]["uneven"]


def test_a_verdict_names_the_tools_that_it_is_about(command, journals):
    files = journals([request((f"tool:{name}", 0, 5)) for name in ("search", "search", "rates")])
    for shown in (command("report", *files), command("top", *files)):
        assert "(search in 2, rates in 1)" in shown and "slow_tool (rates)" in shown
