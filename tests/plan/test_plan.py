import json

import pytest

from meshtrace.discovery import ports
from meshtrace.hardware import calibration
from meshtrace.plan import cards
from meshtrace.records.hardware import Ceilings
from tests.support.model_files import write_folder, write_gguf

GIB, MIB = 2**30, 2**20
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


@pytest.fixture(autouse=True)
def no_engine_of_the_machine_s(monkeypatch, driver):
    monkeypatch.setattr(ports, "engine_ports", lambda *_, **__: [])


@pytest.fixture
def config(tmp_path):
    def write(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return tmp_path / "config.json"

    return write


def ceilings(plan):
    return {one["way"]: one for one in plan["speed"]["ceilings"]}


def test_exactly_one_gib_a_sequence(as_json, config):
    for model in ([config(LLAMA)], ["--layers", 32, "--kv-heads", 8, "--head-dim", 128]):
        memory = as_json("plan", *model, "--context", "8k", "--sequences", 8)["memory"]
        assert (memory["kv_per_sequence"]["value"], memory["kv_total"]["value"]) == (GIB, 8 * GIB)
        assert memory["weights"] is None
    quantised = as_json("plan", config(LLAMA), "--context", 8192, "--cache-type", "Q8_0")
    assert quantised["memory"]["kv_per_sequence"]["value"] == GIB * 34 // 64


def test_the_ceiling_in_each_domain(as_json):
    found = ceilings(as_json("plan", "7.55GB", "--device", "l4", "--dram", "82GB/s", "--pcie", "4.5GB/s"))
    assert round(found["all on the CPU"]["ms_per_token"]) == 92
    assert round(found["all streamed"]["tokens_per_s"], 1) == 0.6
    assert round(found["resident"]["tokens_per_s"], 1) == 39.7
    assert (
        round(ceilings(as_json("plan", "7.55GB", "--bandwidth", "82GB/s"))["resident"]["ms_per_token"]) == 92
    )


def test_a_model_that_does_not_fit(as_json):
    plan = as_json("plan", "14GB", "--memory", "13GB", "--bandwidth", "300GB/s", "--pcie", "4.5GB/s")
    found = ceilings(plan)
    assert (plan["memory"]["fits"], found["resident"]["possible"]) == (False, False)
    assert found["partly streamed"]["tokens_per_s"] == pytest.approx(1 / (2 / 4.5 + 14 / 300))


def test_how_many_fit_and_what_a_target_needs(as_json, config):
    plan = as_json(
        "plan", config(LLAMA), "--weights", "8.5GB", "--bits", 8.5, "--device", "L4", "--target-tps", 40
    )
    fitting = {one["context_tokens"]: one["sequences"] for one in plan["memory"]["sequences_that_fit"]}
    assert (fitting[8192], fitting[131_072]) == (int(14.5e9 // GIB), 0)
    options = {one["quantisation"]: one for one in plan["target"]["options"]}
    assert options["F16"]["needs_bytes_per_s"] == pytest.approx((16e9 + GIB / 2) * 40)
    assert [options[name]["fast_enough"] for name in ("Q8_0", "Q4_K_M")] == [False, True]
    assert plan["cold_start"][0]["seconds"] == 68


# The shapes are those of the models' published config.json files.
@pytest.mark.parametrize(
    ("fields", "context", "expected"),
    [
        pytest.param(
            {
                "model_type": "gemma3_text",
                "num_hidden_layers": 62,
                "num_attention_heads": 32,
                "num_key_value_heads": 16,
            }
            | {"head_dim": 128, "sliding_window": 1024},
            131_072,
            {"full": (10, 10 * GIB), "sliding": (52, 416 * MIB)},
            id="Gemma 3 27B",
        ),
        pytest.param(
            {
                "model_type": "gemma3",
                "text_config": {"model_type": "gemma3_text", "hidden_size": 3840, "num_hidden_layers": 48}
                | {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024},
            },
            131_072,
            {"full": (8, 8 * GIB), "sliding": (40, 320 * MIB)},
            id="Gemma 3 12B, which leaves out head_dim",
        ),
        pytest.param(
            {"model_type": "gpt_oss", "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
            | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 12},
            131_072,
            {"full": (12, 3 * GIB), "sliding": (12, 3 * MIB)},
            id="gpt-oss-20b",
        ),
        pytest.param(
            {
                "model_type": "deepseek_v3",
                "num_hidden_layers": 61,
                "num_attention_heads": 128,
                "num_key_value_heads": 128,
            }
            | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
            1000,
            {"latent": (61, 70_272_000)},
            id="DeepSeek V3",
        ),
        pytest.param(
            {
                "model_type": "gemma3n_text",
                "num_attention_heads": 8,
                "num_key_value_heads": 2,
                "head_dim": 256,
                "sliding_window": 512,
            }
            | {
                "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
                "num_kv_shared_layers": 15,
            },
            32_768,
            {"full": (4, 256 * MIB), "sliding": (16, 16 * MIB), "shared": (3, 0)},
            id="Gemma 3n E4B",
        ),
    ],
)
def test_each_type_of_layer(as_json, config, fields, context, expected):
    groups = as_json("plan", config(fields), "--context", context)["memory"]["kv_layers"]
    assert {one["kind"]: (one["layers"], one["bytes_per_sequence"]) for one in groups} == expected


def test_mixtral_holds_47_billion_weights_and_reads_13(as_json, tmp_path):
    width, inner, vocabulary = 4096, 14_336, 32_000
    sizes = {"model.embed_tokens.weight": vocabulary * width, "lm_head.weight": vocabulary * width}
    sizes |= {"model.layers.self_attn.weight": 32 * (2 * width * width + 2 * width * 1024)}
    sizes |= {"model.layers.block_sparse_moe.experts.weight": 32 * 8 * 3 * width * inner}
    fields = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    plan = as_json("plan", write_folder(tmp_path, fields, sizes), "--context", 1)
    assert plan["memory"]["weights"]["value"] == pytest.approx(46.7e9, rel=0.002)
    assert plan["speed"]["bytes_per_step"]["value"] == pytest.approx(12.9e9, rel=0.02)


def test_the_size_comes_from_the_tensors_and_an_unknown_architecture_is_said_to_be_so(as_json, tmp_path):
    path = write_gguf(
        tmp_path / "huge-70B.gguf", {"general.architecture": "novel"}, {"blk.0.weight": ((1000,), 1)}
    )
    plan = as_json("plan", path)
    assert plan["memory"]["weights"] == {"value": 2000, "unit": "By", "basis": "measured"}
    assert "'novel' is not known" in plan["notes"][0]


# From the models' published config.json files.
QWEN_3_5_27B = {
    "model_type": "qwen3_5_text",
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "linear_num_value_heads": 48,
}
NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME",
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
}
QWEN_3_30B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "hidden_size": 2048,
    "vocab_size": 151_936,
    "tie_word_embeddings": False,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "vocab_size": 201_088,
    "num_local_experts": 32,
    "experts_per_token": 4,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}


def test_each_sequence_of_a_hybrid_model_also_holds_its_recurrent_state(as_json, config):
    plan = as_json("plan", config(QWEN_3_5_27B), "--weights", "17GB", "--device", "4090", "--context", "2k")
    assert round(plan["memory"]["state_per_sequence"]["value"] / MIB) == 150
    assert plan["memory"]["sequences_that_fit"][0]["sequences"] == 20


def test_only_the_attention_layers_of_a_hybrid_model_keep_a_cache(as_json, config):
    memory = as_json("plan", config(NEMOTRON_3_NANO), "--context", "128k")["memory"]
    assert (memory["kv_per_sequence"]["value"], memory["kv_layers"][0]["layers"]) == (768 * MIB, 6)


@pytest.mark.parametrize(
    "strange",
    [
        {"layer_types": ["full_attention", "holographic"]},
        {"layer_types": ["full_attention", "linear_attention"]},
        {"hybrid_override_pattern": "M*Z"},
        {"mamba_d_state": 16},
        {"index_topk": 2048},
        {"block_configs": [{}]},
        {"sliding_window": 512},
    ],
    ids=str,
)
def test_a_layout_that_cannot_be_read_gets_no_figure(as_json, command, config, strange):
    path = config(LLAMA | {"model_type": "novel"} | strange)
    arguments = ("plan", path, "--weights", "8GB", "--device", "L4", "--target-tps", 10)
    plan = as_json(*arguments)
    assert [plan["memory"][key] for key in ("kv_per_sequence", "total", "fits")] == [None] * 3
    assert (plan["memory"]["sequences_that_fit"], plan["speed"]["expected"]) == ([], None)
    assert {one["fast_enough"] for one in plan["target"]["options"]} == {None}
    assert "The cache cannot be sized" in command(*arguments)


def test_a_target_is_judged_by_the_expected_speed_and_not_by_the_ceiling(as_json, config):
    # llama.cpp gave 133 tokens/s here (XiongjieDai/GPU-Benchmarks-on-LLM-Inference).
    model = (config(LLAMA), "--weights", "4.62GB", "--context", 512)
    plan = as_json("plan", *model, "--device", "A100-80GB", "--target-tps", 266)
    expected = plan["speed"]["expected"]
    assert expected["low"] < expected["tokens_per_s"] < expected["high"]
    assert ceilings(plan)["resident"]["tokens_per_s"] > 266
    assert plan["target"]["options"][0]["fast_enough"] is False


def test_on_a_cpu_a_ceiling_can_rule_a_target_out_but_promises_nothing(as_json):
    plan = as_json("plan", "8GB", "--device", "cpu", "--dram", "80GB/s", "--target-tps", 15)
    assert plan["speed"]["expected"] is None
    assert [one["fast_enough"] for one in plan["target"]["options"]] == [False, False, None, None]


def test_kv_heads_are_copied_where_tensor_parallel_gpus_outnumber_them(as_json, config, tmp_path):
    shape = {
        "block_count": 94,
        "attention.head_count": 64,
        "attention.head_count_kv": 4,
        "embedding_length": 8192,
    }
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in shape.items()}
    for model in (
        ["--layers", 94, "--kv-heads", 4, "--head-dim", 128],
        [config(LLAMA | {"num_hidden_layers": 94, "num_key_value_heads": 4})],
        [write_gguf(tmp_path / "model.gguf", metadata, {"blk.0.weight": ((1000,), 1)})],
    ):
        found = {}
        for gpus, split in ((4, "tensor"), (8, "layers"), (8, "tensor")):
            options = (
                "--weights",
                "500GB",
                "--device",
                "H100-SXM",
                "--context",
                "32k",
                "--gpus",
                gpus,
                "--split",
                split,
            )
            plan = as_json("plan", *model, *options)
            found[gpus, split] = round(plan["memory"]["kv_per_sequence"]["value"] / 1e9, 1)
        assert list(found.values()) == [6.3, 6.3, 12.6] and "2 times its size" in " ".join(plan["notes"])
        fitting = {one["context_tokens"]: one["sequences"] for one in plan["memory"]["sequences_that_fit"]}
        assert fitting[32_768] == 10


