import pytest

from meshtrace.models import described
from meshtrace.records.model import ModelFacts
from tests.support.model_files import write_gguf

CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
TENSORS = {"model.embed_tokens.weight": 500, "model.layers.0.mlp.up_proj.weight": 3000, "lm_head.weight": 500}


def test_a_loaded_model_s_tensors_give_its_step_and_its_cache():
    facts = described.facts({"config": CONFIG, "tensors": TENSORS, "kv_value_bytes": 4, "threads": 3})
    assert (facts.step_bytes, facts.kv_bytes(1), facts.threads) == (3500, 2 * 2 * 64 * 4, 3)


def test_sizes_from_before_quantisation_give_no_step():
    assert described.facts({"config": CONFIG, "tensors": TENSORS, "unpacked": True}).step_bytes is None


def test_a_gguf_file_is_read_from_outside_and_may_be_gone(tmp_path):
    shape = {"general.architecture": "llama", "llama.block_count": 2}
    path = write_gguf(tmp_path / "m.gguf", shape, {"blk.0.attn_q.weight": ((64, 10), 1)})
    description = {"gguf_path": str(path), "device": "cpu", "slots": 1}
    assert described.facts(description).step_bytes == 1280
    path.unlink()
    assert described.facts(description) == ModelFacts(device="cpu", slots=1)


@pytest.mark.parametrize("value", [None, -1, [], {}, "", True])
def test_values_of_the_wrong_kind_are_absent(value):
    keys = ("device", "weight_bytes", "slots", "threads", "gguf_path", "config", "tensors")
    assert described.facts(dict.fromkeys(keys, value)) == ModelFacts()
