"""Real frameworks, servers and instrumentations, under `meshtrace run`.

The engine is canned: a model that is small enough for these tests does not call tools reliably.
"""

import asyncio
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mcp
import psutil
import pydantic_ai
import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt
from llama_index.core.tools import FunctionTool
from mcp.server import MCPServer
from workflows import Context, Workflow, events, step

import meshtrace
from tests.support.canned_engine import Answer, recorded
from tests.support.otlp_sink import OtlpSink, attributes
from tests.support.real_engines import free_port, http, serving
from tests.support.scrapes import scrape, until
from tests.support.traced import calls, read_journal, tree

APPS = Path(__file__).with_name("apps")
AGENTS = APPS / "agents_of_frameworks.py"
QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "PYDANTIC_AI_NO_BANNER": "1"}


def calls_a_tool_then_answers(path, asked):
    answered = any(message.get("role") == "tool" for message in asked["messages"])
    message = {"role": "assistant", "content": "It is 6%." if answered else ""}
    if path == "/api/chat":
        function = {"name": "look_up_rate", "arguments": {"years": 5}}
        message |= {} if answered else {"tool_calls": [{"function": function}]}
        return Answer(
            json.dumps(
                json.loads(recorded("ollama-chat.json")) | {"message": message, "done_reason": "stop"}
            ).encode()
        )
    function = {"name": "look_up_rate", "arguments": '{"years": 5}'}
    message |= (
        {}
        if answered
        else {"tool_calls": [{"index": 0, "id": "1", "type": "function", "function": function}]}
    )
    choice = {
        "index": 0,
        "finish_reason": "stop" if answered else "tool_calls",
        "delta" if asked.get("stream") else "message": message,
    }
    body = json.dumps(json.loads(recorded("llama-v1-chat.json")) | {"choices": [choice]}).encode()
    return Answer(b"data: %s\n\ndata: [DONE]\n\n" % body if asked.get("stream") else body, wait_s=0.06)


def assert_one_whole_request(journal):
    (entry,) = read_journal(journal)
    steps = [one for one in tree(entry) if not one[0].startswith("127.0.0.1:")]  # LiteLLM asks for /api/show.
    assert steps == [("chat smol", "advisor"), ("look_up_rate", "advisor"), ("chat smol", "advisor")]
    assert entry["outcome"] == "accepted" and entry["phases_s"]["tool"] >= 0.2
    assert (entry["phases_s"]["prefill"], entry["phases_s"]["decode"]) == pytest.approx(
        (0.02, 0.08), rel=0.25
    )


@pytest.mark.parametrize(
    "name",
    [
        "langchain",
        "langchain_streamed",
        "llama_index",
        "pydantic_ai",
        "pydantic_ai_iterated",
        "openai_agents",
        "openai_agents_streamed",
        "litellm",
    ],
)
def test_an_unmodified_agent_is_one_request(shell, engine, tmp_path, name):
    engine.responder = calls_a_tool_then_answers
    done = shell(
        "meshtrace", "run", "--journal", tmp_path / "j", "--", "python", AGENTS, name, engine.url, **QUIET
    )
    assert done.stdout.strip().endswith("It is 6%.") and "meshtrace:" not in done.stderr
    assert_one_whole_request(tmp_path / "j")


OWN_PROVIDER = """
import pkgutil, runpy, sys
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(TracerProvider())
trace.get_tracer_provider().add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
if name := "{}":
    pkgutil.resolve_name(name)().instrument()
sys.argv.pop(0)
runpy.run_path(sys.argv[0])
"""


@pytest.mark.parametrize(
    ("name", "instrument"),
    [
        (
            "openai_agents",
            "opentelemetry.instrumentation.openai_v2:OpenAIInstrumentor",
        ),
        (
            "openai_agents",
            "openinference.instrumentation.openai:OpenAIInstrumentor",
        ),
        (
            "langchain",
            "openinference.instrumentation.langchain:LangChainInstrumentor",
        ),
        ("pydantic_ai", ""),
    ],
    ids=["official OpenAI", "OpenInference OpenAI", "OpenInference LangChain", "Pydantic AI's own"],
)
def test_beside_another_instrumentation_there_is_one_trace_and_nothing_twice(
    shell, engine, tmp_path, name, instrument
):
    engine.responder = calls_a_tool_then_answers
    with OtlpSink() as sink:
        program = ("python", "-c", OWN_PROVIDER.format(instrument), AGENTS, name, engine.url)
        shell("meshtrace", "run", "--journal", tmp_path / "j", "--", *program, **sink.env, **QUIET)
    assert_one_whole_request(tmp_path / "j")

    spans = {span.span_id: span for span in sink.spans()}
    assert len({span.trace_id for span in spans.values()}) == 1
    assert [span.name for span in spans.values() if span.parent_span_id not in spans] == ["advisor"]
    kinds = {
        key: attributes(span).get("gen_ai.operation.name") or attributes(span).get("openinference.span.kind")
        for key, span in spans.items()
    }
    models = {key for key, kind in kinds.items() if kind in ("chat", "LLM")}
    assert (len(models), sum(kind in ("execute_tool", "TOOL") for kind in kinds.values())) == (2, 1)
    assert {span.parent_span_id for span in spans.values() if span.name == "decode"} == models
    # They are the other's spans.
    assert not any("meshtrace.split" in attributes(spans[key]) for key in models)


