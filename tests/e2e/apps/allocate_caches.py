"""Prints, for each configuration, the cache that transformers allocates and the config.json that it saves."""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from meshtrace.models import hf_facts


def tensors(layer, name):
    held = getattr(layer, name, None)
    return [one for one in (held.values() if isinstance(held, dict) else [held]) if one is not None]


tokens, found = int(sys.argv[1]), {}
for name, fields in json.loads(sys.argv[2]).items():
    config = AutoConfig.for_model(**fields)
    with torch.device("meta"), torch.no_grad():  # Shapes with no memory behind them.
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        output = model(torch.zeros(1, tokens, dtype=torch.long), use_cache=True)
    layers = (output.get("past_key_values") or output.cache_params).layers
    held = [part for layer in layers for part in (tensors(layer, "keys") + tensors(layer, "values"))]
    # transformers keeps a convolution's newest input too, which llama.cpp and vLLM do not.
    states = [part[..., 1:] for layer in layers for part in tensors(layer, "conv_states")]
    states += [part for layer in layers for part in tensors(layer, "recurrent_states")]
    found[name] = {
        "bytes": sum(part.numel() * part.element_size() for part in held),
        "state_values": sum(part.numel() for part in states),
        "saved": json.loads(config.to_json_string()),
        "loaded_as_saved": hf_facts.facts(config.to_dict(), ()).kv
        == hf_facts.facts(json.loads(config.to_json_string()), ()).kv,
    }
print(json.dumps(found))
