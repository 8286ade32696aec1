from dataclasses import replace

import pytest

from meshtrace.diagnosis.rule import instruction
from meshtrace.engines import ENGINES, options
from meshtrace.protocols.overrides import read_overrides
from meshtrace.records.model import KvLayers, ModelFacts

GB = 10**9
DENSE = ModelFacts(
    8 * GB, 8 * GB, (KvLayers(131_072),), context_tokens=4096, slots=1, trained_tokens=32_768, layers=32
)
EXPERTS = replace(DENSE, stored_bytes=18 * GB, expert_bytes=16 * GB, experts=128, experts_used=8)


def served(engine, typed, facts=DENSE, **known):
    """`typed` holds flags, NAME=value for the environment, and name=value for a request or a page."""
    pairs = dict(word.split("=") for word in typed.split() if "=" in word and word[0] != "-")
    command = ["engine", *(word for word in typed.split() if word.split("=")[0] not in pairs)]
    settings = options.read(ENGINES[engine].options.values(), command, pairs)
    return replace(facts, settings=settings | {k: v for k, v in pairs.items() if k.islower()}, **known)


def advice(engine, typed, setting, amount=None, facts=DENSE, **known):
    change = ENGINES[engine].change(setting, amount, served(engine, typed, facts, **known))
    return change and instruction(change)


@pytest.mark.parametrize(
    ("typed", "setting", "amount", "expected"),
    [
        ("-t 8", "threads", 2, "Set --threads 2 (now 8)"),
        ("LLAMA_ARG_THREADS=8", "threads", 2, "Set LLAMA_ARG_THREADS=2 (now 8)"),
        ("LLAMA_ARG_THREADS=8 -t 4 --threads=2", "threads", 2, None),
        ("-t 2", "batch_threads", 4, None),
        ("-tb 1", "batch_threads", 4, "Set --threads-batch 4 (now 1)"),
        ("-np 1 -c 4096", "slots", 4, "Set --parallel 4 (now 1) and set --ctx-size 16384"),
        ("-np 1 -kvu", "slots", 4, "Set --parallel 4 (now 1)"),
        ("-np 1", "slots", 1, None),
        ("-nocb", "slots", 4, "Remove -nocb"),
        ("-c 4096", "context", 5000, "Set --ctx-size 8192 (now 4096)"),
        ("-c 4096", "context", 4000, None),
        ("-c 4096", "context", 40_000, None),
        ("--no-cache-prompt", "prefix_cache", 100, "Remove --no-cache-prompt"),
        ("--no-cache-prompt --cache-prompt", "prefix_cache", 100, None),
        ("--no-cache-prompt cache_prompt=true", "prefix_cache", 100, None),
        ("cache_prompt=false", "prefix_cache", 100, "Set cache_prompt=true (now false)"),
        ("-cram 0", "prefix_cache", 20_000, "Set --cache-ram 4096 (now 0)"),
        ("-cram -1", "prefix_cache", 10**6, None),
        ("", "prefix_cache", 20_000, None),
        ("-b 8", "batch_size", 512, "Set --batch-size 512 (now 8)"),
        ("-b 8 -ub 8", "batch_size", 512, "Set --ubatch-size 512 (now 8) and set --batch-size 512"),
        ("", "batch_size", 512, None),
        ("", "prefill_chunk", 256, "Set --batch-size 256 (now 2048)"),
        ("-fa off", "attention", None, "Set --flash-attn auto (now off)"),
        ("-fa --port 1", "attention", None, None),
        ("-ctk q4_0", "kv_type", None, None),
        ("", "graphs", None, None),
        ("", "keep_loaded", None, None),
        ("--sleep-idle-seconds 5", "keep_loaded", None, "Set --sleep-idle-seconds -1 (now 5)"),
        ("-ngl 10", "gpu_layers", 4 * GB, "Set --n-gpu-layers 21 (now 10)"),
        ("-ngl 0", "gpu_layers", 20 * GB, "Set --n-gpu-layers 33 (now 0)"),
        ("-ngl 10", "gpu_layers", GB, None),
        ("", "gpu_layers", 20 * GB, None),
        ("LLAMA_ARG_NO_KV_OFFLOAD=1", "gpu_layers", 2 * GB, "Remove LLAMA_ARG_NO_KV_OFFLOAD"),
        ("-nkvo", "gpu_layers", 2 * GB, "Remove -nkvo"),
    ],
)
def test_llama_server_s_value_is_worked_out_and_never_already_so(typed, setting, amount, expected):
    assert advice("llama.cpp", typed, setting, amount) == expected


