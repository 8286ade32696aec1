"""A model's facts, as each engine serves it. SGLang's and Ollama 0.40's pages follow their source."""

import json
from pathlib import Path

import pytest

from meshtrace.engines import ENGINES
from meshtrace.engines.metadata import Metadata
from tests.support.canned_engine import REPLIES
from tests.support.model_files import write_folder, write_gguf

CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
KV_BYTES = 2 * 2 * 64 * 2  # Of a token, at 16 bits.


@pytest.fixture
def gguf(tmp_path):
    shape = {"a.block_count": 2, "a.embedding_length": 64, "a.attention.head_count": 2}
    return write_gguf(tmp_path / "m.gguf", {"general.architecture": "a", **shape}, {"blk.0.w": ((500,), 1)})


def folder_of(path, dtype="bfloat16", **config):
    path.mkdir(parents=True, exist_ok=True)
    return write_folder(path, CONFIG | {"dtype": dtype, **config}, {"layers.0.weight": 1000})


def look_up(name, server, command="", model="smol", **variables):
    return ENGINES[name].look_up(Metadata(server.url, Path, tuple(command.split()), None, variables), model)


def serve_vllm(server, root):
    models = (REPLIES / "vllm-models.json").read_text().replace("/models/smol", str(root))
    server.pages = {
        "/v1/models": models.encode(),
        "/metrics": (REPLIES / "vllm-metrics-after.txt").read_bytes(),
    }


@pytest.mark.parametrize(
    ("stored", "command", "step_bytes", "kv_bytes"),
    [
        ("bfloat16", "vllm serve", 1000, KV_BYTES),
        ("bfloat16", "vllm serve --dtype float32", 2000, 2 * KV_BYTES),
        ("float32", "vllm serve", 500, KV_BYTES),
        ("bfloat16", "vllm serve --kv-cache-dtype fp8", 1000, KV_BYTES / 2),
        ("bfloat16", "vllm serve --quantization fp8", None, KV_BYTES),
        ("bfloat16", "vllm serve --config flags.yaml", None, KV_BYTES),
        ("bfloat16", "", None, KV_BYTES),
    ],
)
def test_vllm_s_bytes_are_of_the_served_width_or_absent(
    engine, tmp_path, stored, command, step_bytes, kv_bytes
):
    serve_vllm(engine, folder_of(tmp_path, stored))
    facts = look_up("vllm", engine, command)
    assert (facts.step_bytes, facts.kv_bytes(1)) == (step_bytes, kv_bytes)


def test_a_quantised_file_is_served_as_it_is(engine, tmp_path):
    serve_vllm(engine, folder_of(tmp_path, quantization_config={"bits": 4}))
    assert look_up("vllm", engine, "vllm serve --quantization awq").step_bytes == 1000


def test_vllm_s_slots_threads_and_cache_blocks(engine):
    serve_vllm(engine, "a/b")
    facts = look_up("vllm", engine, "vllm serve --max-num-seqs 8", OMP_NUM_THREADS="2")
    assert (facts.slots, facts.threads, facts.cache_block_tokens, facts.context_tokens) == (8, 2, 128, 4096)


def test_without_its_api_key_vllm_s_model_is_the_one_on_its_command_line(engine, tmp_path):
    engine.pages = {}
    assert look_up("vllm", engine, f"vllm serve {folder_of(tmp_path)} --api-key secret").step_bytes == 1000


def test_a_hub_model_is_found_in_the_engine_s_own_cache(engine, tmp_path):
    stored = tmp_path / ".cache/huggingface/hub/models--a--b"
    folder_of(stored / "snapshots/abc")
    (stored / "refs").mkdir()
    (stored / "refs/main").write_text("abc")
    serve_vllm(engine, "a/b")
    assert look_up("vllm", engine, "vllm serve", HOME=str(tmp_path)).step_bytes == 1000


