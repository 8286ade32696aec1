"""llama-cpp-python: `Llama.generate`, which every completion runs, is a model call, and `Llama()` a load."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshtrace import faults, tracing
from meshtrace.integrations.patches import Patches, argument
from meshtrace.models import gguf
from meshtrace.records.model import ModelFacts
from meshtrace.tracing.calls import LocalCall
from meshtrace.tracing.markers import model_load
from meshtrace.tracing.recorder import Recorder
from meshtrace.tracing.steps import Steps

_known: weakref.WeakKeyDictionary[Any, ModelFacts] = weakref.WeakKeyDictionary()


def install(llama: Any, patches: Patches) -> None:
    can_offload = llama.llama_cpp.llama_supports_gpu_offload

    @faults.guarded
    def facts_of(model: Any) -> ModelFacts:
        if model not in _known:
            _known[model] = _read_facts(model, on_cpu=not (model.model_params.n_gpu_layers and can_offload()))
        return _known[model]

    def load(wrapped: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with model_load("Llama"):
            wrapped(*args, **kwargs)
            if tracing.active is not None:
                facts_of(model)  # Now, so that no call has to read the file.

    def generate(wrapped: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tokens = wrapped(*args, **kwargs)
        if tracing.active is None:
            return tokens
        return _followed(tokens, model, facts_of(model) or ModelFacts(), argument(args, kwargs, 0, "tokens"))

    patches.wrap(llama.Llama, "__init__", load)
    patches.wrap(llama.Llama, "generate", generate)


def _followed(tokens: Generator[int, Any, None], model: Any, facts: ModelFacts, prompt: Any) -> Any:
    recorder = tracing.active
    call = recorder and _start(recorder, model, facts, prompt)
    if not call:
        return (yield from tokens)
    steps, sent = Steps(call), None
    while True:
        try:
            token = tokens.send(sent)
        except StopIteration:
            return steps.finish(None)
        except BaseException as error:
            steps.finish(error)
            raise
        steps.suspend(token)
        left_ns = call.last_token_ns
        try:
            sent = yield token
        except BaseException:
            # It generates without end, so being left is how a call finishes.
            faults.guarded(call.finish)(None, left_ns)
            tokens.close()
            raise
        steps.resume(None)


@faults.guarded
def _start(recorder: Recorder, model: Any, facts: ModelFacts, prompt: Any) -> LocalCall | None:
    held, name = model.input_ids[: model.n_tokens].tolist(), Path(model.model_path).stem
    # It keeps the last call's tokens, and always evaluates at least one.
    pairs = enumerate(zip(held, prompt[:-1], strict=False))
    cached_tokens = next((at for at, (old, new) in pairs if old != new), min(len(held), len(prompt) - 1))
    call = recorder.enter_local_call("llama-cpp-python", name, facts)
    if call is not None:
        call.input_tokens, call.cached_tokens = len(prompt), max(cached_tokens, 0)
    return call


def _read_facts(model: Any, on_cpu: bool) -> ModelFacts:
    facts = ModelFacts()
    if model.draft_model is None:  # With drafts, its tokens are not steps.
        with contextlib.suppress(OSError, ValueError):
            facts = gguf.read_facts(Path(model.model_path))
    return replace(
        facts,
        device="cpu" if on_cpu else None,
        context_tokens=model.n_ctx(),
        threads=model.n_threads,
        slots=1,
    )