def test_more_gpus_add_memory_and_only_tensor_parallelism_adds_speed(as_json):
    def on(*more):
        plan = as_json("plan", "140GB", "--device", "H100-SXM", *more)
        return plan["memory"]["fits"], plan["speed"]["expected"]["tokens_per_s"]

    one, layers, tensor = on(), on("--gpus", 4, "--split", "layers"), on("--gpus", 4)
    assert (one[0], layers[0], tensor[0]) == (False, True, True)
    assert on("--memory", "200GB") == layers
    assert 10 * one[1] < layers[1] < tensor[1] / 2 < 2 * layers[1]


@pytest.mark.parametrize(
    ("fields", "weights", "step_bytes"), [(QWEN_3_30B, "61.04GB", 6.06e9), (GPT_OSS_20B, "13.76GB", 3.71e9)]
)
def test_a_bare_configuration_says_how_much_of_the_weights_a_step_reads(
    as_json, config, fields, weights, step_bytes
):
    plan = as_json("plan", config(fields), "--weights", weights, "--context", 1)
    assert plan["speed"]["bytes_per_step"]["value"] == pytest.approx(step_bytes, rel=0.02)


def test_experts_of_unknown_size_get_no_expected_speed(as_json, config):
    path = config(LLAMA | {"num_experts": 128, "num_experts_per_tok": 8})
    assert as_json("plan", path, "--weights", "18GB", "--device", "L4")["speed"]["expected"] is None


