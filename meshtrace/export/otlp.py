"""Sends OTLP's messages to a Collector, by HTTP or gRPC.

The SDK's exporters take only its own spans, which cost several times as much to build. They also draw their
jitter from the app's `random`, and log each retry with the endpoint's URL.
"""

from __future__ import annotations

import base64
import gzip
import http.client
import random
import ssl
import threading
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from opentelemetry.util.re import parse_env_headers

from meshtrace import faults
from meshtrace.settings import OtlpTarget
from meshtrace.version import __version__

Signal = Literal["traces", "metrics"]
Answer = Literal["accepted", "try again", "refused"]

_SERVICES = {"traces": "trace.v1.TraceService", "metrics": "metrics.v1.MetricsService"}
_PACKERS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = ("CANCELLED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED", "UNAVAILABLE")
_FIRST_BACK_OFF_S = 1.0


class Sender:
    def __init__(self, signal: Signal, target: OtlpTarget) -> None:
        self._signal = signal
        self._timeout_s = target.timeout_s
        self._random = random.Random()
        self.attempt = _Grpc(signal, target).send if target.protocol == "grpc" else _Http(target).send

    def send(self, message: bytes, stopped: threading.Event) -> bool:
        deadline, back_off_s = time.monotonic() + self._timeout_s, _FIRST_BACK_OFF_S
        while (answer := self.attempt(message, max(deadline - time.monotonic(), 0.01))) == "try again":
            pause_s, back_off_s = back_off_s * self._random.uniform(0.8, 1.2), 2 * back_off_s
            if time.monotonic() + pause_s >= deadline or stopped.wait(pause_s):
                break
        if answer != "accepted" and not stopped.is_set():
            faults.warn_once(
                f"otlp {self._signal}",
                f"the OTLP endpoint did not accept the {self._signal}. Run `meshtrace doctor` to check it. "
                "Losses are counted in meshtrace_dropped_total.",
            )
        return answer == "accepted"


def answers(signal: Signal, target: OtlpTarget) -> bool:
    """Whether the endpoint takes an empty export, with the configured headers and certificates."""
    return Sender(signal, target).attempt(b"", 2) == "accepted"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and with the credentials."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class _Http:
    def __init__(self, target: OtlpTarget) -> None:
        self._target = target
        url = urlsplit(target.endpoint)
        self._url = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        self._headers = {"content-type": "application/x-protobuf", "user-agent": f"meshtrace/{__version__}"}
        if url.username:
            pair = f"{unquote(url.username)}:{unquote(url.password or '')}"
            self._headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        if target.compression in _PACKERS:
            self._headers["content-encoding"] = target.compression
        self._headers |= parse_env_headers(target.headers, liberal=True)
        self._opener: urllib.request.OpenerDirector | None = None

    def send(self, message: bytes, timeout_s: float) -> Answer:
        packed = _PACKERS.get(self._target.compression, bytes)(message)
        try:
            self._opener = self._opener or self._open()
            self._opener.open(
                urllib.request.Request(self._url, packed, self._headers), timeout=timeout_s
            ).close()
        except urllib.error.HTTPError as error:
            error.close()
            return "try again" if error.code in _PASSING_STATUSES else "refused"
        except (OSError, http.client.HTTPException):
            return "try again"
        except ValueError:  # A header that HTTP does not allow.
            return "refused"
        return "accepted"

    def _open(self) -> urllib.request.OpenerDirector:
        target, tls = self._target, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._url.startswith("https"):
            tls = ssl.create_default_context(cafile=target.certificate)
            if target.client_certificate:
                tls.load_cert_chain(target.client_certificate, target.client_key)
        return urllib.request.build_opener(_NoRedirects, urllib.request.HTTPSHandler(context=tls))


class _Grpc:
    def __init__(self, signal: Signal, target: OtlpTarget) -> None:
        # Imported now: the first export may come while the interpreter is shutting down.
        import grpc
        import grpc._channel

        self._grpc = grpc
        self._target = target
        self._method = f"/opentelemetry.proto.collector.{_SERVICES[signal]}/Export"
        self._headers = tuple(parse_env_headers(target.headers, liberal=True).items())
        self._channel: Any = None  # Made late, so that a parent which only forks opens no connection.

    def send(self, message: bytes, timeout_s: float) -> Answer:
        try:
            self._channel = self._channel or self._connect()
            self._channel.unary_unary(self._method)(message, timeout=timeout_s, metadata=self._headers)
        except self._grpc.RpcError as error:
            if (
                error.code().name == "UNAVAILABLE"
            ):  # gRPC's own back-off for a new connection grows to minutes.
                channel, self._channel = self._channel, None
                channel.close()
            return "try again" if error.code().name in _PASSING_CODES else "refused"
        except (OSError, ValueError):  # A certificate's file, or a header.
            return "refused"
        return "accepted"

    def _connect(self) -> Any:
        grpc, target = self._grpc, self._target
        address = urlsplit(target.endpoint).netloc or target.endpoint
        packing = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}.get(target.compression)
        if target.insecure:
            return grpc.insecure_channel(address, compression=packing)
        files = (target.certificate, target.client_key, target.client_certificate)
        credentials = grpc.ssl_channel_credentials(*(file and Path(file).read_bytes() for file in files))
        return grpc.secure_channel(address, credentials, compression=packing)
