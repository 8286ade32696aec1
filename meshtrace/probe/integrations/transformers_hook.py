"""transformers: `generate` is a model call, and `from_pretrained` is a model load. No argument is changed."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
import weakref
from collections import Counter
from typing import Any

from meshtrace import faults, probe
from meshtrace.probe.calls import LocalCall
from meshtrace.probe.integrations.patches import Args, Kwargs, Patches, argument
from meshtrace.probe.markers import model_load
from meshtrace.probe.recorder import Recorder


class _Generating(threading.local):
    depth = 0  # A draft model's `generate` runs inside the main one's.
    call: LocalCall | None = None
    first_length = 0


_PLAIN_WEIGHTS = ("Parameter", "Params4bit", "Int8Params")  # Other classes give their unpacked size.
_generating = _Generating()
_known: weakref.WeakKeyDictionary[Any, tuple[object, dict[str, Any]]] = weakref.WeakKeyDictionary()


def install_generate(generation: Any, patches: Patches) -> None:
    patches.wrap(generation.GenerationMixin, "generate", _generate)
    # Every decoding strategy asks this, once a step, whether to stop.
    patches.wrap(generation.StoppingCriteriaList, "__call__", _check_stop)


def install_load(modeling: Any, patches: Patches) -> None:
    patches.wrap(modeling.PreTrainedModel, "from_pretrained", _from_pretrained)


def _from_pretrained(wrapped: Any, _: Any, args: Args, kwargs: Kwargs) -> Any:
    with model_load("from_pretrained"):
        return wrapped(*args, **kwargs)


def _generate(wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> Any:
    recorder, state = probe.active, _generating
    if recorder is None:
        return wrapped(*args, **kwargs)
    call = None
    if not state.depth:
        call = state.call = _start(recorder, model, args, kwargs)
    state.depth += 1
    failure = None
    try:
        return wrapped(*args, **kwargs)
    except BaseException as error:
        failure = error
        raise
    finally:
        state.depth -= 1
        if call is not None:
            state.call = None
            recorder.exit(call, failure)
        del failure


@faults.guarded
def _start(recorder: Recorder, model: Any, args: Args, kwargs: Kwargs) -> LocalCall | None:
    name = str(getattr(model, "name_or_path", "") or type(model).__name__)
    name = os.path.basename(name.rstrip("/")) if os.path.isabs(name) else name
    call = recorder.enter_local_call("transformers", name, _description(model) or {})
    given = (argument(args, kwargs, 0, "inputs"), kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    shape = next((tuple(one.shape) for one in given if one is not None and hasattr(one, "shape")), ())
    if call is not None and len(shape) >= 2:
        call.sequences, call.input_tokens = int(shape[0]), int(shape[1])
    return call


def _check_stop(wrapped: Any, criteria: Any, args: Args, kwargs: Kwargs) -> Any:
    stopped = wrapped(*args, **kwargs)
    if _generating.depth == 1 and _generating.call is not None:
        _note_step(_generating.call, criteria, argument(args, kwargs, 0, "input_ids"), stopped)
    return stopped


@faults.guarded
def _note_step(call: LocalCall, criteria: Any, token_ids: Any, stopped: Any) -> None:
    length = int(token_ids.shape[-1])
    if not call.steps:
        # A GPU runs behind the host. `generate` is about to wait for this same value, so it costs nothing.
        bool(stopped.any())
        _generating.first_length = length
    call.token()
    call.output_tokens = length - _generating.first_length + 1
    limit = criteria.max_length
    call.finish_reason = "length" if limit is not None and length >= limit else "stop"


@faults.guarded
def _description(model: Any) -> dict[str, Any]:
    """In the form that `meshtrace.models.described` reads. It is the same object until something changes."""
    first, threads = next(model.parameters()), sys.modules["torch"].get_num_threads()
    state = (first.device, first.dtype, threads)
    if model not in _known or _known[model][0] != state:
        parameters = list(model.named_parameters())  # Tied weights are listed once.
        # GPTQ and AWQ keep their packed weights in buffers.
        buffers = model.named_buffers() if getattr(model, "hf_quantizer", None) else ()
        sizes: Counter[str] = Counter()
        for name, tensor in (*parameters, *buffers):
            sizes[re.sub(r"\.\d+\.", ".0.", name)] += tensor.numel() * tensor.element_size()
        description = {
            "config": json.loads(json.dumps(model.config.to_dict(), default=str, skipkeys=True)),
            "tensors": dict(sizes),
            "kv_value_bytes": max(first.element_size(), 2),
            "unpacked": any(type(weights).__name__ not in _PLAIN_WEIGHTS for _, weights in parameters),
            "device": _device(model, {weights.device for _, weights in parameters}),
            "threads": threads,
        }
        _known[model] = state, description
    return _known[model][1]


def _device(model: Any, devices: set[Any]) -> str:
    if all(device.type == "cpu" for device in devices):
        return "cpu"
    gpus = [device for device in devices if device.type == "cuda"]
    if len(gpus) == 1:
        uuid = getattr(sys.modules["torch"].cuda.get_device_properties(gpus[0]), "uuid", None)
        return f"GPU-{uuid}" if uuid else str(gpus[0])
    # Several GPUs; or weights that accelerate keeps off the device, and uploads for each step.
    uses_cuda = gpus or any(isinstance(place, int) for place in getattr(model, "hf_device_map", {}).values())
    return "cuda" if uses_cuda else next(iter(devices)).type
