"""Ollama. Its timings leave out the wait for a slot and the sampling, and report a load on every call."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import psutil

from meshtrace.engines import options, weights
from meshtrace.engines.engine import Engine
from meshtrace.engines.metadata import Metadata
from meshtrace.engines.observed import (
    HANDOVER_NS,
    SHORTEST_LOAD_S,
    SHORTEST_QUEUE_NS,
    Notes,
    Observed,
    Remainder,
)
from meshtrace.engines.options import COMPLETE, PROTOCOL, Option, Setting
from meshtrace.json_fields import Json, child, children, count, figure, name
from meshtrace.models import gguf_facts, memory
from meshtrace.protocols import llama_cpp
from meshtrace.protocols.overrides import read_overrides
from meshtrace.protocols.reply import Reply
from meshtrace.records.model import ModelFacts, SettingChange
from meshtrace.units import NS_PER_S, to_ns

# It reads a model's header on every call, which takes up to 130 ms.
_LOAD_TO_WARM_RATIO = 3
# The most that sampling a token takes, plainly and under a grammar, with the largest vocabularies in use.
_MOST_SAMPLING_S = {False: 0.005, True: 0.06}
_CLOUD_TAG = re.compile(r":([^:/]*-)?cloud$", re.IGNORECASE)
_DEFAULT_DRAFT_TOKENS = "4"
_OPTIONS = {
    "threads": Option("num_thread"),
    "context": Option("num_ctx OLLAMA_CONTEXT_LENGTH"),
    "exact_context": Option("num_ctx OLLAMA_CONTEXT_LENGTH"),
    "slots": Option("OLLAMA_NUM_PARALLEL", "1"),
    "batch_size": Option("num_batch", "512"),
    "prefill_chunk": Option("num_batch", "512"),
    "gpu_layers": Option("num_gpu"),
    "keep_loaded": Option("keep_alive OLLAMA_KEEP_ALIVE", "5m"),
    "loaded_models": Option("OLLAMA_MAX_LOADED_MODELS"),  # By default, three for each GPU.
    "kv_type": Option("OLLAMA_KV_CACHE_TYPE", "f16"),
    "attention": Option("OLLAMA_FLASH_ATTENTION"),
    "graphs": Option("GGML_CUDA_DISABLE_GRAPHS", is_switch=True),
    "reasoning": Option("think"),
    "drafts": Option("draft_num_predict"),
}
# It gives these architectures one slot, whatever it is told.
_ONE_SLOT = ("mllama", "qwen3vl", "qwen35", "qwen3next", "lfm2", "nemotron_h")


class Ollama(Engine):
    name = native_protocol = "ollama"
    title = "Ollama"
    programs = ("ollama",)
    variables = ("HOME", *options.variables(_OPTIONS.values()))
    options = _OPTIONS
    own_page = ("/api/version", "version")
    fixed_cost_s = 0.06  # It reads the model's header, in 25 to 130 ms.
    timed_by = "native_replies"
    offloads_to_cpu = truncates_prompts = holds_back_tool_calls = True
    serves_in_turn = loads_on_demand = loads_in_a_child = serves_model_facts = True
    serves_choices = False
    free_extras = ("grammar", "forced_tool", "prompt_logprobs", "mirostat", "dry")

    def recognises(self, frame: Json) -> bool:
        return frame.get("system_fingerprint") == "fp_ollama"

    def read_timings(self, frame: Json, reply: Reply) -> None:
        """Newer versions give them on /v1 too. Their `prompt_n` includes cached tokens, so it is not read."""
        llama_cpp.read_durations(frame, reply)

    def is_hosted(self, model: str, frames: Sequence[Json]) -> bool:
        """A copy of a cloud model under another name shows only in its replies."""
        return bool(_CLOUD_TAG.search(model)) or any(name(frame, "remote_host") for frame in frames)

    def look_up(self, metadata: Metadata, model: str) -> ModelFacts | None:
        loaded = loaded_entry(metadata, model)
        # /api/show parses the model's file on every call, so it is asked once for each digest.
        facts = metadata.remember((model, name(loaded, "digest")), lambda: _described(metadata, model))
        allocated, on_gpu = figure(loaded, "size"), figure(loaded, "size_vram")
        # It does not start without HOME, so that shows whether its environment could be read.
        if facts and "HOME" in metadata.environment:
            settings = {**options.read(_OPTIONS.values(), (), metadata.environment), COMPLETE: ""}
            slots = 1 if _has_one_slot(facts) else _OPTIONS["slots"].count(settings) or 1
            settings |= facts.settings
            facts = replace(facts, slots=slots, threads=_default_threads(metadata), settings=settings)
        if not allocated or on_gpu is None:
            return facts
        return replace(
            facts or ModelFacts(),
            gpu_share=min(on_gpu / allocated, 1.0),
            context_tokens=count(loaded, "context_length"),
        )

    def change(self, setting: Setting, amount: float | None, facts: ModelFacts) -> SettingChange | None:
        settings = facts.settings
        change = self._native_change(setting, amount, facts)
        if change is None or change.name.isupper():
            return change
        is_native = settings.get(PROTOCOL, self.name) in ("", self.name)  # /v1 ignores the native options.
        if setting == "reasoning" and not is_native:
            return Option("reasoning_effort").to(settings, "low" if change.proposed == "low" else "none")
        # A variable holds for every caller, but does not override a request or the model's own parameter.
        variable = _OPTIONS[setting].names[-1]
        if variable.isupper() and change.name not in settings and (COMPLETE in settings or not is_native):
            return replace(change, name=variable)
        return change if is_native else replace(change, set_in="the model's Modelfile")

    def _native_change(
        self, setting: Setting, amount: float | None, facts: ModelFacts
    ) -> SettingChange | None:
        settings, own = facts.settings, _OPTIONS.get(setting)
        match setting:
            case "slots" if _has_one_slot(facts):
                return None
            case "keep_loaded" if own:
                return None if (own.value(settings) or "").startswith("-") else own.to(settings, -1)
            case "gpu_layers" if own:  # Where no number is given, it fills the GPU by itself.
                layers = own.number(settings)
                if layers is None or layers < 0 or not (facts.layers and facts.stored_bytes):
                    return None
                cache_bytes = self.slot_bytes(facts) * (facts.slots or 1)
                model = memory.Offload(facts, cache_bytes)
                room_bytes = model.gpu_bytes(int(layers)) + (amount or 0) - memory.OVERHEAD_BYTES["hbm"]
                return own.to(settings, -1) if model.layers_within(room_bytes) > layers else None
            case "kv_type" if own:  # It is ignored without flash attention.
                also = (
                    ""
                    if _OPTIONS["attention"].value(settings) in ("1", "true")
                    else "OLLAMA_FLASH_ATTENTION=1"
                )
                return own.to(settings, "q8_0", also) if own.value(settings) == "f16" else None
            case "reasoning" if own:  # gpt-oss always reasons.
                return own.to(settings, "low" if facts.architecture in ("gptoss", "gpt-oss") else "false")
        return super().change(setting, amount, facts)

    def slot_bytes(self, facts: ModelFacts) -> int:
        return memory.sequence_bytes(facts, facts.context_tokens or 0)

    def on_loopback(self, port: int) -> Mapping[str, str]:
        # As it starts, it deletes unused blobs: also those that another instance is still downloading.
        return {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NOPRUNE": "1"}

    def served_models(self, metadata: Metadata) -> list[str]:
        loaded = children(metadata.get("/api/ps"), "models")
        return [found for entry in loaded if (found := name(entry, "name"))]

    def really_loaded(self, load_s: float, seen: Observed, notes: Notes) -> bool:
        # Callers that arrive together read the header at once, on the same cores.
        warm_s = notes.get("warm_load_s", 0) * max(_LOAD_TO_WARM_RATIO, 1 + seen.callers_ahead)
        loaded = load_s >= max(SHORTEST_LOAD_S, warm_s)
        if (runner_ns := seen.newest_child_ns) is not None:
            if seen.start_ns <= runner_ns <= seen.start_ns + to_ns(load_s):
                loaded = True
            elif seen.last_served_ns is not None and runner_ns < seen.last_served_ns < seen.start_ns:
                loaded = False  # The runner that served the last call is still the newest.
        if not loaded:
            notes["warm_load_s"] = min(load_s, notes.get("warm_load_s", load_s))
        return loaded

    def divide_remainder(
        self, seen: Observed, ready_ns: int, prefill_ns: int, decode_ns: int, notes: Notes
    ) -> Remainder:
        if seen.reply.total_s is None:
            return super().divide_remainder(seen, ready_ns, prefill_ns, decode_ns, notes)
        end_ns = min(seen.start_ns + to_ns(seen.reply.total_s), seen.end_ns)
        spare_ns = max(end_ns - ready_ns - prefill_ns - decode_ns, 0)
        constrained, tokens = seen.body.constrained, seen.reply.output_tokens or 1
        note = "constrained_sampling_s" if constrained else "sampling_s"
        unsplit_ns = 0
        if seen.first_token_ns is not None:  # The wait comes before the first token, and sampling after it.
            queue_ns = seen.as_wait(min(spare_ns, seen.first_token_ns - ready_ns - prefill_ns))
        else:
            most_s = 3 * notes[note] if note in notes else _MOST_SAMPLING_S[constrained]
            excess_ns = spare_ns - to_ns(tokens * most_s) - SHORTEST_QUEUE_NS
            # A slot is freed when a peer ends, so the last one that ended in time bounds the wait.
            latest_start_ns = ready_ns + spare_ns + HANDOVER_NS
            freed_ns = max((end for end in seen.peer_ends_ns if end <= latest_start_ns), default=ready_ns)
            queue_ns = min(max(freed_ns - ready_ns, 0), spare_ns)
            if excess_ns > queue_ns and not constrained:
                queue_ns = spare_ns - to_ns(tokens * notes.get(note, 0))
            elif excess_ns > queue_ns:  # A slow grammar, or another process's calls: one caller cannot tell.
                unsplit_ns = excess_ns - queue_ns

        sampling_ns = spare_ns - queue_ns - unsplit_ns
        if not queue_ns and not unsplit_ns and not seen.callers_ahead and tokens > 1:
            per_token_s = sampling_ns / NS_PER_S / tokens
            notes[note] = (per_token_s + notes.get(note, per_token_s)) / 2
        # Plain sampling is left out, so that decode is the engine's own figure, unless it is a large part.
        is_decode = constrained or sampling_ns > max(decode_ns / 4, SHORTEST_QUEUE_NS)
        return Remainder(queue_ns, sampling_ns if is_decode else 0, unsplit_ns)


ENGINE = Ollama()


def default_url() -> str:
    """As Ollama's own clients read OLLAMA_HOST."""
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "127.0.0.1"
    if "://" in host:
        return host
    return (
        f"http://{'127.0.0.1' * host.startswith(':')}{host}{'' if re.search(r':[0-9]+$', host) else ':11434'}"
    )


