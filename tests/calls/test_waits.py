"""A wait beside the engine's timings may be a load. Ollama 0.40's replies are written from its source."""

import pytest

from meshtrace.engines import ENGINES
from meshtrace.records.hardware import ProcessReading
from meshtrace.units import to_ns
from tests.support.exchanges import Client, stages, stream, whole

TIMED = {"prompt_ms": 200, "predicted_ms": 1000, "predicted_n": 50}


def llama(cached=0):
    return whole(40, 50, timings=TIMED | {"prompt_n": 40 - cached, "cache_n": cached})


def ollama_0_40(cached=0):
    usage = {
        "prompt_tokens": 3000,
        "completion_tokens": 50,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    return stream(50, usage, system_fingerprint="fp_ollama", timings=TIMED | {"prompt_n": 3000})


def test_a_router_that_starts_a_process_loads_a_model():
    found = Client().call(llama(), 4.2, child_s=0.3, cores_before=0)
    assert stages(found) == {"model_load": 3, "prefill": 0.2, "decode": 1}


def test_a_swap_waits_for_the_calls_to_the_other_model():
    found = Client().call(llama(), 6.2, child_s=2.1, peers_s=[2], cores_before=2)
    assert stages(found) == {"engine_queue": 2, "model_load": 3, "prefill": 0.2, "decode": 1}


def test_a_call_that_arrives_during_a_load_waits_for_it():
    client = Client()
    client.call(llama(), 4.2, child_s=0.3, cores_before=0)
    client.now_s -= 4.2 + 2 - 1  # A second after the first call began.
    found = client.call(llama(), 4.4, child_s=-0.7, peers_s=[3.2], cores_before=1)
    assert stages(found) == {"model_load": 2, "engine_queue": 1.2, "prefill": 0.2, "decode": 1}


@pytest.mark.parametrize(
    ("model", "cached", "phase"),
    [("other", 0, "model_load"), ("other", 9, "engine_queue"), ("m", 0, "engine_queue")],
)
def test_on_another_host_a_swap_shows_by_a_new_model_with_an_empty_cache(model, cached, phase):
    client = Client()
    client.call(llama(), 1.2)
    assert stages(client.call(llama(cached), 4.2, asked={"model": model}))[phase] == 3


@pytest.mark.parametrize("child_s", [None, 0.1], ids=["unseen", "seen"])
def test_ollama_0_40_s_timings_leave_a_load_over(child_s):
    found = Client().call(ollama_0_40(), 3.2, 2.2, child_s=child_s)
    assert (found.call.engine, stages(found)) == ("ollama", {"model_load": 2, "prefill": 0.2, "decode": 1})


def test_with_the_same_runner_as_before_it_is_a_queue():
    assert stages(Client().call(ollama_0_40(), 3.2, 2.2, child_s=-60))["engine_queue"] == 2


def test_ollama_0_40_counts_cached_tokens_among_the_evaluated():
    call = Client().call(ollama_0_40(cached=2900), 1.22, 0.22).call
    assert (call.split, call.input_tokens, call.cached_tokens) == ("engine", 3000, 2900)


def samples(client, cores):
    """One figure for each quarter of a second of the client's next call."""
    return [
        (to_ns(client.now_s + 2 + at / 4), ProcessReading((1,), cpu_s=sum(cores[:at]) / 4))
        for at in range(len(cores) + 1)
    ]


@pytest.mark.parametrize(
    ("cores", "wait_ticks", "phases"),
    [
        ([0, 0, 0, 2, 2], 3, ["transport"]),
        ([0, 1, 2, 1, 0], 3, ["transport"]),  # Half of the delay is on the way back.
        ([2, 2, 2, 2, 2], 3, ["engine_queue"]),
        ([0.1, 0.1, 0.1, 0.1, 0.1], 3, ["engine_queue"]),  # Held to a quota.
        ([0, 2, 2, 2, 2, 2, 2, 2], 6, ["transport", "engine_queue"]),
        ([1, 2, 2], 1, ["model_unsplit"]),  # Too short for any tick to tell.
    ],
)
def test_a_wait_is_a_queue_only_while_the_engine_works(cores, wait_ticks, phases):
    client, reply = Client(), whole(40, 20, timings={"prompt_ms": 100, "predicted_ms": 400})
    found = client.call(reply, len(cores) / 4, process=samples(client, cores))
    assert list(stages(found)) == [*phases, "prefill", "decode"]
    assert [(wait.end_ns - wait.start_ns) / 250e6 for wait in found.call.waits] == [wait_ticks]


@pytest.mark.parametrize(
    ("cores", "outside_s"),
    [([0, 0, 0, 2, 2], 0.75), ([0] * 5, None)],
    ids=["late", "another process served it"],
)
def test_with_no_timings_the_time_before_the_engine_began_is_outside_it(cores, outside_s):
    client = Client(ENGINES["vllm"])
    assert (
        stages(client.call(whole(40, 20), 1.25, process=samples(client, cores))).get("transport") == outside_s
    )
