"""A service with another tracer. Its arguments say which tracers to start, in order.

It prints what its threads returned, and each of that tracer's spans with its parent.
"""

import asyncio
import os
import sys

spans = []


def sentry():
    import sentry_sdk
    from sentry_sdk.transport import Transport

    class Nowhere(Transport):
        def capture_envelope(self, envelope):
            pass

    def keep(span, _):
        spans.append((span["span_id"], span["name"], span.get("parent_span_id")))

    sentry_sdk.init(
        "http://key@sentry.invalid/1",
        transport=Nowhere,
        release="1",
        traces_sample_rate=1,
        before_send_span=keep,
    )
    return lambda name: sentry_sdk.start_span(name=name)


def ddtrace():
    import ddtrace.auto
    from ddtrace.trace import TraceFilter, tracer

    class Keep(TraceFilter):
        def process_trace(self, trace):
            spans.extend((span.span_id, span.name, span.parent_id) for span in trace)

    assert ddtrace.auto
    tracer.configure(trace_processors=[Keep()])
    return tracer.trace


def opentelemetry():
    from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
    from opentelemetry.instrumentation.threading import ThreadingInstrumentor
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Keep(SpanProcessor):
        def on_end(self, span):
            spans.append((span.context.span_id, span.name, span.parent and span.parent.span_id))

    provider = TracerProvider()
    provider.add_span_processor(Keep())
    ThreadingInstrumentor().instrument()
    HTTPXClientInstrumentor().instrument(tracer_provider=provider)
    return provider.get_tracer("app").start_as_current_span


def meshtrace():
    import meshtrace

    meshtrace.init(journal="journal", console=False)


def serve(start_span):
    import threading
    from concurrent.futures import ThreadPoolExecutor

    import httpx
    import requests
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    url, body, replies = f"{os.environ['ENGINE_URL']}/api/chat", {"model": "smol"}, []

    def ask(name, post=httpx.post):
        with start_span(name):
            replies.append((name, len(post(url, json=body).text)))

    class Subclass(threading.Thread):
        def run(self):
            ask("in a subclass", requests.post)

    async def route(request):
        with start_span("answer"), ThreadPoolExecutor(1) as pool:
            timer = threading.Timer(0, ask, ["in a timer"])
            for thread in (threading.Thread(target=ask, args=["in a thread"]), Subclass(), timer):
                thread.start()
                thread.join()
            pool.submit(ask, "in a pool").result()
            await asyncio.to_thread(ask, "in to_thread")
            async with httpx.AsyncClient() as client, client.stream("POST", url, json=body) as reply:
                replies.append(("in the loop", len([line async for line in reply.aiter_lines()])))
        return JSONResponse(replies)

    async def main():
        transport = httpx.ASGITransport(Starlette(routes=[Route("/ask", route)]))
        async with httpx.AsyncClient(transport=transport) as client:
            print((await client.get("http://app/ask")).text)

    asyncio.run(main())


(start_span,) = filter(None, [globals()[name]() for name in sys.argv[1:]])
serve(start_span)
names = {span_id: name for span_id, name, _ in spans}
print(
    *sorted(f"{name} < {names.get(parent, parent and 'a stranger')}" for _, name, parent in spans), sep="\n"
)
