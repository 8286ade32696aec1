from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from meshtrace.engines import ENGINES
from tests.support.canned_engine import recorded
from tests.support.exchanges import Client, new_text, stages, stream, whole


def test_a_whole_reply_that_is_read_late_keeps_its_phases():
    found = Client().call(recorded("llama-v1-chat.json"), 0.052, read_s=3)
    assert stages(found) == {"prefill": 0.01, "decode": 0.04}


def test_a_load_after_the_options_changed_is_a_reload():
    client = Client()
    cold = recorded("ollama-cold.json", load_duration=450_000_000, total_duration=500_000_000)
    first, second, third = (
        client.call(reply, 0.5, asked={"options": {"num_ctx": context}}, path="/api/chat")
        for reply, context in ((cold, 2048), (cold, 4096), (recorded("ollama-chat.json"), 4096))
    )
    assert [stages(one).get("model_load") for one in (first, second, third)] == [0.45, 0.45, None]
    assert (first.call.reloaded_by, second.call.reloaded_by) == (None, "options")


SHARES = st.floats(0, 1)
ANY_CALL = st.fixed_dictionaries(
    {
        "tokens": st.tuples(st.sampled_from([0, 1, 40, 3000, 10**17]), st.sampled_from([0, 1, 2, 60])),
        "end_s": st.sampled_from([0, 1e-6, 0.05, 2, 300]),
        "first": st.none() | SHARES,
        "peers": st.lists(st.floats(0.01, 0.99), max_size=3).map(sorted),
        "child": st.none() | st.floats(-1, 1),
        "cores_before": st.sampled_from([None, 0, 2]),
        "cached": st.sampled_from([None, 0, 39, 5000]),
    }
)


@settings(max_examples=40)
@given(st.sampled_from([None, *ENGINES]), st.sampled_from([None, 1, 4]), st.lists(ANY_CALL, max_size=6))
def test_whatever_is_known_the_stages_are_in_order_and_inside_the_call(name, slots, calls):
    client = Client(ENGINES.get(name), slots)
    for call in calls:
        (input_tokens, output_tokens), end_s = call["tokens"], call["end_s"]
        streamed = call["first"] is not None and output_tokens > 0
        usage = {"prompt_tokens_details": {"cached_tokens": call["cached"]}}
        start_ns = (client.now_s + 2) * 1e9
        found = client.call(
            stream(output_tokens) if streamed else whole(input_tokens, output_tokens, usage=usage),
            end_s,
            call["first"] * end_s if streamed else None,
            {"messages": [{"content": new_text(min(input_tokens, 80))}]},
            peers_s=[share * end_s for share in call["peers"]],
            child_s=call["child"] and call["child"] * end_s,
            cores_before=call["cores_before"],
        )
        edges_ns = [edge for _, *interval in found.layout.stages for edge in interval]
        assert all(one <= later for one, later in pairwise([start_ns - 9, *edges_ns, client.now_s * 1e9 + 9]))
