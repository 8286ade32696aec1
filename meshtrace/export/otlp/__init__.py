"""Traces and metrics by OpenTelemetry's own OTLP exporters, without a provider.

Import it only where OTLP is configured: it loads the SDK and protobuf.
"""

from meshtrace.export.otlp import variables

variables.import_the_sdk()