def smallest_chat_model(metadata: Metadata) -> str | None:
    stored = sorted(
        children(metadata.get("/api/tags"), "models"), key=lambda entry: figure(entry, "size") or 0
    )
    for entry in stored:
        model = name(entry, "name")
        if model and not entry.get("remote_host"):  # A cloud model's prompts would leave the site.
            abilities = metadata.post("/api/show", {"model": model}).get("capabilities")
            if not isinstance(abilities, list) or "completion" in abilities:
                return model
    return None


def _has_one_slot(facts: ModelFacts) -> bool:
    return (facts.architecture or "").startswith(_ONE_SLOT)


def _default_threads(metadata: Metadata) -> int | None:
    """It counts the host's cores whatever its affinity is. Only some versions heed a container's quota."""
    quota = metadata.local_path("/sys/fs/cgroup/cpu.max")
    try:
        return psutil.cpu_count(logical=False) if not quota or quota.read_text().startswith("max") else None
    except OSError:
        return None


def _described(metadata: Metadata, model: str) -> ModelFacts | None:
    shown = metadata.post("/api/show", {"model": model})
    facts = _shape(metadata, model, shown)
    parameters = dict(re.findall(r"^(\w+) +(\S+)$", str(shown.get("parameters")), re.MULTILINE))
    if re.search(r"^DRAFT ", str(shown.get("modelfile")), re.MULTILINE):
        parameters.setdefault("draft_num_predict", _DEFAULT_DRAFT_TOKENS)
    return facts and replace(facts, settings=read_overrides({"options": parameters}))


