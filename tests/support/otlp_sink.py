"""Receives OTLP over HTTP or gRPC, and decodes it with the protocol's own messages."""

import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb

_REQUESTS = {"traces": trace_pb.ExportTraceServiceRequest, "metrics": metrics_pb.ExportMetricsServiceRequest}


def attributes(message):
    return {entry.key: _value(entry.value) for entry in message.attributes}


def _value(value):
    held = getattr(value, value.WhichOneof("value"))
    return [_value(item) for item in held.values] if value.HasField("array_value") else held


class OtlpSink:
    def __init__(self, protocol="http/protobuf", port=0, tls=None):
        self.protocol = protocol
        self.received = {"traces": [], "metrics": [], "logs": []}
        self.status = 200
        self.delay_s = 0
        self.script = []  # The next answers. By HTTP: (status, headers, body). By gRPC: functions.
        self.attempts = []  # The monotonic time and the headers of each export.
        self.port = self._start_grpc(port) if protocol == "grpc" else self._start_http(port, tls)
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http{'s' if tls else ''}://127.0.0.1:{self.port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def resources(self):
        return [
            attributes(one.resource) for request in self._parsed("traces") for one in request.resource_spans
        ]

    def spans(self):
        resources = (one for request in self._parsed("traces") for one in request.resource_spans)
        return [span for one in resources for scope in one.scope_spans for span in scope.spans]

    def metrics(self):
        """The latest of each metric, by instance and name."""
        latest = {}
        for one in (one for request in self._parsed("metrics") for one in request.resource_metrics):
            instance = attributes(one.resource).get("service.instance.id")
            for scope in one.scope_metrics:
                latest |= {(instance, metric.name): metric for metric in scope.metrics}
        return latest

    def points(self, name):
        found = (metric for (_, own_name), metric in self.metrics().items() if own_name == name)
        return [point for metric in found for point in getattr(metric, metric.WhichOneof("data")).data_points]

    def _parsed(self, signal):
        return [_REQUESTS[signal].FromString(data) for data in self.received[signal]]

    def _start_http(self, port, tls):
        sink = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers["Content-Length"]))
                sink.attempts.append((time.monotonic(), self.headers))
                status, headers, body = sink.script.pop(0) if sink.script else (sink.status, {}, b"")
                delay_s = sink.delay_s
                if status == 200:
                    zipped = self.headers.get("Content-Encoding") == "gzip"
                    sink.received[self.path.rpartition("/")[2]].append(
                        gzip.decompress(data) if zipped else data
                    )
                time.sleep(delay_s)
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.socket.listen(128)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        self.stop = lambda: (server.shutdown(), server.socket.close())
        return server.server_port

    def _answer_grpc(self, signal, data, call):
        self.attempts.append((time.monotonic(), dict(call.invocation_metadata())))
        response = self.script.pop(0)(call) if self.script else b""
        self.received[signal].append(data)
        return response

    def _start_grpc(self, port):
        import grpc

        server = grpc.server(ThreadPoolExecutor(2))
        for signal, service in (
            ("traces", "trace.v1.TraceService"),
            ("metrics", "metrics.v1.MetricsService"),
        ):
            export = grpc.unary_unary_rpc_method_handler(partial(self._answer_grpc, signal))
            name = f"opentelemetry.proto.collector.{service}"
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, {"Export": export})])
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        self.stop = lambda: server.stop(0).wait()
        return port
