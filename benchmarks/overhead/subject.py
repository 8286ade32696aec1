"""One tracer, in an environment of its own. For each line of input it runs a round and prints its cost."""

import contextlib
import json
import os
import sys
import time

import openai

TRACER, ENGINE_URL = sys.argv[1:]
MESSAGES = [{"role": "user", "content": "Project INR 25 lakh for five years at 6%. " * 20}]


def sdk():
    from opentelemetry import metrics, trace
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    trace.set_tracer_provider(TracerProvider())
    trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())]))


def start_peer():
    if TRACER == "logfire":
        import logfire

        logfire.configure(send_to_logfire=False, console=False, inspect_arguments=False)
        logfire.instrument_openai()
        return
    sdk()
    if TRACER == "official":
        from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

        OpenAIInstrumentor().instrument()
    elif TRACER == "openinference":
        from openinference.instrumentation import TraceConfig
        from openinference.instrumentation.openai import OpenAIInstrumentor

        OpenAIInstrumentor().instrument(config=TraceConfig(hide_inputs=True, hide_outputs=True))
    elif TRACER == "openllmetry":
        os.environ["TRACELOOP_TRACE_CONTENT"] = "false"
        from opentelemetry.instrumentation.openai import OpenAIInstrumentor

        OpenAIInstrumentor().instrument()
    else:
        import openlit

        with open("prices.json", "w") as prices:  # It would otherwise fetch them.
            prices.write("{}")
        openlit.init(capture_message_content=False, pricing_json="prices.json")


def start():
    """The markers for a request and for a tool, and the flush."""
    if TRACER == "none":
        return contextlib.nullcontext, contextlib.nullcontext, int
    if TRACER == "meshtrace":
        import meshtrace

        meshtrace.init()

        def flush_with_nothing_shed():  # The count of spans at the sink shows that of the analyser.
            assert meshtrace.flush() and not meshtrace.faults.dropped(), meshtrace.faults.dropped()

        return meshtrace.request, meshtrace.tool, flush_with_nothing_shed
    start_peer()
    from opentelemetry import metrics, trace

    span = trace.get_tracer("app").start_as_current_span  # A peer's cheapest way to mark the app's own code.
    return (
        span,
        span,
        lambda: (trace.get_tracer_provider().force_flush(), metrics.get_meter_provider().force_flush()),
    )


request, tool, flush = start()
client = openai.OpenAI(base_url=f"{ENGINE_URL}/v1", api_key="none")


def answer(chunks, engine_s):
    with request("answer"):
        for call in range(3):
            for _ in client.chat.completions.create(
                model="canned", messages=MESSAGES, stream=True, max_tokens=chunks, temperature=engine_s
            ):
                pass
            if call < 2:
                with tool("project"):
                    pass


def cpu_s():
    """Of this process, and of all the tracer's processes."""
    own_s = all_s = time.process_time()
    if TRACER == "meshtrace":
        analyser = sys.modules["meshtrace"].probe.running.reporter.channel.welcome.pid
        all_s += time.clock_gettime(~analyser << 3 | 2)  # Linux's clock for another process.
    return own_s, all_s


for line in sys.stdin:
    chunks, engine_s, duration_s = json.loads(line)
    count, started, caller_s, before = 0, time.perf_counter(), time.thread_time(), cpu_s()
    while time.perf_counter() - started < duration_s:
        answer(chunks, engine_s)
        count += 1
    wall_s, caller_s = time.perf_counter() - started, time.thread_time() - caller_s
    # What the requests left undone counts. What any flush costs, as the second one shows, does not.
    flushed, again = (flush(), cpu_s())[1], (flush(), cpu_s())[1]
    used_s = [2 * first - start - second for start, first, second in zip(before, flushed, again, strict=True)]
    print("round", json.dumps([one / count for one in (*used_s, caller_s, wall_s - caller_s)]), flush=True)