def test_sglang_names_its_folder(engine, tmp_path):
    engine.pages = {
        "/model_info": json.dumps({"model_path": str(folder_of(tmp_path)), "is_generation": True}).encode(),
        "/v1/models": b'{"data": [{"id": "smol", "owned_by": "sglang", "max_model_len": 8192}]}',
    }
    facts = look_up("sglang", engine, "sglang serve --max-running-requests 16")
    assert (facts.step_bytes, facts.context_tokens, facts.slots) == (1000, 8192, 16)


def test_llama_server_s_command_line_serves_where_its_pages_are_closed(engine, gguf):
    engine.pages = {}
    facts = look_up("llama.cpp", engine, f"llama serve -m {gguf} -np 2 -t 6 -ctk q8_0 -ctv q8_0")
    assert (facts.step_bytes, facts.slots, facts.threads) == (1000, 2, 6)
    assert facts.kv_bytes(1) == KV_BYTES * 8.5 / 16


def test_a_router_s_limit_on_models_is_read_for_its_children(engine, gguf):
    child = Metadata(
        engine.url, Path, ("llama-server", "-m", str(gguf)), router_command=("x", "--models-max", "1")
    )
    facts = ENGINES["llama.cpp"].look_up(child, "smol")
    assert ENGINES["llama.cpp"].change("loaded_models", 2, facts).proposed == "2"


def test_vllm_s_cache_size_and_checkpoint_type_are_read(engine, tmp_path):
    serve_vllm(engine, folder_of(tmp_path))
    facts, vllm = look_up("vllm", engine, "vllm serve --dtype float32"), ENGINES["vllm"]
    assert vllm.change("weight_type", None, facts).proposed == "auto"
    assert vllm.change("kv_memory", 20_000, facts) is None
    assert vllm.change("kv_memory", 2 * 23_296, facts).proposed == "2560M"


def test_the_python_servers_are_asked_nothing(engine, tmp_path, gguf):
    folder = str(folder_of(tmp_path))
    found = [
        look_up("llama-cpp-python", engine, f"python -m llama_cpp.server --model {gguf}"),
        look_up("transformers", engine, "transformers serve", folder),
        look_up("mlx-lm", engine, f"mlx_lm.server --model {folder}", "default_model"),
    ]
    assert [facts.step_bytes for facts in found] == [1000] * 3 and not engine.looked_up


@pytest.mark.parametrize(
    ("variables", "slots"), [({}, None), ({"HOME": "/"}, 1), ({"HOME": "/", "OLLAMA_NUM_PARALLEL": "4"}, 4)]
)
def test_ollama_s_slots_are_known_where_its_environment_is(engine, variables, slots):
    assert look_up("ollama", engine, **variables).slots == slots


class NewerOllama(Metadata):
    """It lists the tensors only in a verbose answer."""

    def __init__(self, url, blob, verbose_works=True):
        super().__init__(url, Path)
        self.blob, self.verbose_works, self.verbose_asks = blob, verbose_works, 0

    def post(self, path, body):
        shown = super().post(path, body) | {"modelfile": f"# FROM smol:latest\n\nFROM {self.blob}\n"}
        if body.get("verbose"):
            self.verbose_asks += 1
            return shown if self.verbose_works else {}
        return shown | {"tensors": None}


def test_without_tensors_ollama_s_file_is_read(engine, gguf):
    metadata = NewerOllama(engine.url, gguf)
    assert (ENGINES["ollama"].look_up(metadata, "smol").step_bytes, metadata.verbose_asks) == (1000, 0)


@pytest.mark.parametrize("works", [True, False])
def test_without_its_file_the_verbose_answer_is_asked_for_once(engine, works):
    metadata, listed = NewerOllama(engine.url, "/nowhere", works), look_up("ollama", engine).step_bytes
    found = [ENGINES["ollama"].look_up(metadata, "smol").step_bytes for _ in range(2)]
    assert (found, metadata.verbose_asks) == ([listed if works else None] * 2, 1)
