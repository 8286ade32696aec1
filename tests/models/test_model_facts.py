import contextlib
import io
import json
import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshtrace.engines import ENGINES
from meshtrace.engines.metadata import Metadata
from meshtrace.models import gguf, gguf_facts, safetensors
from meshtrace.records.model import KvLayers
from tests.support.canned_engine import Answer
from tests.support.model_files import gguf_header, write_folder, write_gguf

LLAMA_8B = {
    "general.architecture": "llama",
    "llama.block_count": 32,
    "llama.embedding_length": 4096,
    "llama.attention.head_count": 32,
    "llama.attention.head_count_kv": 8,
}
TENSORS = {"token_embd.weight": ((64, 100), 1), "blk.0.attn_q.weight": ((64, 64), 8)}
TABLE_BYTES, LAYER_BYTES = 12_800, 4352


def facts(tmp_path, metadata=LLAMA_8B, **more):
    tensors = TENSORS | {name.replace("__", "."): entry for name, entry in more.items()}
    return gguf.read_facts(write_gguf(tmp_path / "m.gguf", metadata, tensors))


def test_a_tied_table_is_read_and_an_untied_one_is_looked_up(tmp_path):
    assert facts(tmp_path).step_bytes == TABLE_BYTES + LAYER_BYTES
    untied = facts(tmp_path, output__weight=((64, 100), 8))
    assert (untied.step_bytes, untied.stored_bytes) == (6800 + LAYER_BYTES, 6800 + LAYER_BYTES + TABLE_BYTES)


def test_towers_and_per_layer_tables_are_not_read(tmp_path):
    found = facts(tmp_path, v__blk__0=((999,), 0), per_layer_token_embd__weight=((999,), 0))
    assert found.step_bytes == TABLE_BYTES + LAYER_BYTES


def test_experts_count_as_used_over_total(tmp_path):
    metadata = LLAMA_8B | {"llama.expert_count": 32, "llama.expert_used_count": 4}
    found = facts(tmp_path, metadata, blk__0__ffn_up_exps__weight=((100, 32), 0))
    assert found.step_bytes == TABLE_BYTES + LAYER_BYTES + 1600
    assert (found.layers, found.experts, found.experts_used, found.expert_bytes) == (32, 32, 4, 12_800)


def described(architecture, **shape):
    fields = {f"{architecture}.{key.replace('__', '.')}": value for key, value in shape.items()}
    return gguf_facts.facts({"general.architecture": architecture} | fields, [])


ATTENTION = {"attention__head_count": 32, "attention__head_count_kv": 4, "embedding_length": 4096}
SSM = {"ssm__conv_kernel": 4, "ssm__state_size": 128, "ssm__group_count": 16, "ssm__inner_size": 6144}
STATE_BYTES = 4 * (3 * (6144 + 2 * 16 * 128) + 128 * 6144)


@pytest.mark.parametrize(
    ("architecture", "shape", "cached", "recurrent"),
    [
        ("qwen35", {"full_attention_interval": 4}, 1, 3),
        ("qwen3next", {}, 1, 3),
        ("qwen35", {"block_count": 5, "nextn_predict_layers": 1}, 1, 3),
        ("granitehybrid", {"attention__head_count_kv": [0, 4, 0, 4]}, 2, 2),
        ("nemotron_h", {"attention__head_count_kv": [0, 4, 0, 0], "feed_forward_length": [0, 0, 9, 0]}, 1, 2),
        ("falcon-h1", {}, 4, 4),
        ("mamba2", {"attention__head_count": 0}, 0, 4),
    ],
)
def test_recurrent_layers_keep_a_state_and_no_cache(architecture, shape, cached, recurrent):
    found = described(architecture, **{"block_count": 4} | ATTENTION | SSM | shape)
    assert (found.kv_bytes(1), found.state_bytes) == (cached * 2048, recurrent * STATE_BYTES)


@pytest.mark.parametrize(
    "shape",
    [
        SSM,
        {"wkv__head_size": 64},
        {"attention__indexer__top_k": 2048},
        {"attention__sliding_window": 512},
        {"attention__head_count_kv": None},
        {"full_attention_interval": 4},
    ],
)
def test_a_layout_that_is_not_understood_gets_no_cache_size(shape):
    found = described("novel", **{"block_count": 4} | ATTENTION | shape)
    assert found.unreadable_cache and (found.kv, found.state_bytes) == ((), None)


def test_the_blocks_that_predict_further_tokens_are_not_read(tmp_path):
    found = facts(tmp_path, LLAMA_8B | {"llama.nextn_predict_layers": 1}, blk__31__nextn=((999,), 0))
    assert (found.layers, found.step_bytes) == (31, TABLE_BYTES + LAYER_BYTES)


def test_llama_8b_keeps_128_kib_a_token(tmp_path):
    assert facts(tmp_path).kv_bytes(1) == 128 * 1024


