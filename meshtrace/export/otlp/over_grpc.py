"""The official exporters for OTLP over gRPC."""

from __future__ import annotations

from typing import Any

import grpc
import grpc._channel  # Now, since the first export may come while the interpreter is shutting down.
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.exporter import OTLPExporterMixin
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

from meshtrace.export.otlp.receipt import Receipt, StopRetrying
from meshtrace.settings import OtlpTarget, otlp_variable

LOGGERS = (OTLPExporterMixin.__module__,)
_COMPRESSIONS = {"none": "NoCompression", "gzip": "Gzip", "deflate": "Deflate"}


def exporter(target: OtlpTarget, timeout_s: float, compression: str, receipt: Receipt) -> Any:
    official: Any = OTLPSpanExporter if target.signal == "traces" else OTLPMetricExporter

    class Observed(official):  # type: ignore[misc]
        """An exporter takes no interceptor, and makes a new stub whenever it reconnects."""

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, _Stub(value, receipt) if name == "_client" and value else value)

    _, insecure = otlp_variable(target.signal, "INSECURE")  # An exporter takes an empty one for false.
    return Observed(
        target.endpoint,
        insecure=insecure.lower() == "true" if insecure else target.endpoint.startswith("http:"),
        timeout=timeout_s,
        compression=grpc.Compression[_COMPRESSIONS[compression]],
    )


class _Stub:
    def __init__(self, stub: Any, receipt: Receipt) -> None:
        self._stub = stub
        self._receipt = receipt

    def Export(self, **options: Any) -> Any:
        receipt = self._receipt
        receipt.begin_attempt()
        try:
            response = self._stub.Export(**options)
        except grpc.RpcError as error:
            receipt.problem, receipt.retry_after_s = f"gRPC {error.code().name}", _retry_after_s(error)
            # Without a delay, this code means that the message will never be accepted.
            if receipt.retry_after_s is not None or error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise StopRetrying from None
            raise
        receipt.read_success(response.SerializeToString())
        return response


def _retry_after_s(error: Any) -> float | None:
    """From the status's details, where OTLP puts it and the exporters do not look."""
    status = Status.FromString(dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b""))
    info = RetryInfo()
    if any(detail.Unpack(info) for detail in status.details):
        return float(info.retry_delay.ToNanoseconds() / 1e9)
    return None