def test_llama_server_divides_its_context_among_slots_unless_they_share_a_cache():
    assert (
        advice("llama.cpp", "-np 4 -c 16384", "context", 5000, slots=4) == "Set --ctx-size 32768 (now 16384)"
    )
    assert advice("llama.cpp", "-c 4096", "context", 5000, slots=4) == "Set --ctx-size 8192 (now 4096)"
    assert "32768" in advice("llama.cpp", "-np 4 LLAMA_ARG_KV_UNIFIED=0", "context", 5000, slots=4)
    assert advice("llama.cpp", "", "slots", 8, slots=4) == "Set --parallel 8 (now 4) and add --kv-unified"


@pytest.mark.parametrize(
    ("typed", "free_gb", "expected"),
    [
        ("--n-cpu-moe 32", 10, "Set --n-cpu-moe 14 (now 32)"),
        ("--cpu-moe", 10, "Remove --cpu-moe and set --n-cpu-moe 14"),
        ("-ngl 20", 1, "Set --n-cpu-moe 14 and set --n-gpu-layers 33"),
        ("--n-cpu-moe 14", 1.2, None),
        ("--n-cpu-moe 32 -ot exps=CPU", 10, None),
    ],
)
def test_as_many_experts_go_to_the_gpu_as_fit(typed, free_gb, expected):
    assert advice("llama.cpp", typed, "gpu_layers", free_gb * GB, EXPERTS) == expected


@pytest.mark.parametrize(
    ("typed", "setting", "amount", "expected"),
    [
        ("num_thread=4", "threads", 2, "Set num_thread=2 (now 4)"),
        ("protocol=openai", "threads", 2, "Set num_thread=2 in the model's Modelfile"),
        ("num_ctx=4096", "context", 5000, "Set num_ctx=8192 (now 4096)"),
        ("protocol=openai", "context", 5000, "Set OLLAMA_CONTEXT_LENGTH=8192 (now 4096)"),
        (
            "protocol=openai num_ctx=4096",
            "context",
            5000,
            "Set num_ctx=8192 (now 4096) in the model's Modelfile",
        ),
        ('OLLAMA_KEEP_ALIVE="-1"', "keep_loaded", None, None),
        ("", "prefix_cache", 5000, None),
        ("", "slots", 3, "Set OLLAMA_NUM_PARALLEL=3 (now 1)"),
        ("", "keep_loaded", None, "Set OLLAMA_KEEP_ALIVE=-1 (now 5m)"),
        ("OLLAMA_KEEP_ALIVE=-1", "keep_loaded", None, None),
        ("OLLAMA_KEEP_ALIVE=0", "keep_loaded", None, "Set OLLAMA_KEEP_ALIVE=-1 (now 0)"),
        ("OLLAMA_KEEP_ALIVE=-1 keep_alive=0", "keep_loaded", None, "Set keep_alive=-1 (now 0)"),
        ("OLLAMA_MAX_LOADED_MODELS=1", "loaded_models", 2, "Set OLLAMA_MAX_LOADED_MODELS=2 (now 1)"),
        ("", "loaded_models", 2, None),
        ("num_gpu=0", "gpu_layers", 20 * GB, "Set num_gpu=-1 (now 0)"),
        ("", "gpu_layers", 20 * GB, None),
    ],
)
def test_ollama_s_value_is_set_where_it_takes_effect(typed, setting, amount, expected):
    assert advice("ollama", typed, setting, amount) == expected


