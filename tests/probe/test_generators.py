import asyncio
import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import meshtrace
from tests.support.traced import tree


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    assert not caplog.get_records("call")


def test_send_throw_and_return(traced):
    @meshtrace.request
    def dialogue():
        heard = yield "ready"
        try:
            yield heard * 2
        except KeyError:
            yield "caught"
        return "bye"

    talk = dialogue()
    assert (next(talk), talk.send(2), talk.throw(KeyError())) == ("ready", 4, "caught")
    with pytest.raises(StopIteration, match="bye"):
        next(talk)
    assert traced.one()["outcome"] == "accepted"


def test_asend_and_athrow(traced):
    @meshtrace.request
    async def dialogue():
        heard = yield "ready"
        with contextlib.suppress(KeyError):
            yield heard * 2
        yield "caught"

    async def main():
        talk = dialogue()
        said = [await anext(talk), await talk.asend(2), await talk.athrow(KeyError())]
        return [*said, await anext(talk, "end")]

    assert asyncio.run(main()) == ["ready", 4, "caught", "end"]
    assert traced.one()["outcome"] == "accepted"


@pytest.mark.parametrize("leave", ["close", "drop", "another thread"])
def test_an_abandoned_stream_ends_once_when_it_was_left(traced, leave, clock):
    cleaned = []

    @meshtrace.request
    def stream():
        try:
            yield from "abc"
        finally:
            cleaned.append(True)

    tokens = stream()
    next(tokens)
    with meshtrace.request("next"):
        clock.wait(0.01)
    if leave == "close":
        tokens.close()
    elif leave == "drop":
        del tokens
        gc.collect()
    else:
        with ThreadPoolExecutor() as pool:
            pool.submit(tokens.close).result()
    following, abandoned = traced.all()
    assert (following["name"], abandoned["outcome"], cleaned) == ("next", "cancelled", [True])
    assert abandoned["duration_s"] < 1e-6


def test_an_async_stream_that_is_finalised_in_another_task(traced):
    @meshtrace.request
    async def stream():
        with meshtrace.decode():
            yield "a"
            yield "b"

    async def main():
        async for _ in stream():
            break
        async with meshtrace.request("next"):
            await asyncio.sleep(0.01)

    asyncio.run(main())
    assert {entry["name"]: (entry["outcome"], tree(entry)) for entry in traced.all()} == {
        "stream": ("cancelled", [("decode", "stream")]),
        "next": ("accepted", []),
    }


def test_an_async_stream_that_is_still_open_when_its_loop_ends_cleans_up_once(traced):
    cleaned = []

    @meshtrace.request
    async def stream():
        try:
            yield "a"
        finally:
            await asyncio.sleep(0.001)
            cleaned.append(True)

    async def main():
        await anext(tokens := stream())
        return tokens

    asyncio.run(main())
    assert (traced.one()["outcome"], cleaned) == ("cancelled", [True])


def test_a_marker_open_across_a_yield_and_stepped_from_many_threads(traced):
    def stream():
        with meshtrace.request("stream"):
            for step in range(3):
                with meshtrace.tool(f"step {step}"):
                    pass
                yield step

    tokens = stream()
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            thread = stack.enter_context(ThreadPoolExecutor(1))
            thread.submit(next, tokens, None).result()
            thread.submit(meshtrace.request("next")(lambda: None)).result()
    entries = traced.all()
    assert [entry["name"] for entry in entries] == ["next", "next", "next", "stream", "next"]
    assert tree(entries[3]) == [(f"step {step}", "stream") for step in range(3)]


def test_a_marker_inside_the_app_s_own_context_manager_covers_the_block(traced):
    @contextlib.contextmanager
    def served():
        with meshtrace.request("served"):
            yield

    with served(), meshtrace.tool("rates"):
        pass
    assert tree(traced.one()) == [("rates", "served")]


def test_the_consumer_s_time_is_not_decode(traced, clock):
    @meshtrace.model_call("tiny")
    def tokens():
        yield from "abc"

    with meshtrace.request():
        for _ in tokens():
            clock.wait(0.02)
    entry = traced.one()
    assert entry["diagnosis"]["phase"] == "other"
    assert entry["phases_s"]["decode"] < 1e-6
