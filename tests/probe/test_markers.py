import asyncio
import contextlib
import contextvars
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Depends, FastAPI, Request
from fastapi.testclient import TestClient

import meshtrace
from tests.support.traced import Traced, calls, tree, verdict

PHASE_MARKERS = ("admission", "prompt_prep", "model_load", "prefill", "decode", "tool", "assembly")


def use_every_form(marker):
    class Holder:
        @marker
        def method(self, value):
            return value

        @marker
        @classmethod
        def on_class(cls):
            return cls.__name__

    @marker("named")
    def function(value, *, more=1):
        return value + more

    @marker
    async def coroutine():
        async with marker("inner"):
            return 3

    @marker
    def generator():
        yield 4

    @marker
    async def async_generator():
        yield 5

    async def collect():
        return [await coroutine(), *[item async for item in async_generator()]]

    with marker("block"):
        pass
    assert inspect.iscoroutinefunction(coroutine) and inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(async_generator)
    assert str(inspect.signature(function)) == "(value, *, more=1)"
    assert (Holder().method(1), Holder.on_class(), function(1), *generator()) == (1, "Holder", 2, 4)
    assert asyncio.run(collect()) == [3, 5]


@pytest.mark.parametrize("name", [*PHASE_MARKERS, "request", "model_call"])
def test_every_form_works_before_init(name):
    use_every_form(getattr(meshtrace, name))


def test_the_rest_of_the_surface_works_before_init():
    lock = threading.Lock()
    with meshtrace.request() as request, meshtrace.admit(lock), meshtrace.model_call("m") as call:
        assert lock.locked()
        call.token()
        meshtrace.useful()
        meshtrace.reject("no")
    assert request.diagnosis is None
    assert meshtrace.flush() and meshtrace.shutdown() and not lock.locked()


@pytest.mark.parametrize("phase", PHASE_MARKERS)
def test_every_form_makes_a_span_of_its_phase(traced, phase):
    with meshtrace.request("agent"):
        use_every_form(getattr(meshtrace, phase))
    spans = traced.one()["spans"][1:]
    names = ["block", "method", "on_class", "named", "generator", "coroutine", "inner", "async_generator"]
    assert [(span["name"], span["phase"]) for span in spans] == [(name, phase) for name in names]


def test_a_request_inside_another_is_a_child(traced, clock):
    with meshtrace.request("outer") as outer, meshtrace.request("inner") as inner, meshtrace.tool("rates"):
        clock.wait(0.2)
    assert tree(traced.one()) == [("inner", "outer"), ("rates", "inner")]
    assert (outer.diagnosis.cause, inner.diagnosis) == ("slow_tool", None)


@pytest.mark.parametrize("way", ["pool", "threads", "gather", "to_thread"])
def test_parallel_tools_count_once(traced, way, clock):
    together = threading.Barrier(3, action=lambda: clock.wait(1))

    @meshtrace.tool
    def wait(_=None):
        together.wait(30)

    @meshtrace.tool("wait")
    async def nap():
        await asyncio.sleep(0)
        clock.wait(1 / 3)
        await asyncio.sleep(0)

    async def gather():
        await asyncio.gather(*(nap() if way == "gather" else asyncio.to_thread(wait) for _ in range(3)))

    with meshtrace.request("agent"), ThreadPoolExecutor(3) as pool:
        if way == "pool":
            list(pool.map(wait, range(3)))
        elif way == "threads":
            threads = [threading.Thread(target=wait) for _ in range(3)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
        else:
            asyncio.run(gather())
    entry = traced.one()
    assert tree(entry) == [("wait", "agent")] * 3
    assert entry["phases_s"]["tool"] == pytest.approx(1, abs=1e-6)
    assert sum(entry["phases_s"].values()) == pytest.approx(entry["duration_s"], abs=1e-9)


def test_concurrent_requests_keep_their_own_spans(traced):
    shared = meshtrace.prompt_prep("shared")

    async def serve(name):
        async with meshtrace.request(name), shared:
            await asyncio.sleep(0.001)
            with meshtrace.tool(f"tool of {name}"):
                await asyncio.sleep(0.001)

    async def main():
        await asyncio.gather(*(serve(str(number)) for number in range(20)))

    asyncio.run(main())
    entries = traced.all()
    assert len(entries) == 20
    assert all(
        tree(one) == [("shared", one["name"]), (f"tool of {one['name']}", "shared")] for one in entries
    )


def test_a_pool_s_thread_does_not_keep_the_request_that_started_it(traced):
    with ThreadPoolExecutor(1) as pool, meshtrace.request("first"):
        pool.submit(int).result()
        contextvars.Context().run(pool.submit, meshtrace.request("second")(lambda: 0)).result()
    assert [entry["name"] for entry in traced.all()] == ["second", "first"]


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ValueError("x"), "error"),
        (TimeoutError(), "timeout"),
        (asyncio.CancelledError(), "cancelled"),
        (KeyboardInterrupt(), "cancelled"),
    ],
)
def test_the_app_s_exception_passes_through_and_sets_the_outcome(traced, error, outcome):
    @meshtrace.request
    def answer():
        with meshtrace.tool("rates"):
            raise error

    with pytest.raises(type(error)) as caught:
        answer()
    assert caught.value is error and error.__context__ is None
    entry = traced.one()
    assert (entry["outcome"], entry["first_useful_s"]) == (outcome, None)