# The rates are from lucaspwo/ancalagon-llm: llama.cpp, Q4_K_M.
@pytest.mark.parametrize(("option", "tokens_per_s"), [(["--cpu-moe"], 42.9), (["--n-cpu-moe", 24], 69.5)])
def test_experts_on_the_cpu_make_a_model_fit_at_a_price(as_json, config, option, tokens_per_s):
    model = (config(QWEN_3_30B), "--weights", "18.6GB", "--context", 64, "--device", "4070 Ti Super")
    assert as_json("plan", *model)["memory"]["fits"] is False
    plan = as_json("plan", *model, *option)
    assert plan["memory"]["fits"] is True
    assert plan["speed"]["expected"]["low"] < tokens_per_s < plan["speed"]["expected"]["high"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["200GB", "--device", "GB10"],
        ["8GB", "--device", "L4", "--layers", 32, "--kv-heads", 8, "--head-dim", 128, "--sequences", 99],
    ],
)
def test_what_cannot_run_has_no_expected_speed(as_json, arguments):
    plan = as_json("plan", *arguments)
    assert (plan["memory"]["fits"], plan["speed"]["expected"]) == (False, None)


@pytest.mark.parametrize(
    ("written", "card"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA A100 80GB PCIe", "A100-PCIe-80GB"),
        ("A100 40", "A100-40GB"),
        ("NVIDIA H100 80GB HBM3", "H100-SXM"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX-6000-Ada"),
        ("rtx4070ti", "RTX-4070-Ti"),
        ("Tesla T4", "T4"),
        *((card, card) for card in ("GB10", "RTX-4060-Ti-16GB", "GH200")),
    ],
)
def test_a_card_is_found_by_the_names_that_people_and_drivers_use(written, card):
    assert cards.find(written) == card


def test_this_machine_and_a_loaded_ollama_model(command, engine, driver):
    engine.pages["/api/version"] = b'{"version": "0.20.7"}'
    calibration.save(Ceilings(82e9))
    output = command("plan", "smol", "--url", engine.url, "--target-tps", 100)
    assert "this machine's CPU, 82 GB/s (measured)" in output and "Ollama holds now 363 MB" in output
    driver.add("L4")
    assert "this machine's NVIDIA L4, 300 GB/s (spec)" in command("plan", "smol", "--url", engine.url)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a model"),
        (["7.55"], "Give the unit"),
        (["8G"], "8GB or 8GiB"),
        (["8GB", "--device", "H100"], "H100-PCIe or H100-SXM"),
        (["8GB", "--device", "abacus"], "--memory and --bandwidth"),
        (["8GB", "--layers", 3], "go together"),
        (["8GB", "--device", "RTX 6000"], "RTX-6000-Ada or RTX-PRO-6000"),
        (["8GB", "--device", "cpu", "--gpus", 2], "--gpus needs a GPU"),
        (["8GB", "--device", "L4", "--cpu-moe"], "needs a mixture of experts"),
        (["missing.gguf"], "does not exist"),
        ([__file__], "does not start with GGUF"),
    ],
)
def test_bad_input_is_named(command, arguments, cause):
    assert cause in command("plan", *arguments, status=2)
