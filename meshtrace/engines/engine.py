"""What an engine is. The defaults describe a server of which nothing is known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

from meshtrace.engines.metadata import Metadata
from meshtrace.engines.observed import Notes, Observed, Remainder
from meshtrace.engines.options import Option, Setting, larger_context
from meshtrace.json_fields import Json
from meshtrace.protocols.reply import Reply
from meshtrace.records.gpu_layout import GpuLayout
from meshtrace.records.model import ModelFacts, SettingChange
from meshtrace.records.timeline import UNKNOWN_ENGINE, Extra
from meshtrace.units import to_ns


class Engine:
    name = UNKNOWN_ENGINE  # As `gen_ai.provider.name` and the journal give it.
    title = "the engine"
    programs: tuple[str, ...] = ()  # A program or a Python module, and its subcommand if any.
    variables: tuple[str, ...] = ()  # Those of its environment that `look_up` reads.
    native_protocol: str | None = None
    own_page: tuple[str, str] | None = None  # A path that only this engine serves, and a key in its JSON.
    model_owner: str | None = None  # In /v1/models. It tells apart the engines that have the same page.
    # Its performance settings. Those under a `Setting` are changed by `change`, and the rest only read.
    options: ClassVar[Mapping[str, Option]] = {}
    # The series on its /metrics page, each with the field of EngineLoad that it gives.
    # A name may end in one {label="value"}, as in PromQL.
    load_series: ClassVar[Mapping[str, str]] = {}
    outcome_series: ClassVar[Mapping[str, str]] = {}  # Likewise, for those that only `doctor` reads.
    replica_label: str | None = None  # Tells apart the replicas behind one server.
    slots_page: str | None = None  # Lists its slots as llama-server does, and answers only between steps.
    overlapping_labels: tuple[str, ...] = ()  # Series that differ only in these count the same sequences.
    metrics_flag: str | None = None  # What turns that page on, where it is off by default.
    timed_by: Literal["replies", "native_replies", "metrics"] | None = None  # Gives the exact phases.
    fixed_cost_s = 0.0  # What a call usually spends before its prefill, with no wait.

    default_slots: tuple[int, ...] = ()  # Where they depend on the device, and it does not say.
    batches = False  # With default settings, it decodes several calls in one step.
    serves_in_turn = False  # With default settings, it serves one call at a time.
    offloads_to_cpu = False  # Layers that do not fit on the GPU run on the CPU, and are not uploaded.
    claims_memory_at_start = False
    truncates_prompts = False  # It cuts a prompt that is too long, where others refuse it.
    holds_back_tool_calls = False  # A tool call is sent in one piece, once all of it is generated.
    streams_by_step = False  # A frame holds all the tokens of one step.
    free_extras: tuple[Extra, ...] = ()  # It ignores these, or they cost it nothing.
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

    def change(self, setting: Setting, amount: float | None, facts: ModelFacts) -> SettingChange | None:
        """What to type to get `amount` of it. None where it is already so, or this engine has no such way."""
        option, settings = self.options.get(setting), facts.settings
        if option is None:
            return None
        if amount is None:
            return option.turned_on(settings)
        match setting:
            case "threads" if facts.threads and not option.given_as(settings):
                return option.to({option.names[0]: str(facts.threads)}, int(amount))
            case "threads" | "batch_threads":
                return option.to(settings, int(amount))
            case "context":
                tokens = larger_context(amount, facts.context_tokens, self.longest_context(facts))
                change = option.to(settings, tokens) if tokens else None
                return change and replace(change, current=str(facts.context_tokens))
            case "exact_context":
                return option.to(settings, int(amount))
            case "prefill_chunk":
                return option.at_most(settings, amount)
            case "batch_size" | "loaded_models" | "slots" | "tensor_parallel":
                return option.at_least(settings, amount)
            case _:
                return option.turned_on(settings)

    def longest_context(self, facts: ModelFacts) -> int | None:
        """That it may be set to. None for no known limit."""
        # Those that claim their memory at the start refuse to start with more than the model's own.
        return facts.trained_tokens or (facts.context_tokens if self.claims_memory_at_start else None)

    def count(self, setting: Setting, facts: ModelFacts) -> int | None:
        """None where it is not known, or the engine chooses."""
        return self.options[setting].count(facts.settings) if setting in self.options else None

    def keep_alive_s(self, facts: ModelFacts) -> float | None:
        """After how long without a call it unloads the model. None for never, and where it is not known."""
        option = self.options.get("keep_loaded")
        return option.seconds(facts.settings) if option else None

    def is_off(self, setting: Setting, facts: ModelFacts) -> bool:
        """Whether the user has turned off what is on by default."""
        return setting in self.options and self.options[setting].is_off(facts.settings)

    def drafts(self, settings: Mapping[str, str]) -> bool:
        """Whether its settings turn on speculative decoding."""
        return "drafts" in self.options and self.options["drafts"].value(settings) not in (None, "0")

    def is_hosted(self, model: str, frames: Sequence[Json]) -> bool:
        """Whether it hands this call on to its maker's service."""
        return False

    def layout(self, facts: ModelFacts, cards: int) -> GpuLayout | None:
        """How it uses the cards that it was seen to hold. None where that is not known."""
        if self.offloads_to_cpu:  # It moves whole layers, also from card to card.
            return GpuLayout(pipeline=cards)
        sizes = (self.options.get(name) for name in ("tensor_parallel", "pipeline", "data_parallel"))
        tensor, pipeline, data = ((one and one.count(facts.settings)) or 1 for one in sizes)
        if tensor * pipeline * data < cards:
            return None
        ranks = min(data, max(cards // (tensor * pipeline), 1))  # The others are other servers.
        return GpuLayout(tensor, pipeline, ranks, peer_to_peer=not self.peer_to_peer_again(facts))

    def peer_to_peer_again(self, facts: ModelFacts) -> SettingChange | None:
        """None unless the user has turned it off."""
        option = self.options.get("peer_to_peer")
        return option.turned_on(facts.settings) if option else None

    def receives_kv(self, facts: ModelFacts) -> bool:
        """Whether another server evaluates its prompts, and sends it their KV cache."""
        return False

    def slot_bytes(self, facts: ModelFacts) -> int:
        """The memory that it allocates for one more slot."""
        return 0

    def kv_tokens(self, facts: ModelFacts) -> int | None:
        """What its KV cache holds, of all sequences together."""
        return None

    def on_loopback(self, port: int) -> Mapping[str, str]:
        """The settings that start a second instance there, which leaves the first alone."""
        return {"--host": "127.0.0.1", "--port": str(port)}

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