def test_reject(traced):
    with meshtrace.request(), meshtrace.assembly():
        meshtrace.reject("schema")
    entry = traced.one()
    assert (entry["outcome"], entry["reject_reason"]) == ("rejected", "schema")


def test_first_useful_content(traced, clock):
    @meshtrace.request
    def stream(says_so):
        yield {"progress": 1}
        clock.wait(0.02)
        yield "Hello"
        clock.wait(0.02)
        if says_so:
            meshtrace.useful()
        clock.wait(0.02)

    list(stream(False))
    list(stream(True))
    with meshtrace.request():
        pass
    first_text, said, whole = traced.all()
    assert (first_text["first_useful_s"], said["first_useful_s"]) == pytest.approx((0.02, 0.04), abs=1e-6)
    assert whole["first_useful_s"] == whole["duration_s"]


def test_admit_times_the_wait_and_releases_after_an_error(traced, clock):
    class Contended(threading.Semaphore):
        def __enter__(self):
            clock.wait(2)
            return super().__enter__()

    slots = Contended(1)
    with contextlib.suppress(KeyError), meshtrace.request(), meshtrace.admit(slots):
        raise KeyError
    assert verdict(traced.one()) == ("admission", "none", "overload")
    assert slots.acquire(blocking=False)


def test_a_caller_cancelled_in_admission_releases_nothing(traced, clock):
    async def main():
        slots = asyncio.Semaphore(0)

        @meshtrace.request
        @meshtrace.admit(slots)
        async def answer():
            raise AssertionError

        waiting = asyncio.create_task(answer())
        await asyncio.sleep(0)
        clock.wait(2)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        return slots.locked()

    assert asyncio.run(main())
    entry = traced.one()
    assert (entry["outcome"], entry["diagnosis"]["phase"]) == ("cancelled", "admission")


def test_admit_names_a_wrong_argument():
    with pytest.raises(TypeError, match="async with"), meshtrace.admit(asyncio.Lock()):
        pass
    with pytest.raises(TypeError, match="not int"), meshtrace.admit(3):
        pass


def test_a_model_call_is_split_at_its_first_token_and_gets_a_request_of_its_own(traced, clock):
    with meshtrace.model_call("tiny", weight_bytes=1e9, device="cpu") as call:
        clock.wait(0.02)
        for _ in range(6):
            call.token()
            clock.wait(0.01)
    entry = traced.one()
    assert entry["name"] == "text_completion tiny"
    assert entry["phases_s"] == pytest.approx({"prefill": 0.02, "decode": 0.05, "other": 0.01}, abs=1e-6)
    assert (
        calls(entry)[0]["call"].items() >= {"output_tokens": 6, "decode_steps": 5, "split": "arrival"}.items()
    )


def test_a_model_call_with_no_tokens_is_unsplit(traced, clock):
    with meshtrace.model_call("tiny"):
        clock.wait(0.2)
    assert verdict(traced.one()) == ("model_unsplit", "unknown", "unknown")


@pytest.mark.parametrize(("results", "cause"), [((1, 1, 1), "redundant_calls"), ((1, 2, 3), "slow_tool")])
def test_a_poll_is_not_a_redundant_call(traced, results, cause, clock):
    pending = iter(results)
    status = meshtrace.tool("status")(lambda job: clock.wait(0.01) or next(pending))
    with meshtrace.request():
        [status({"id": 7}) for _ in results]
    assert traced.one()["diagnosis"]["cause"] == cause


def test_app_code_is_the_time_in_which_the_app_was_running(traced, clock):
    with meshtrace.request(), meshtrace.prompt_prep("rank"):
        clock.work(3)
        clock.wait(1)
        with meshtrace.tool("parse"):
            clock.work(2)
    parts = [(part["cause"], round(part["seconds"], 3)) for part in traced.one()["diagnosis"]["breakdown"]]
    assert parts[:3] == [("app_code", 3), ("slow_tool", 2), ("unknown", 1)]


def test_a_regression_is_noticed_against_an_earlier_run_s_baseline(tmp_path, clock):
    def warnings_at(step_s, calls):
        traced = Traced(tmp_path / f"{step_s}.jsonl")
        for _ in range(calls):
            with meshtrace.model_call("tiny") as call:
                for _ in range(20):
                    clock.wait(step_s)
                    call.token()
        found = [entry["diagnosis"]["warnings"] for entry in traced.all()]
        meshtrace.shutdown()
        return found

    assert warnings_at(0.02, 6) == [[]] * 6
    assert warnings_at(0.05, 2) == [["slower_than_usual"]] * 2


def test_a_fastapi_route_keeps_its_schema(traced):
    def build(decorate):
        app = FastAPI()

        @app.get("/ask")
        @decorate
        async def ask(request: Request, years: int, user: str = Depends(lambda: "ada")) -> dict:
            return {"path": request.url.path, "years": years, "user": user}

        return app

    app = build(meshtrace.request)
    assert app.openapi() == build(lambda function: function).openapi()
    assert TestClient(app).get("/ask?years=5").json() == {"path": "/ask", "years": 5, "user": "ada"}
    assert len(traced.all()) == 1