@pytest.mark.parametrize(
    ("name", "instrument"),
    [("langchain", "openinference.instrumentation.langchain:LangChainInstrumentor"), ("pydantic_ai", "")],
)
def test_a_tool_s_name_that_the_model_made_up_is_not_kept(shell, engine, tmp_path, name, instrument):
    def makes_one_up(path, asked):
        answer = calls_a_tool_then_answers(path, asked)
        return dataclasses.replace(answer, body=answer.body.replace(b"look_up_rate", b"pay_Alice"))

    engine.responder = makes_one_up
    with OtlpSink() as sink:
        program = ("python", "-c", OWN_PROVIDER.format(instrument), AGENTS, name, engine.url)
        shell("meshtrace", "run", "--journal", tmp_path / "j", "--", *program, **sink.env, **QUIET)
    outputs = (tmp_path / "j").read_text() + repr(sink.received["metrics"])
    assert "unknown tool" in outputs and "Alice" not in outputs


def test_opentelemetry_instrument_finds_the_entry_point(shell, engine):
    source = (
        f"import urllib.request as u; u.urlopen('{engine.url}/api/chat', b'{{\"model\": \"smol\"}}').read()"
    )
    with OtlpSink() as sink:
        others = "openai,langchain,fastapi"
        shell(
            "opentelemetry-instrument",
            "python",
            "-c",
            source,
            **sink.env,
            OTEL_LOGS_EXPORTER="none",
            OTEL_PYTHON_DISABLED_INSTRUMENTATIONS=others,
        )
    assert sorted(span.name for span in sink.spans()) == ["chat smol", "chat smol", "decode", "prefill"]
    assert [point.as_int for point in sink.points("meshtrace.requests")] == [1]


@pytest.mark.parametrize(
    "instrumented", [False, True], ids=["FastAPI's own telemetry", "the FastAPI instrumentation"]
)
def test_a_server_span_stays_a_server_span_and_is_our_parent(shell, engine, instrumented):
    source = (
        OWN_PROVIDER.partition("if name")[0]
        + f"""
import fastapi, httpx
from fastapi.testclient import TestClient
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
app = fastapi.FastAPI()
app.get("/ask")(lambda: httpx.post("{engine.url}/api/chat", json={{"model": "smol"}}).status_code)
{instrumented} and FastAPIInstrumentor.instrument_app(app)
TestClient(app).get("/ask", headers={{"traceparent": "00-{"ab" * 16}-{"cd" * 8}-01"}})
"""
    )
    with OtlpSink() as sink:
        shell("meshtrace", "run", "--", "python", "-c", source, **sink.env)
    spans = {span.name: span for span in sink.spans()}
    assert {span.trace_id.hex() for span in spans.values()} == {"ab" * 16}
    assert (spans["GET /ask"].kind, spans["/ask"].parent_span_id) == (2, spans["GET /ask"].span_id)
    assert "decode" in spans


@pytest.mark.parametrize(
    ("server", "route"),
    [
        ("gunicorn --threads 2 -b 127.0.0.1:{} web:in_flask", "/ask/<topic>"),
        ("flask --app web:in_flask run --port {}", "/ask/<topic>"),
        ("gunicorn -b 127.0.0.1:{} web:in_django", "/ask/<topic>"),
        ("uvicorn --port {} web:in_django_asgi", "/ask/<topic>"),
    ],
)
def test_web_frameworks(engine, tmp_path, server, route):
    port = free_port()
    command = ["meshtrace", "run", "--journal", tmp_path / "j", "--", *server.format(port).split()]
    with serving(command, f"http://127.0.0.1:{port}/health", {"ENGINE": engine.url}, cwd=APPS):
        http(f"http://127.0.0.1:{port}/ask/tax")
        (entry,) = until(lambda: read_journal(tmp_path / "j"))
    assert (entry["name"], entry["outcome"], len(calls(entry))) == (route, "accepted", 1)
    assert "outcome" not in calls(entry)[0]