def _shape(metadata: Metadata, model: str, shown: Json) -> ModelFacts | None:
    if not child(shown, "model_info") or children(shown, "tensors"):
        return _from_tensors(shown)
    # Newer versions list the tensors only beside the whole tokenizer, so the file is cheaper to read.
    blob = re.search(r"^FROM (.+)$", str(shown.get("modelfile")), re.MULTILINE)
    return (
        weights.gguf_file(metadata, blob and blob[1].strip())
        or _from_tensors(metadata.post("/api/show", {"model": model, "verbose": True}))
        or gguf_facts.facts(child(shown, "model_info"), [])  # Remembered, so that it is not asked again.
    )


def _from_tensors(shown: Json) -> ModelFacts | None:
    tensors = []
    for tensor in children(shown, "tensors"):
        shape = tensor.get("shape")
        if not isinstance(shape, list) or not all(isinstance(size, int) and size >= 0 for size in shape):
            return None
        size_bytes = gguf_facts.tensor_bytes(name(tensor, "type") or "", shape)
        if size_bytes is None:
            return None
        tensors.append((name(tensor, "name") or "", size_bytes))
    return gguf_facts.facts(child(shown, "model_info"), tensors) if tensors else None


def loaded_entry(metadata: Metadata, model: str) -> Json:
    wanted = {model.lower(), f"{model.lower()}:latest"}
    entries = children(metadata.get("/api/ps"), "models")
    return next((entry for entry in entries if (name(entry, "name") or "").lower() in wanted), {})
