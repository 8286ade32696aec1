"""The official exporters for OTLP over HTTP."""

from __future__ import annotations

import contextlib
import os
import ssl
from typing import Any

import requests
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from meshtrace.export.otlp.receipt import Receipt, StopRetrying
from meshtrace.settings import OtlpTarget

LOGGERS = (OTLPSpanExporter.__module__, OTLPMetricExporter.__module__)
_RETRYABLE = (429, 502, 503, 504)


def exporter(target: OtlpTarget, timeout_s: float, compression: str, receipt: Receipt) -> Any:
    official = OTLPSpanExporter if target.signal == "traces" else OTLPMetricExporter
    session, credentials = _Session(receipt), requests.utils.get_auth_from_url(target.endpoint)
    # With none set, requests would send a password from ~/.netrc in place of the configured token.
    session.auth = credentials if any(credentials) else lambda request: request
    return official(target.endpoint, timeout=timeout_s, compression=Compression(compression), session=session)


class _Session(requests.Session):
    def __init__(self, receipt: Receipt) -> None:
        super().__init__()
        self._receipt = receipt

    def request(self, *args: Any, **options: Any) -> requests.Response:
        receipt = self._receipt
        receipt.begin_attempt()
        options |= {"allow_redirects": False, "verify": _authorities(options.get("verify") or self.verify)}
        try:
            response = super().request(*args, **options)
        except OSError as error:
            receipt.problem = type(error).__name__
            raise
        status = response.status_code
        if 200 <= status < 300:
            receipt.read_success(response.content)
            return response
        receipt.problem = f"HTTP {status}"
        if status in _RETRYABLE and "Retry-After" in response.headers:
            with contextlib.suppress(InvalidHeader, ValueError, OverflowError):
                receipt.retry_after_s = Retry().parse_retry_after(response.headers["Retry-After"])
        # An exporter takes a redirect for a success.
        if status not in _RETRYABLE or receipt.retry_after_s is not None:
            raise StopRetrying
        return response


def _authorities(configured: object) -> str | bool:
    """Left alone, requests puts its variable before the configured file, and ignores the system's store."""
    if isinstance(configured, str):
        return configured
    system = ssl.get_default_verify_paths()
    return os.environ.get("REQUESTS_CA_BUNDLE") or system.cafile or True
