"""`plan`'s caches, against what transformers allocates for each architecture that we say we know."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TOKENS = 5000  # Beyond every window.
SMALL = {"num_hidden_layers": 12, "hidden_size": 1024, "num_attention_heads": 16}
GROUPED = SMALL | {"num_key_value_heads": 4}
LATENT = SMALL | {
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1024,
}
WINDOWED = GROUPED | {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 8}
GLOBAL_HEADS = GROUPED | {"global_head_dim": 384, "num_global_key_value_heads": 1}
SHAPES = {
    **dict.fromkeys(("cohere2", "gemma", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss"), SMALL),
    **dict.fromkeys(("granite", "llama", "mistral", "mixtral", "olmo2", "phi3"), SMALL),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"), GROUPED),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), LATENT),
    "gemma3n_text": SMALL | {"num_hidden_layers": 25},
    "gpt2": {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": TOKENS},
    "qwen2, with a window": WINDOWED,
    "gemma4_text, keys as values": GLOBAL_HEADS | {"attention_k_eq_v": True},
    "gemma4_text, keys apart": GLOBAL_HEADS | {"attention_k_eq_v": False},
}
FEW_TOKENS = 8  # Recurrent layers loop over their tokens, even with no memory behind them.
EIGHT = {"num_hidden_layers": 8}
CONVOLVED = EIGHT | {"layer_types": ["conv", "conv", "conv", "full_attention"] * 2}
HYBRID_SHAPES = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"), EIGHT),
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba", "falcon_h1", "jamba"), EIGHT),
    **dict.fromkeys(("lfm2", "lfm2_moe"), CONVOLVED),
    "bamba": EIGHT | {"attn_layer_indices": [2, 5]},
    "granitemoehybrid": EIGHT | {"layer_types": ["mamba", "mamba", "mamba", "attention"] * 2},
    "nemotron_h": {"hybrid_override_pattern": "MEM*-M*E", "mamba_num_heads": 64},
}


def configs(shapes):
    return {name: fields | {"model_type": name.partition(",")[0]} for name, fields in shapes.items()}


CONFIGS = configs(SHAPES)


def allocate(tokens, by_name):
    program = Path(__file__).parent / "apps" / "allocate_caches.py"
    return json.loads(subprocess.check_output([sys.executable, program, str(tokens), json.dumps(by_name)]))


@pytest.fixture(scope="module")
def allocated():
    return allocate(TOKENS, CONFIGS)


@pytest.fixture(scope="module")
def hybrids():
    return allocate(FEW_TOKENS, configs(HYBRID_SHAPES))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_sparse_a_saved_and_a_loaded_configuration_give_the_real_cache(as_json, tmp_path, allocated, name):
    path = tmp_path / "config.json"
    for fields in (CONFIGS[name], allocated[name]["saved"]):
        path.write_text(json.dumps(fields))
        groups = as_json("plan", path, "--context", TOKENS, "--device", "L4")["memory"]["kv_layers"]
        # transformers keeps one token less than a window.
        planned = sum(one["bytes_per_sequence"] for one in groups)
        assert planned == pytest.approx(allocated[name]["bytes"], rel=0.002)
    assert allocated[name]["loaded_as_saved"]


@pytest.mark.parametrize("name", HYBRID_SHAPES)
def test_a_hybrid_model_has_its_real_cache_and_its_real_recurrent_state(as_json, tmp_path, hybrids, name):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(hybrids[name]["saved"]))
    memory = as_json("plan", path, "--context", FEW_TOKENS, "--device", "L4")["memory"]
    assert sum(one["bytes_per_sequence"] for one in memory["kv_layers"]) == hybrids[name]["bytes"]
    assert memory["state_per_sequence"]["value"] == 4 * hybrids[name]["state_values"]
