"""Every name that leaves the process: one table of metrics for both routes, and the span attributes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

SCOPE = "meshtrace"
# The GenAI conventions are not stable. These names are as this release of the conventions has them.
SCHEMA_URL = "https://opentelemetry.io/schemas/1.41.0"

SERVICE = "service.name"
ERROR_TYPE = "error.type"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
CODE_FUNCTION, CODE_FILE, CODE_LINE = "code.function.name", "code.file.path", "code.line.number"
OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
MODEL = "gen_ai.request.model"
AGENT = "gen_ai.agent.name"
TOOL = "gen_ai.tool.name"
CONVERSATION = "gen_ai.conversation.id"
TOKEN_TYPE = "gen_ai.token.type"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
CACHED_TOKENS = "gen_ai.usage.cache_read.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
FINISH_REASONS = "gen_ai.response.finish_reasons"
FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
DATA_SOURCE = "gen_ai.data_source.id"
RETRIEVAL = "retrieval"
INVOKE_AGENT = "invoke_agent"
EXECUTE_TOOL = "execute_tool"

PHASE = "meshtrace.phase"
SPLIT = "meshtrace.split"
OUTCOME = "meshtrace.outcome"
PAUSED = "meshtrace.paused_s"
RETRIED = "meshtrace.retried"
UNFINISHED = "meshtrace.unfinished"
BUNDLE = "meshtrace.bundle"
REJECT_REASON = "meshtrace.reject_reason"
FIRST_USEFUL = "meshtrace.first_useful_s"
WARNINGS = "meshtrace.warnings"
ENGINE_SECONDS = "meshtrace.engine_s"
BOTTLENECK = "meshtrace.bottleneck."  # These seven are prefixes.
FIX = "meshtrace.fix."
CACHE = "meshtrace.cache."
EVIDENCE = "meshtrace.evidence."
CAUSE_TIMES = "meshtrace.causes_s."
PHASE_TIMES = "meshtrace.phases_s."
READINGS = "meshtrace.readings."

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 7.5, 10, 15, 20, 30, 45, 60, 120, 300, 600)
# The conventions' own bounds, with three more doublings to pass ten minutes.
_OPERATION_SECONDS = tuple(round(0.01 * 2**power, 2) for power in range(17))
_TOKENS = tuple(4**power for power in range(14))
_PROMETHEUS_UNITS = {"s": "_seconds", "By": "_bytes", "By/s": "_bytes_per_second"}


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    kind: Literal["counter", "histogram", "gauge"]
    unit: str
    labels: tuple[str, ...]  # Every series has SERVICE too.
    description: str
    buckets: tuple[float, ...] = _SECONDS

    @cached_property
    def has_exemplars(self) -> bool:
        """Only for times. An app's meter provider would draw a counter's with the app's `random`."""
        return self.kind == "histogram" and self.unit == "s"

    @property
    def prometheus_name(self) -> str:
        """As the Collector spells it."""
        suffix = _PROMETHEUS_UNITS.get(self.unit, "") + ("_total" if self.kind == "counter" else "")
        return prometheus_label(self.name) + suffix


def prometheus_label(name: str) -> str:
    return name.replace(".", "_")


_VERDICT = ("agent", "phase", "domain", "cause")
_CALL = (OPERATION, PROVIDER, MODEL, SERVER_ADDRESS, SERVER_PORT)

