"""An ordinary service with a tracer of its own, and no word of meshtrace."""

import json
import os
import queue
import ssl
import threading

import requests
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter


class ToAFile(SpanExporter):
    def export(self, spans):
        with open("spans", "a") as file:
            file.writelines(f"{span.name} {'child' if span.parent else 'root'}\n" for span in spans)


provider = TracerProvider(shutdown_on_exit=False)
provider.add_span_processor(SimpleSpanProcessor(ToAFile()))
tracer = provider.get_tracer("app")
audits, auditor = queue.Queue(), []


def audit():
    while True:
        audits.get()
        with tracer.start_as_current_span("audit"):
            pass
        audits.task_done()


def answer():
    if not auditor:
        auditor.append(threading.Thread(target=audit, daemon=True))
        auditor[0].start()
    with tracer.start_as_current_span("answer"), tracer.start_as_current_span("model"):
        ssl.create_default_context().minimum_version = ssl.TLSVersion.TLSv1_2
        body = {"model": "smol", "stream": False}
        reply = requests.post(
            f"{os.environ['ENGINE_URL']}/api/chat", json=body, verify=os.environ["ENGINE_CA"]
        )
    audits.put(1)
    audits.join()
    return json.dumps(reply.json()["message"]).encode()


class Body:
    def __len__(self):
        return 1

    def __iter__(self):
        yield answer()


def wsgi(environ, start_response):
    start_response("200 OK", [("Content-Type", "application/json")])
    return [b"up"] if environ["PATH_INFO"] == "/health" else Body()


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"up" if scope["path"] == "/health" else answer()})


def job():
    text = answer()
    with open("results", "ab") as file:
        file.write(text + b"\n")