def test_ollama_is_not_given_slots_for_a_model_that_it_serves_with_one():
    assert advice("ollama", "", "slots", 3, architecture="qwen35moe") is None


@pytest.mark.parametrize(
    ("typed", "setting", "amount", "expected"),
    [
        ("--enforce-eager", "graphs", None, "Remove --enforce-eager"),
        ("--enforce-eager --no-enforce-eager", "graphs", None, None),
        ("", "graphs", None, None),
        ("OMP_NUM_THREADS=8", "threads", 2, None),
        ("OMP_NUM_THREADS=8 VLLM_CPU_OMP_THREADS_BIND=nobind", "threads", 2, "Set OMP_NUM_THREADS=2 (now 8)"),
        ("--max_num_seqs 1", "slots", 4, "Set --max-num-seqs 4 (now 1)"),
        ("--max-num-batched-tokens 1K", "batch_size", 1024, None),
        ("--no-enable-prefix-caching", "prefix_cache", 1, "Remove --no-enable-prefix-caching"),
        ("kv_cache_tokens=1000 --kv-cache-memory-bytes 1G", "kv_memory", 900, None),
        (
            "kv_cache_tokens=9 --kv-cache-memory-bytes 1G",
            "kv_memory",
            18,
            "Set --kv-cache-memory-bytes 2560M (now 1G)",
        ),
        (
            "kv_cache_tokens=9 --num-gpu-blocks-override 1",
            "kv_memory",
            18,
            "Remove --num-gpu-blocks-override",
        ),
        ("kv_cache_tokens=9 --gpu-memory-utilization 0.92", "kv_memory", 18, None),
        (
            "-pp 2",
            "tensor_parallel",
            2,
            "Set --tensor-parallel-size 2 (now 1) and set --pipeline-parallel-size 1",
        ),
    ],
)
def test_vllm_s_value_is_one_that_it_obeys(typed, setting, amount, expected):
    assert advice("vllm", typed, setting, amount) == expected


def test_no_key_path_or_text_is_kept():
    typed = "--api-key SECRET -m /SECRET -ot SECRET -c /SECRET -t sk-SECRET-0123456789 LLAMA_API_KEY=SECRET"
    assert "SECRET" not in str(served("llama.cpp", typed).settings)
    asked = {"keep_alive": "secret", "think": True, "options": {"num_thread": 4, "stop": "1", "num_ctx": [1]}}
    assert read_overrides(asked) == {"think": "true", "num_thread": "4"}


@pytest.mark.parametrize(
    ("engine", "typed", "setting", "amount", "known", "expected"),
    [
        ("vllm", "kv_cache_tokens=6000", "context", 5000, {"cache_block_tokens": 16}, "--max-model-len 5984"),
        ("vllm", "kv_cache_tokens=4500", "context", 5000, {}, None),
        ("vllm", "--no-enable-chunked-prefill --max-num-batched-tokens 4096", "context", 5000, {}, None),
        ("vllm", "", "context", 5000, {"trained_tokens": None}, None),
        ("sglang", "", "context", 5000, {"trained_tokens": None}, None),
        ("vllm", "--max-num-seqs 8 --max-num-batched-tokens 64", "slots", 99, {}, "batched-tokens 99"),
        ("llama.cpp", "-kvu -np 1", "slots", 300, {}, "--parallel 256"),
        ("llama.cpp", "-np 1", "slots", 4, {}, "add --kv-unified"),
        ("llama.cpp", "-np 1 -c 4096", "slots", 60, {}, "--parallel 4 (now 1) and set --ctx-size 16384"),
    ],
)
def test_no_change_keeps_the_engine_from_starting(engine, typed, setting, amount, known, expected):
    found = advice(engine, typed, setting, amount, **known)
    assert found is None if expected is None else expected in found


def test_values_that_have_four_bits_are_not_widened_to_save_memory():
    assert advice("llama.cpp", "-ctv q4_0", "kv_type") == "Set --cache-type-k q8_0 (now f16)"
