"""Real transformers, with small random models: the hook's description gives the model's own facts."""

import json

import pytest

from meshtrace.models import described, hf_facts
from meshtrace.probe.integrations.transformers_hook import _description

SHAPE = {"hidden_size": 32, "num_hidden_layers": 12, "num_attention_heads": 4, "vocab_size": 64}
DECODER = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("llama", DECODER), ("mixtral", DECODER | {"num_local_experts": 8}), ("gpt2", SHAPE)],
    ids=["dense", "experts", "tied"],
)
def test_a_description_is_small_plain_data_that_loses_nothing(kind, shape):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape))
    sizes = [(name, weights.nbytes) for name, weights in model.named_parameters()]
    whole = hf_facts.facts(model.config.to_dict(), sizes, 4)

    sent = json.dumps(_description(model))
    facts = described.facts(json.loads(sent))
    assert len(sent) < 4096 and _description(model) is _description(model)
    assert (facts.step_bytes, facts.expert_bytes, facts.kv) == (
        whole.step_bytes,
        whole.expert_bytes,
        whole.kv,
    )
    assert (facts.device, facts.threads) == ("cpu", torch.get_num_threads())
    assert described.facts(_description(model.half())).step_bytes == facts.step_bytes / 2