def test_sliding_layers_stop_growing_at_their_window(tmp_path):
    shape = {"block_count": 12, "attention.head_count": 8, "attention.head_count_kv": 4}
    shape |= {"attention.key_length": 256, "attention.value_length": 256, "attention.sliding_window": 1024}
    found = facts(tmp_path, {"general.architecture": "gemma3"} | {f"gemma3.{k}": v for k, v in shape.items()})
    assert set(found.kv) == {
        KvLayers(10 * 4096, 1024, "sliding", 10, 4),
        KvLayers(2 * 4096, None, "full", 2, 4),
    }
    assert found.kv_bytes(4096) == 4096 * (10 * 1024 + 2 * 4096)


def test_shards_add_up(tmp_path):
    first = write_gguf(tmp_path / "m-00001-of-00002.gguf", LLAMA_8B, TENSORS)
    write_gguf(tmp_path / "m-00002-of-00002.gguf", {}, {"blk.1.attn_q.weight": ((64, 64), 8)})
    assert gguf.read_facts(first).step_bytes == TABLE_BYTES + 2 * LAYER_BYTES


def test_a_header_cut_anywhere_is_refused():
    header = gguf_header(LLAMA_8B, TENSORS)
    for length in range(len(header) + 1):
        with pytest.raises(gguf.GgufError):
            gguf.read_header(io.BytesIO(header[:length]))


ONE_KEY = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"


@pytest.mark.parametrize(
    "header",
    [
        b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
        b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**62),
        ONE_KEY + struct.pack("<IIQ", 9, 8, 2**60),
        ONE_KEY + struct.pack("<IIQ", 9, 4, 2**60),
        ONE_KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000,
        b"GGUF" + struct.pack("<IQQQI", 3, 1, 0, 0, 2**31),
    ],
    ids=["tensors", "keys", "string", "strings", "array", "nesting", "rank"],
)
def test_a_hostile_header_in_a_huge_file_is_refused_in_bounded_memory(tmp_path, header):
    path = tmp_path / "hostile.gguf"
    with path.open("wb") as file:
        file.write(header)
        file.truncate(2**33)
    tracemalloc.start()
    try:
        with pytest.raises(gguf.GgufError, match=r"hostile\.gguf"):
            gguf.read_facts(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@settings(max_examples=200)
@given(st.dictionaries(st.integers(0, 330), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_header_raises_only_our_own_error(damage):
    data = bytearray(gguf_header(LLAMA_8B, TENSORS) + bytes(20_000))
    for position, byte in damage.items():
        data[position] = byte
    with contextlib.suppress(gguf.GgufError):
        assert (gguf_facts.facts(*gguf.read_header(io.BytesIO(data))).step_bytes or 0) <= len(data)


def test_a_folder_with_experts_a_tower_and_an_untied_head(tmp_path):
    text = {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 2, "hidden_size": 1024}
    text |= {"head_dim": 128, "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"num_local_experts": 8, "num_experts_per_tok": 2}
    sizes = {"model.embed_tokens.weight": 5000, "lm_head.weight": 5000, "vision_tower.0.weight": 9000}
    sizes |= {"model.layers.0.mlp.experts.up": 800, "model.layers.0.self_attn.q_proj.weight": 30}
    found = safetensors.read_facts(write_folder(tmp_path, {"text_config": text}, sizes))
    assert found.step_bytes == 5000 + 200 + 30
    assert (found.layers, found.experts, found.experts_used, found.expert_bytes) == (2, 8, 2, 800)
    assert set(found.kv) == {KvLayers(1024, 128, "sliding", heads=2), KvLayers(1024, heads=2)}


def test_a_folder_that_is_cut_off_is_refused(tmp_path):
    file = write_folder(tmp_path, {}, {"weight": 5000}) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(safetensors.ModelFolderError, match="cut off"):
        safetensors.read_facts(tmp_path)


def test_ollama_s_own_routes(engine):
    metadata = Metadata(engine.url)
    found = ENGINES["ollama"].look_up(metadata, "smol")
    assert found.step_bytes == pytest.approx(134.5e6 * 2, rel=0.01)  # Not the larger `size` on /api/ps.
    assert (found.gpu_share, found.context_tokens, found.kv_bytes(1)) == (0, 4096, 30 * 2 * 3 * 64 * 2)

    listing = json.loads(engine.pages["/api/ps"])
    listing["models"][0] |= {"size": 400, "size_vram": 300}
    engine.pages["/api/ps"] = json.dumps(listing).encode()
    assert ENGINES["ollama"].look_up(metadata, "smol").gpu_share == 0.75
    assert engine.looked_up.count("/api/show") == 1


def test_llama_server_s_file_is_read_only_where_the_engine_is_local(engine, tmp_path):
    local = write_gguf(tmp_path / "m.gguf", LLAMA_8B, TENSORS)
    assert (
        ENGINES["llama.cpp"].look_up(Metadata(engine.url, lambda _: local), "").step_bytes
        == TABLE_BYTES + LAYER_BYTES
    )
    remote = ENGINES["llama.cpp"].look_up(Metadata(engine.url), "")
    assert (remote.step_bytes, remote.slots) == (None, 1)


def test_a_redirect_is_not_followed(engine):
    engine.answers = [Answer(b"{}", 302, wait_s=0, headers={"Location": f"{engine.url}/props"})]
    assert Metadata(engine.url).post("/moved", {}) == {}
    assert not engine.looked_up