REQUESTS = Metric("meshtrace.requests", "counter", "{request}", ("agent", "outcome"), "Requests attempted.")
INNER_REQUESTS = Metric(
    "meshtrace.inner_requests",
    "counter",
    "{request}",
    ("agent",),
    "Requests that another traced service made.",
)
REQUEST_DURATION = Metric(
    "meshtrace.request.duration", "histogram", "s", ("agent", "outcome"), "Wall time of a request."
)
FIRST_USEFUL_TIME = Metric(
    "meshtrace.first_useful", "histogram", "s", ("agent",), "Time until a person could use some content."
)
PHASE_DURATION = Metric(
    "meshtrace.phase.duration", "histogram", "s", ("agent", "phase"), "A phase's time on the critical path."
)
BOTTLENECK_REQUESTS = Metric(
    "meshtrace.bottleneck.requests", "counter", "{request}", _VERDICT, "Requests by their verdict."
)
BOTTLENECK_TIME = Metric("meshtrace.bottleneck", "counter", "s", _VERDICT, "Time in the binding phase.")
CAUSE_TIME = Metric(
    "meshtrace.cause", "counter", "s", _VERDICT, "Time by cause. It sums to the requests' wall time."
)
SUBJECT_REQUESTS = Metric(
    "meshtrace.bottleneck.subject.requests",
    "counter",
    "{request}",
    ("agent", "cause", "subject"),
    "Requests by the tool, service, function or model that their verdict is about.",
)
FIX_REQUESTS = Metric(
    "meshtrace.fix.requests",
    "counter",
    "{request}",
    ("agent", "cause", "kind", "fix"),
    "Requests by their verdict's cause and their first action.",
)
PROMPT_TOKENS = Metric(
    "meshtrace.prompt_tokens",
    "counter",
    "{token}",
    ("agent", "cache"),
    "Prompt tokens: read from the cache (hit), sent before but evaluated again (miss), or new.",
)
MISSED_TOKENS = Metric(
    "meshtrace.cache_miss_tokens",
    "counter",
    "{token}",
    ("agent", "reason"),
    "Prompt tokens that were evaluated again, by the reason.",
)
ENGINE_TIME = Metric(
    "meshtrace.engine",
    "counter",
    "s",
    ("agent", SERVER_ADDRESS, SERVER_PORT),
    "An engine's time, by the agent that used it. Calls that are served together share it.",
)
DELAY_CAUSED = Metric(
    "meshtrace.delay_caused",
    "counter",
    "s",
    ("agent", SERVER_ADDRESS, SERVER_PORT),
    "Time that other agents' requests lost to this agent's calls at an engine.",
)
OBJECTIVE_REQUESTS = Metric(
    "meshtrace.objective.requests",
    "counter",
    "{request}",
    ("agent", "objective", "met"),
    "Requests by whether they met their agent's objective.",
)
IN_FLIGHT = Metric(
    "meshtrace.requests_in_flight", "gauge", "{request}", ("agent",), "Requests that are open."
)
OLDEST_AGE = Metric(
    "meshtrace.oldest_request_age", "gauge", "s", ("agent",), "The age of the oldest open request."
)
LONGEST_WAIT = Metric(
    "meshtrace.longest_wait",
    "gauge",
    "s",
    ("agent", "waits_for", "target"),
    "The longest that an open request has waited for each thing, with no sign of life from it.",
)
CALLS_IN_FLIGHT = Metric(
    "meshtrace.model_calls_in_flight",
    "gauge",
    "{call}",
    (SERVER_ADDRESS, SERVER_PORT),
    "Model calls that are open.",
)
ENGINE_SILENCE = Metric(
    "meshtrace.engine_silence",
    "gauge",
    "s",
    (SERVER_ADDRESS, SERVER_PORT),
    "How long an engine has sent nothing on any call, while calls were waiting for it.",
)
USUAL_SILENCE = Metric(
    "meshtrace.engine_usual_silence",
    "gauge",
    "s",
    (SERVER_ADDRESS, SERVER_PORT),
    "The longest that one of an engine's last 256 answers took to begin.",
)
TOOL_DURATION = Metric("meshtrace.tool.duration", "histogram", "s", ("tool",), "Wall time of a tool call.")
BANDWIDTH = Metric(
    "meshtrace.bandwidth", "gauge", "By/s", ("domain", "device", "direction", "source"), "Bandwidth in use."
)
CEILING = Metric(
    "meshtrace.bandwidth.ceiling", "gauge", "By/s", ("domain", "device", "source"), "What a domain can give."
)
MEMORY_USED = Metric("meshtrace.memory.used", "gauge", "By", ("domain", "device"), "Memory in use.")
MEMORY_LIMIT = Metric("meshtrace.memory.limit", "gauge", "By", ("domain", "device"), "Memory in all.")
WARNING_COUNT = Metric(
    "meshtrace.warnings", "counter", "{warning}", ("agent", "warning"), "Requests with each warning."
)
INFO = Metric("meshtrace.info", "gauge", "", ("version", "bundle"), "Always 1.")
DROPPED = Metric("meshtrace.dropped", "counter", "{item}", ("reason",), "What meshtrace failed to record.")
SAMPLER_UP = Metric("meshtrace.sampler.up", "gauge", "", ("sampler",), "1 while a source gives readings.")
OPERATION_DURATION = Metric(
    "gen_ai.client.operation.duration",
    "histogram",
    "s",
    (*_CALL, ERROR_TYPE),
    "GenAI operation duration.",
    _OPERATION_SECONDS,
)
FIRST_CHUNK_TIME = Metric(
    "gen_ai.client.operation.time_to_first_chunk",
    "histogram",
    "s",
    _CALL,
    "Time to the first chunk of a streamed reply.",
    _OPERATION_SECONDS,
)
TOKEN_USAGE = Metric(
    "gen_ai.client.token.usage",
    "histogram",
    "{token}",
    (*_CALL, TOKEN_TYPE),
    "Number of input and output tokens used.",
    _TOKENS,
)

METRICS = tuple(value for value in tuple(globals().values()) if isinstance(value, Metric))

Labels = tuple[str, ...]  # In the order of a metric's `labels`. An empty value means no such label.
Point = tuple[Metric, Labels, float]


def attributes(metric: Metric, labels: Labels, service: str) -> dict[str, str | int]:
    pairs = zip((*metric.labels, SERVICE), (*labels, service), strict=True)
    return {name: int(text) if name == SERVER_PORT else text for name, text in pairs if text}
