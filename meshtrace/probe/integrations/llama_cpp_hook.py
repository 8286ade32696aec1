"""llama-cpp-python: `Llama.generate`, which every completion runs, is a model call, and `Llama()` a load."""

from __future__ import annotations

import os
import weakref
from collections.abc import Generator
from typing import Any

from meshtrace import faults, probe
from meshtrace.probe.calls import LocalCall
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument
from meshtrace.probe.markers import model_load
from meshtrace.probe.recorder import Recorder
from meshtrace.probe.steps import Steps

_known: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def install(llama: Any, patches: Patches) -> None:
    can_offload = llama.llama_cpp.llama_supports_gpu_offload

    @faults.guarded
    def described(model: Any) -> dict[str, Any]:
        if model not in _known:
            _known[model] = _describe(model, on_cpu=not (model.model_params.n_gpu_layers and can_offload()))
        return _known[model]

    def load(wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> None:
        with model_load("Llama"):
            wrapped(*args, **kwargs)
            described(model)  # Now, while a relative path still leads to its file.

    def generate(wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> Any:
        tokens = wrapped(*args, **kwargs)
        if probe.active is None:
            return tokens
        return _followed(tokens, model, described(model) or {}, argument(args, kwargs, 0, "tokens"))

    patches.wrap(llama.Llama, "__init__", load)
    patches.wrap(llama.Llama, "generate", generate)


def _followed(tokens: Generator[int, Any, None], model: Any, description: dict[str, Any], prompt: Any) -> Any:
    recorder = probe.active
    call = recorder and _start(recorder, model, description, prompt)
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
def _start(recorder: Recorder, model: Any, description: dict[str, Any], prompt: Any) -> LocalCall | None:
    held = model.input_ids[: model.n_tokens].tolist()
    name = os.path.splitext(os.path.basename(model.model_path))[0]
    # It keeps the last call's tokens, and always evaluates at least one.
    pairs = enumerate(zip(held, prompt[:-1], strict=False))
    cached_tokens = next((at for at, (old, new) in pairs if old != new), min(len(held), len(prompt) - 1))
    call = recorder.enter_local_call("llama-cpp-python", name, description)
    if call is not None:
        call.input_tokens, call.cached_tokens = len(prompt), max(cached_tokens, 0)
    return call


def _describe(model: Any, on_cpu: bool) -> dict[str, Any]:
    """In the form that `meshtrace.models.described` reads."""
    return {
        # With drafts, its tokens are not steps, so the file's figures do not apply.
        "gguf_path": os.path.abspath(model.model_path) if model.draft_model is None else None,
        "device": "cpu" if on_cpu else None,
        "context_tokens": int(model.n_ctx()),
        "threads": int(model.n_threads),
        "slots": 1,
    }