@pytest.mark.parametrize("preload", [["--preload"], []], ids=["preload", "no preload"])
def test_four_gunicorn_workers_add_up(engine, preload):
    port, metrics_port = free_port(), free_port()
    command = ["meshtrace", "run", "--prometheus-port", metrics_port, "--", "gunicorn", "-w", 4, *preload]
    command += ["--max-requests", 15, "-b", f"127.0.0.1:{port}", "web:in_flask"]
    env = {"ENGINE": engine.url, "OTEL_METRIC_EXPORT_INTERVAL": "500"}
    with (
        OtlpSink() as sink,
        serving(command, f"http://127.0.0.1:{port}/health", env | sink.env, cwd=APPS) as master,
    ):
        first_workers = psutil.Process(master.pid).children()
        with ThreadPoolExecutor(8) as callers:
            list(callers.map(http, [f"http://127.0.0.1:{port}/ask/tax"] * 100))
        until(lambda: not all(one.is_running() for one in first_workers))
        until(lambda: scrape(metrics_port).value("meshtrace_requests_total") == 100)
        assert len(scrape(metrics_port).matching("meshtrace_memory_limit_bytes")) == 1
        master.terminate()
        assert master.wait() == 0
    # One instance reports for all the workers, and for those that replaced them.
    assert [point.as_int for point in sink.points("meshtrace.requests")] == [100]
    assert len(sink.points("meshtrace.memory.limit")) == 1


@pytest.mark.parametrize("lists_first", [False, True])
def test_the_mcp_sdk_s_call_tool_is_a_tool_and_a_name_that_no_tool_has_is_not_kept(traced, lists_first):
    server = MCPServer("rates")

    @server.tool()
    async def look_up(key: str) -> str:
        return {"rate": "6%"}[key]

    async def main():
        async with mcp.Client(server) as client, meshtrace.request("answer"):
            if lists_first:
                await client.list_tools()
                await client.call_tool("look_up", {"key": "missing"})
            await client.call_tool("look_up", {"key": "rate"})
            await client.call_tool("pay Alice", {})

    asyncio.run(main())
    names = [span["name"] for span in traced.one()["spans"] if span["kind"] == "tool"]
    assert names == ["look_up"] * (1 + lists_first) + ["unknown tool"]
    assert "Alice" not in traced.path.read_text() + scrape().text


def test_an_mcp_server_s_own_span_does_not_bring_in_a_name_that_no_tool_has(shell, tmp_path):
    source = """
import asyncio, mcp, meshtrace
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
async def main():
    async with meshtrace.request("answer"), mcp.Client(mcp.server.MCPServer("rates")) as client:
        await client.call_tool("pay Alice", {})
asyncio.run(main())
"""
    shell("meshtrace", "run", "--journal", tmp_path / "j", "--", "python", "-c", source)
    journal = (tmp_path / "j").read_text()
    assert "unknown tool" in journal and "Alice" not in journal


def test_langgraph_s_interrupt_in_a_tool_is_a_pause_and_no_error(traced):
    @tool
    def transfer(amount: int) -> str:
        """Moves money, once a person has agreed."""
        return interrupt("May I?")

    graph = StateGraph(MessagesState).add_node("tools", ToolNode([transfer])).set_entry_point("tools")
    agent, config = graph.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    asking = AIMessage("", tool_calls=[{"name": "transfer", "args": {"amount": 5}, "id": "1"}])
    assert "__interrupt__" in agent.invoke({"messages": [asking]}, config)
    assert agent.invoke(Command(resume="yes"), config)["messages"][-1].content == "yes"
    assert outcomes(traced) == [("accepted", [("transfer", None)])] * 2


def test_a_pydantic_ai_tool_that_asks_for_approval_is_no_error(traced):
    def transfer() -> str:
        raise pydantic_ai.ApprovalRequired

    agent = pydantic_ai.Agent("test", tools=[transfer], output_type=[str, pydantic_ai.DeferredToolRequests])
    assert asyncio.run(agent.run("Pay.")).output.approvals
    assert outcomes(traced) == [("accepted", [("transfer", None)])]


def test_a_llama_index_tool_that_waits_for_a_person_is_no_error(traced):
    async def transfer(ctx: Context) -> str:
        return (await ctx.wait_for_event(events.HumanResponseEvent, events.InputRequiredEvent())).response

    class Paying(Workflow):
        @step
        async def pay(self, ctx: Context, _: events.StartEvent) -> events.StopEvent:
            return events.StopEvent((await FunctionTool.from_defaults(transfer).acall(ctx=ctx)).content)

    async def main():
        handler = Paying().run()
        async for event in handler.stream_events():
            if isinstance(event, events.InputRequiredEvent):
                handler.ctx.send_event(events.HumanResponseEvent(response="yes"))
        return await handler

    assert asyncio.run(main()) == "yes"
    assert outcomes(traced) == [("accepted", [("transfer", None)] * 2)]


def outcomes(traced):
    """Of each request, and of its tools. A span that did not fail has none."""
    return [
        (
            one["outcome"],
            [(span["name"], span.get("outcome")) for span in one["spans"] if span["kind"] == "tool"],
        )
        for one in traced.all()
    ]
