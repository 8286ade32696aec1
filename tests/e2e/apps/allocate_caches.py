"""Prints, for each configuration, the cache that transformers allocates and the config.json that it saves."""

import json
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from meshtrace.models import hf_facts

tokens, found = int(sys.argv[1]), {}
for name, fields in json.loads(sys.argv[2]).items():
    config = AutoConfig.for_model(**fields)
    with torch.device("meta"), torch.no_grad():  # Shapes with no memory behind them.
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        cache = model(torch.zeros(1, tokens, dtype=torch.long), use_cache=True).past_key_values
    held = [part for layer in cache.layers for part in (layer.keys, layer.values) if part is not None]
    found[name] = {
        "bytes": sum(part.numel() * part.element_size() for part in held),
        "saved": json.loads(config.to_json_string()),
        "loaded_as_saved": hf_facts.facts(config.to_dict(), ()).kv
        == hf_facts.facts(json.loads(config.to_json_string()), ()).kv,
    }
print(json.dumps(found))
