"""What an engine is. The defaults describe a server of which nothing is known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Literal

from meshtrace.engines.metadata import Metadata
from meshtrace.engines.observed import Notes, Observed, Remainder
from meshtrace.json_fields import Json
from meshtrace.protocols.reply import Reply
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import UNKNOWN_ENGINE
from meshtrace.units import to_ns

Setting = Literal[
    "context",
    "gpu_layers",
    "keep_loaded",
    "kv_memory",
    "kv_type",
    "loaded_models",
    "output_limit",
    "prefill_chunk",
    "prefix_cache",
    "reasoning",
    "slots",
    "threads",
    "weight_format",
]


class Engine:
    name = UNKNOWN_ENGINE  # As `gen_ai.provider.name` and the journal give it.
    title = "the engine"
    programs: tuple[str, ...] = ()  # A program or a Python module, and its subcommand if any.
    variables: tuple[str, ...] = ()  # Those of its environment that `look_up` reads.
    native_protocol: str | None = None
    own_page: tuple[str, str] | None = None  # A path that only this engine serves, and a key in its JSON.
    # What a user types to change each thing.
    settings: ClassVar[Mapping[Setting, str]] = {}
    # The series on its /metrics page, each with the field of EngineLoad that it gives.
    # A name may end in one {label="value"}, as in PromQL.
    load_series: ClassVar[Mapping[str, str]] = {}
    metrics_flag: str | None = None  # What turns that page on, where it is off by default.
    timed_by: Literal["replies", "native_replies", "metrics"] | None = None  # Gives the exact phases.
    fixed_cost_s = 0.0  # What a call usually spends before its prefill, with no wait.

    batches = False  # With default settings, it decodes several calls in one step.
    serves_in_turn = False  # With default settings, it serves one call at a time.
    offloads_to_cpu = False  # Layers that do not fit on the GPU run on the CPU, and are not uploaded.
    tensor_parallel = False  # Several GPUs share each layer, instead of taking whole layers in turn.
    claims_memory_at_start = False
    truncates_prompts = False  # It cuts a prompt that is too long, where others refuse it.
    holds_back_tool_calls = False  # A tool call is sent in one piece, once all of it is generated.
    streams_by_step = False  # A frame holds all the tokens of one step.
    serves_choices = True  # It honours `n`.
    loads_on_demand = False  # A call may find its model unloaded.
    loads_in_a_child = False  # Each load starts a process.
    serves_model_facts = False  # Any client can ask for a model's shape, with no access to its file.

    def recognises(self, frame: Json) -> bool:
        """Whether a frame of a shared protocol carries this engine's mark."""
        return False

    def read_timings(self, frame: Json, reply: Reply) -> None:
        """Reads what the engine adds to the protocol's frame."""

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        return None

    def served_models(self, metadata: Metadata) -> list[str]:
        """The names to look up. An empty one stands for the only model."""
        return [""]

    def really_loaded(self, load_s: float, seen: Observed, notes: Notes) -> bool:
        """Whether a reported load time was a load."""
        return True

    def divide_remainder(
        self, seen: Observed, ready_ns: int, prefill_ns: int, decode_ns: int, notes: Notes
    ) -> Remainder:
        """Accounts for the time between the model being ready and the call's end that no timing covers."""
        # An engine's own figure may begin only once the step in progress, perhaps a long prefill, has ended.
        gap_ns, reported_ns = (
            seen.decode_start_ns(decode_ns) - prefill_ns - ready_ns,
            to_ns(seen.reply.queue_s),
        )
        return Remainder(reported_ns + seen.as_wait(gap_ns - reported_ns))
