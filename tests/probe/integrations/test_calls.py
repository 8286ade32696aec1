"""What becomes of a call on the wire, however the app treats it."""

import asyncio
import contextlib
import gc
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import ollama
import openai
import pytest
import requests

import meshtrace
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.real_engines import http
from tests.support.traced import Traced, calls, tree, verdict

BODY = {"model": "smol", "messages": MESSAGES}


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno > 20]


def api(engine, **options):
    return openai.OpenAI(base_url=f"{engine.url}/v1", api_key="none", **options)


def outcomes(entry):
    return [span.get("outcome", "accepted") for span in calls(entry)]


def held_open(engine):
    answer = Answer(recorded("ollama-chat.stream"), hold=threading.Event())
    engine.answers = [answer]
    return answer.hold


def test_a_raw_response_still_parses_to_the_sdk_s_stream(engine, traced):
    stream = api(engine).chat.completions.with_raw_response.create(**BODY, stream=True).parse()
    assert type(stream) is openai.Stream and len(list(stream)) > 8
    assert outcomes(traced.one()) == ["accepted"]


def test_a_client_made_before_init(engine, tmp_path):
    client = ollama.Client(engine.url)
    client.chat(**BODY)
    traced = Traced(tmp_path / "journal")
    client.chat(**BODY)
    assert traced.one()["name"] == "chat smol"


def test_each_attempt_is_visible(engine, traced):
    engine.answers = [Answer(b"{}", status=503, wait_s=0, headers={"retry-after-ms": 1})]
    with meshtrace.request():
        api(engine, max_retries=1).chat.completions.create(**BODY)
    entry = traced.one()
    assert (entry["outcome"], outcomes(entry), calls(entry)[0]["error_type"]) == (
        "accepted",
        ["error", "accepted"],
        "503",
    )


def test_a_stream_left_at_its_last_frame_is_complete(engine, traced):
    with meshtrace.request():
        next(part for part in ollama.Client(engine.url).chat(**BODY, stream=True) if part.done)
    assert outcomes(traced.one()) == ["accepted"]


@pytest.mark.parametrize("leave", ["break", "close", "drop", "keep"])
@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_a_stream_left_early_ends_once_as_cancelled(engine, traced, library, leave):
    hold = held_open(engine)
    with meshtrace.request("agent"):
        if library == "httpx":
            client = httpx.Client(verify=False)
            response = client.send(
                client.build_request("POST", f"{engine.url}/api/chat", json=BODY), stream=True
            )
        else:
            response = requests.post(f"{engine.url}/api/chat", json=BODY, stream=True)
        if leave == "break":
            next(response.iter_lines())
        elif leave == "close":
            response.close()
        elif leave == "drop":
            del response
            gc.collect()
        time.sleep(0.05)
    hold.set()
    entry = traced.one()
    assert (entry["outcome"], outcomes(entry)) == ("accepted", ["cancelled"])
    assert entry["phases_s"]["other"] >= 0.05  # The call ended at its last read.


@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_a_stream_dropped_unread_outside_any_request_ends_the_one_that_it_got(engine, traced, library):
    hold, url = held_open(engine), f"{engine.url}/api/chat"
    if library == "httpx":
        httpx.Client(verify=False).send(httpx.Request("POST", url, json=BODY), stream=True)
    else:
        requests.post(url, json=BODY, stream=True)
    gc.collect()
    hold.set()
    assert traced.one()["outcome"] == "cancelled"


@pytest.mark.parametrize("library", ["ollama", "aiohttp"])
def test_an_async_stream_that_is_broken_out_of(engine, traced, library):
    hold = held_open(engine)

    async def main():
        async with aiohttp.ClientSession() as session, meshtrace.request("agent"):
            if library == "ollama":
                parts = await ollama.AsyncClient(engine.url).chat(**BODY, stream=True)
            else:
                parts = (await session.post(f"{engine.url}/api/chat", json=BODY)).content
            async for _ in parts:
                break
        async with meshtrace.request("next"):
            await asyncio.sleep(0.01)

    asyncio.run(main())
    hold.set()
    assert [(entry["name"], outcomes(entry)) for entry in traced.all()] == [
        ("agent", ["cancelled"]),
        ("next", []),
    ]


@pytest.mark.parametrize("library", ["httpx", "aiohttp"])
@pytest.mark.parametrize("ending", ["cancelled", "timeout"])
@pytest.mark.parametrize("when", ["before the first token", "in the stream"])
def test_a_call_that_is_cancelled_or_times_out(engine, traced, library, ending, when):
    hold = threading.Event()
    engine.answers = [Answer(recorded("ollama-chat.stream"), hold=hold, wait_s=2 if "before" in when else 0)]
    limit_s = 0.1 if ending == "timeout" else 5

    async def call():
        if library == "httpx":
            async with httpx.AsyncClient(verify=False, timeout=limit_s) as client:
                await client.post(f"{engine.url}/api/chat", json=BODY)
        else:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=limit_s)) as session:
                await (await session.post(f"{engine.url}/api/chat", json=BODY)).read()

    async def main():
        task = asyncio.create_task(call())
        while not engine.received and not task.done():
            await asyncio.sleep(0.01)
        if ending == "cancelled":
            await asyncio.sleep(0.02)
            task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    hold.set()
    assert traced.one()["outcome"] == ending


