"""Real vLLM, with no flag that concerns timings or cached tokens."""

import threading
import time
import uuid
from pathlib import Path

import pytest

from meshtrace.discovery.engine_load import parse_load
from meshtrace.engines import ENGINES
from meshtrace.engines.metadata import Metadata
from meshtrace.models import safetensors
from tests.support import other_languages, real_engines
from tests.support.clients import COMPATIBLE, MESSAGES
from tests.support.real_engines import http
from tests.support.traced import calls

ROUTES = {
    COMPATIBLE: {"messages": MESSAGES, "max_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 16},
    "/v1/responses": {"input": MESSAGES[0]["content"], "max_output_tokens": 16},
}


@pytest.fixture(scope="module")
def vllm():
    with real_engines.vllm() as server:
        yield server


def ask(server, path=COMPATIBLE, **more):
    http(server.url + path, {"model": "smol", "temperature": 0, **ROUTES[path], **more})


def totals(server):
    return parse_load(http(f"{server.url}/metrics").decode())


def long_prompt(sentences):
    return [{"role": "user", "content": f"{uuid.uuid4()} {'The keeper climbs the stairs. ' * sentences}"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_lone_call_gets_the_engine_s_own_timings(vllm, traced, path, stream):
    ask(vllm)
    traced.all()
    before = totals(vllm)
    ask(vllm, path, stream=stream)
    entry, after = traced.all()[-1], totals(vllm)
    expected = {"engine": "vllm", "split": "engine", "output_tokens": 16, "decode_steps": 15}
    assert calls(entry)[0]["call"].items() >= expected.items()
    own = after.prefill_s - before.prefill_s, after.decode_s - before.decode_s
    assert (entry["phases_s"]["prefill"], entry["phases_s"]["decode"]) == pytest.approx(own, rel=0.05)


def test_cached_blocks_are_a_hit(vllm, traced):
    messages = long_prompt(45)
    for _ in range(2):
        ask(vllm, messages=messages, max_tokens=2)
    entry = traced.all()[-1]
    assert calls(entry)[0]["call"]["cached_tokens"] == 256
    assert "prefix_cache_miss" not in {part["cause"] for part in entry["diagnosis"]["breakdown"]}


def test_a_short_call_behind_a_long_prefill_has_waited(vllm, traced):
    ask(vllm)
    long = threading.Thread(target=ask, args=[vllm], kwargs={"messages": long_prompt(200), "stream": True})
    long.start()
    time.sleep(0.3)
    ask(vllm, max_tokens=2, stream=True)
    long.join()
    short = min(traced.all()[1:], key=lambda entry: calls(entry)[0]["call"]["prompt_words"])
    assert (short["diagnosis"]["phase"], short["diagnosis"]["cause"]) == (
        "engine_queue",
        "prefill_interference",
    )


def test_a_bfloat16_file_that_is_served_as_float32_has_twice_the_bytes(vllm):
    command = tuple(vllm.process.args)
    facts = ENGINES["vllm"].look_up(Metadata(vllm.url, Path, command), "smol")
    assert facts.step_bytes == 2 * safetensors.read_facts(real_engines.model_folder()).step_bytes
    assert facts.cache_block_tokens == 128


def test_clients_in_other_languages_get_their_verdicts_through_the_proxy(vllm, tmp_path):
    other_languages.check_their_verdicts(vllm, tmp_path)
