"""What earlier calls tell us about later ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from meshtrace import limits
from meshtrace.calls.prompts.prefill_rate import PrefillRate
from meshtrace.calls.prompts.reuse import PromptComparer, PromptHistory
from meshtrace.calls.speeds import Speeds
from meshtrace.engines.observed import Notes
from meshtrace.protocols.ollama import LOAD_OPTIONS
from meshtrace.records.timeline import ModelCall
from meshtrace.units import NS_PER_S

_KEEP_ALIVE_NS = 300 * NS_PER_S  # The usual keep-alive. After it, a model would have been unloaded anyway.


@dataclass
class ModelHistory(PromptHistory):
    served_ns: int | None = None  # When a call to it last ended.
    load_options: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    notes: Notes = field(default_factory=dict)
    prefill_rate: PrefillRate = field(default_factory=PrefillRate)
    speeds: Speeds = field(default_factory=Speeds)

    def idle_s(self, at_ns: int) -> float | None:
        return None if self.served_ns is None else max(at_ns - self.served_ns, 0) / NS_PER_S

    def may_be_unloaded(self, at_ns: int) -> bool:
        return self.served_ns is None or at_ns - self.served_ns > _KEEP_ALIVE_NS


@dataclass
class EndpointHistory:
    ended_ns: int | None = None  # When a call of any kind last ended there.
    model: ModelHistory | None = None  # The one that last generated.


class CallHistory:
    def __init__(self, prompts: PromptComparer | None = None) -> None:
        self.prompts = prompts or PromptComparer()
        self._models: dict[tuple[str, str], ModelHistory] = {}
        self._endpoints: dict[str, EndpointHistory] = {}

    def endpoint(self, endpoint: str) -> EndpointHistory:
        if endpoint not in self._endpoints and len(self._endpoints) >= limits.ENDPOINTS:
            return EndpointHistory()
        return self._endpoints.get(endpoint) or self._endpoints.setdefault(endpoint, EndpointHistory())

    def model(self, endpoint: str, model: str) -> ModelHistory:
        key = model_key(endpoint, model)
        known = self._models.pop(key, None)  # Put back last, as the most recently used.
        self._models[key] = known or ModelHistory()
        if len(self._models) > limits.MODELS:
            del self._models[next(iter(self._models))]
        return self._models[key]

    def skip_call(self, endpoint: str, model: str, end_ns: int) -> None:
        """Its prompt is not in the index, so its conversation will seem to have a gap."""
        if known := self._models.get(model_key(endpoint, model)):
            known.watched_from_ns = end_ns

    def with_load(self, call: ModelCall, options: str | None, start_ns: int, loaded_ns: int) -> ModelCall:
        """Notes that the call loaded its model, and adds what may have unloaded it."""
        known = self.model(*call.key)
        known.loaded_ns = loaded_ns
        if known.served_ns is None or not 0 <= start_ns - known.served_ns <= _KEEP_ALIVE_NS:
            return call
        if options and known.load_options and options != known.load_options:
            changed = (name for name in LOAD_OPTIONS if known.options.get(name) != call.options.get(name))
            before = {name: known.options.get(name, "") for name in changed}
            return replace(call, reloaded_by="options", options_before=before)
        others = (one for (at, _), one in self._models.items() if at == call.endpoint and one is not known)
        rivals = sum((one.loaded_ns or 0) > known.served_ns for one in others)
        return replace(call, reloaded_by="rival", rivals=rivals) if rivals else call


def model_key(endpoint: str, model: str) -> tuple[str, str]:
    return endpoint, model.removesuffix(":latest")