def test_a_blocking_read_that_times_out(engine, traced):
    hold = held_open(engine)
    with contextlib.suppress(requests.ConnectionError, requests.ReadTimeout):
        requests.post(f"{engine.url}/api/chat", json=BODY, timeout=0.3)
    hold.set()
    assert traced.one()["outcome"] == "timeout"


def test_a_stream_finished_in_another_thread(engine, traced):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        stream = api(engine).chat.completions.create(**BODY, stream=True)
        pool.submit(list, stream).result()
    with meshtrace.request("next"):
        pass
    assert [(entry["name"], entry["outcome"]) for entry in traced.all()] == [
        ("chat smol", "accepted"),
        ("next", "accepted"),
    ]


@pytest.mark.parametrize("library", ["ollama", "aiohttp"])
def test_a_slow_consumer_s_time_is_not_decode(engine, traced, library):
    async def consume():
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{engine.url}/api/chat", json=BODY) as response,
        ):
            async for _ in response.content:
                await asyncio.sleep(0.03)

    client = ollama.Client(engine.url)
    with meshtrace.request():
        if library == "aiohttp":
            asyncio.run(consume())
        else:
            [time.sleep(0.03) for _ in client.chat(**BODY, stream=True)]
    entry = traced.one()
    assert verdict(entry)[0] == "other"
    assert entry["phases_s"].get("decode", 0) <= 0.04


def test_a_model_call_in_a_tool_is_not_tool_time(engine, traced):
    with meshtrace.request("agent"), meshtrace.tool("summarise"):
        http(f"{engine.url}/api/chat", BODY)
    entry = traced.one()
    assert tree(entry) == [("summarise", "agent"), ("chat smol", "summarise")]
    assert entry["phases_s"]["tool"] <= entry["duration_s"] - 0.05


@pytest.mark.parametrize(
    ("missing", "phases"),
    [
        (["eval_duration"], {"prefill", "model_unsplit"}),
        (["prompt_eval_count"], {"prefill", "decode"}),
        (["total_duration", "load_duration", "prompt_eval_duration", "eval_duration"], {"model_unsplit"}),
    ],
)
def test_what_is_there_is_used(engine, traced, missing, phases):
    engine.answers = [Answer(recorded("ollama-chat.json", **dict.fromkeys(missing)))]
    http(f"{engine.url}/api/chat", BODY)
    entry = traced.one()
    assert entry["phases_s"].keys() - {"other", "engine_queue"} == phases
    assert sum(entry["phases_s"].values()) == pytest.approx(entry["duration_s"])


def test_a_call_that_generates_nothing(engine, traced):
    engine.answers = [Answer(recorded("ollama-no-messages.json"), wait_s=0)]
    http(f"{engine.url}/api/chat", {"model": "smol", "messages": []})
    entry = traced.one()
    assert entry["outcome"] == "accepted" and "decode" not in entry["phases_s"]


@pytest.mark.parametrize("path", ["/api/embed", "/v1/embeddings"])
def test_an_embedding_belongs_to_the_phase_around_it(engine, traced, path):
    engine.answers = [Answer(b'{"embeddings":[[0.1]],"prompt_eval_count":4,"usage":{"prompt_tokens":4}}')]
    with meshtrace.request(), meshtrace.prompt_prep():
        http(engine.url + path, {"model": "mini", "input": "text"})
    entry = traced.one()
    assert entry["phases_s"].keys() - {"transport"} == {"prompt_prep", "other"}
    assert calls(entry)[0]["call"].items() >= {"operation": "embeddings", "input_tokens": 4}.items()


def test_a_pull_is_a_download(engine, traced):
    frames = [
        {"status": "pulling", "total": 5_000_000, "completed": 1},
        *[{"status": "verifying"}] * 9,
        {"status": "success"},
    ]
    engine.answers = [Answer(b"".join(json.dumps(frame).encode() + b"\n" for frame in frames))]
    with meshtrace.request():
        http(f"{engine.url}/api/pull", {"model": "smol"})
    entry = traced.one()
    assert verdict(entry) == ("model_load", "network", "download")
    assert calls(entry)[0]["size_bytes"] == 5_000_000


def test_an_engine_that_is_not_ours_gets_phases_and_tokens_but_no_hardware_verdict(engine, traced):
    engine.pages = {}
    http(f"{engine.url}/v1/responses", {"model": "hosted", "input": "Hi", "stream": True})
    entry = traced.one()
    assert verdict(entry)[1] in ("unknown", "none") and "decode" in entry["phases_s"]
    assert (
        calls(entry)[0]["call"].items() >= {"engine": "unknown", "output_tokens": 8, "streamed": True}.items()
    )
    assert entry["first_useful_s"] < entry["duration_s"]


def test_facts_are_looked_up_once(engine, traced):
    for _ in range(3):
        http(f"{engine.url}/api/chat", BODY)
        meshtrace.flush()
    assert engine.looked_up == ["/meshtrace/claims", "/api/ps", "/api/show"]
