from dataclasses import replace

import pytest

from meshtrace.diagnosis import assess, tuning
from meshtrace.diagnosis.rule import instruction
from meshtrace.diagnosis.waits import without_unproven_queues
from meshtrace.engines import ENGINES
from meshtrace.records.conditions import CpuConditions
from meshtrace.records.hardware import Ceilings
from meshtrace.records.model import ModelFacts
from meshtrace.records.timeline import Rival, Sharing, Wait
from tests.engines.test_settings import GB, served
from tests.support.canned_engine import recorded
from tests.support.exchanges import Client, stages, whole
from tests.support.scenes import Host, S, judge, scene

SMALL = ModelFacts(10**8, context_tokens=4096)
DRAM = Ceilings(30e9, cores=2)


def diagnose(typed, phase="decode", engine="llama.cpp", call=None, cores=2, threads=None, **host):
    host = Host(cores, accelerated=False, **{"usable_cores": 2, **host})
    facts = served(engine, typed, SMALL, threads=threads)
    return judge(phase, 4, facts, host, DRAM, 20 * (phase == "decode"), engine=engine, **(call or {}))


def fixes(diagnosis):
    """The instructions of the actions that cost no quality and no money."""
    return [one.text.partition(":")[0] for one in diagnosis.actions if one.kind in ("setting", "code")]


def test_eight_threads_on_two_cores_become_two(driver):
    found = diagnose("-t 8", run_queue_s=6)
    assert found.actions[0].text == "Set --threads 2 (now 8): the engine's 8 threads share 2 cores"
    assert "more_cores" not in [one.id for one in found.actions]


@pytest.mark.parametrize(("is_elsewhere", "action"), [(True, "move_agent:title"), (False, "more_cores")])
def test_a_second_model_that_takes_the_cores_is_named_before_more_are_bought(driver, is_elsewhere, action):
    call = {"sharing": Sharing(rivals=(Rival("title", is_elsewhere=is_elsewhere),))}
    found = diagnose("", engine="ollama", call=call, run_queue_s=2)
    assert (found.cause, found.actions[0].id) == ("cpu_contention", action)


@pytest.mark.parametrize(
    ("typed", "arguments", "expected"),
    [
        (
            "",
            {"engine": "ollama", "call": {"options": {"num_thread": "4"}}, "run_queue_s": 2},
            "Set num_thread=2 (now 4)",
        ),
        (
            "--dtype half checkpoint_type=bfloat16 cpu_types=bfloat16",
            {"engine": "vllm"},
            "Set --dtype bfloat16 (now half)",
        ),
        ("-t 3", {"run_queue_s": 0.8}, "Set --threads 2 (now 3)"),
        ("-t 8", {}, "Set --threads 2 (now 8)"),  # They sleep while they wait.
        ("", {"threads": 16, "run_queue_s": 9}, "Set --threads 2 (now 16)"),
        ("", {"threads": 1, "cores": 1, "engine": "transformers"}, "Set torch.set_num_threads=2 (now 1)"),
        ("", {"threads": 1, "cores": 1, "engine": "llama-cpp-python"}, "Set --n_threads 2 (now 1)"),
        ("-t 1", {"cores": 1}, "Set --threads 2 (now 1)"),
        ("-t 1", {"cores": 1, "phase": "prefill"}, "Set --threads 2 (now 1)"),
        ("-t 2 -tb 1", {"cores": 1, "phase": "prefill"}, "Set --threads-batch 2 (now 1)"),
        ("-t 2 -tb 8", {"run_queue_s": 6, "phase": "prefill"}, "Set --threads-batch 2 (now 8)"),
        ("-t 16", {"usable_cores": 16, "quota_cores": 2.5, "throttled_s": 12}, "Set --threads 2 (now 16)"),
        (
            "-ub 2",
            {"phase": "prefill", "call": {"decode_s": 0.6, "decode_steps": 10}},
            "Set --ubatch-size 512 (now 2)",
        ),
        (
            "--dtype float32 checkpoint_type=bfloat16 cpu_types=bfloat16",
            {"engine": "vllm"},
            "Set --dtype bfloat16 (now float32)",
        ),
    ],
)
def test_the_setting_that_slows_work_on_a_cpu_comes_first(driver, typed, arguments, expected):
    found = diagnose(typed, **arguments)
    assert fixes(found) == [expected] and found.actions[0].setting


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("typed", "arguments"),
    [
        ("", {"threads": 2}),
        ("", {"threads": 8, "usable_cores": 16, "physical_cores": 8, "cores": 8}),
        ("-t 2", {"run_queue_s": 0.15, "host": {"cpu_busy_s": 2.1}}),
        ("-t 1", {"cores": 1, "host": {"cpu_busy_s": 2}}),  # The other core is taken.
        ("-t 2", {"usable_cores": 16, "quota_cores": 2.0}),
        ("-t 6", {"usable_cores": 8, "cores": 6}),
        ("-ub 64", {}),
        ("", {"threads": 2, "engine": "llama-cpp-python"}),
        ("--dtype auto checkpoint_type=bfloat16 cpu_types=bfloat16", {"engine": "vllm"}),
        ("--dtype float32 checkpoint_type=bfloat16", {"engine": "vllm"}),  # This CPU would emulate it.
        ("--dtype float32 cpu_types=bfloat16", {"engine": "vllm"}),  # It would round the checkpoint.
    ],
)
def test_sound_settings_and_noise_get_no_fix(driver, phase, typed, arguments):
    assert fixes(diagnose(typed, phase, **arguments)) == []


def test_a_quantised_cache_is_left_alone_since_it_is_faster_on_some_cpus_and_slower_on_others(driver):
    facts, host = served("llama.cpp", "-ctk q4_0 -ctv q4_0", bits_per_weight=8), Host(8, accelerated=False)
    assert fixes(judge("prefill", 4, facts, host, DRAM, input_tokens=8000)) == []


RIVAL = {"reloaded_by": "rival", "rivals": 1, "idle_s": 2}
SMALLER = {"reloaded_by": "options", "options": {"num_ctx": "2048"}, "options_before": {"num_ctx": "4096"}}
LARGER = {"reloaded_by": "options", "options": {"num_ctx": "4096"}, "options_before": {"num_ctx": "2048"}}
WARM_UP = "Load the model before the first request, and keep it loaded"


@pytest.mark.parametrize(
    ("typed", "call", "cause", "expected"),
    [
        (
            "OLLAMA_KEEP_ALIVE=-1 OLLAMA_MAX_LOADED_MODELS=1",
            RIVAL,
            "reload",
            ["Set OLLAMA_MAX_LOADED_MODELS=2 (now 1)"],
        ),
        (
            "OLLAMA_MAX_LOADED_MODELS=1",
            RIVAL | {"rivals": 2},
            "reload",
            ["Set OLLAMA_MAX_LOADED_MODELS=3 (now 1)"],
        ),
        ("OLLAMA_MAX_LOADED_MODELS=2", RIVAL, "reload", []),  # It lacks memory.
        ("OLLAMA_KEEP_ALIVE=0", RIVAL, "cold_load", ["Set OLLAMA_KEEP_ALIVE=-1 (now 0)"]),
        ("OLLAMA_KEEP_ALIVE=1m30s", {"idle_s": 100}, "cold_load", ["Set OLLAMA_KEEP_ALIVE=-1 (now 1m30s)"]),
        ("OLLAMA_KEEP_ALIVE=1m30s", {"idle_s": 80}, "cold_load", [WARM_UP]),
        ("OLLAMA_KEEP_ALIVE=-1", {}, "cold_load", [WARM_UP]),
        ("", {"options": {"keep_alive": "0"}}, "cold_load", ["Set keep_alive=-1 (now 0)"]),
        ("", SMALLER, "reload", ["Set num_ctx=4096 (now 2048)"]),
        ("", LARGER, "reload", ["Send the same num_ctx in every call to this model"]),
    ],
)
def test_a_load_gets_the_fix_for_what_unloaded_the_model(driver, typed, call, cause, expected):
    found = diagnose(typed, "model_load", "ollama", call)
    assert (found.cause, fixes(found)) == (cause, expected)


@pytest.mark.parametrize(("age_s", "expected"), [(20, WARM_UP), (900, "Set OLLAMA_KEEP_ALIVE=-1 (now 5m)")])
def test_keep_alive_is_no_fix_for_the_first_load_of_a_new_engine(driver, age_s, expected):
    facts = served("ollama", "", SMALL, engine_age_s=age_s)
    assert fixes(judge("model_load", 4, facts, Host(accelerated=False), engine="ollama")) == [expected]


def test_an_embedding_model_and_a_chat_model_are_seen_to_unload_each_other():
    client, loads = Client(), {"load_duration": 450_000_000, "total_duration": 500_000_000}
    vectors = b'{"model": "embedder", "embeddings": [[0.1]], "load_duration": 450000000}'

    def turn():
        embedding = client.call(vectors, 0.5, asked={"model": "embedder"}, path="/api/embed")
        return embedding, client.call(recorded("ollama-cold.json", **loads), 0.5, path="/api/chat")

    assert [one.call.reloaded_by for one in turn()] == [None, None]
    assert [(one.call.reloaded_by, stages(one)["model_load"]) for one in turn()] == [("rival", 0.45)] * 2


@pytest.mark.parametrize(("idle_s", "woke"), [(9, True), (3, False), (None, False)])
def test_a_wait_after_the_engine_fell_asleep_is_a_load(driver, idle_s, woke):
    facts, wait = served("llama.cpp", "--sleep-idle-seconds 5", SMALL), Wait(S, 3 * S, "timings", 1)
    timeline, runs = scene("engine_queue", 2, facts, idle_s=idle_s, waits=(wait,), cached_tokens=0)
    found = assess(without_unproven_queues(timeline, runs), runs).diagnosis
    assert (found.cause == "cold_load") == woke == (fixes(found) == ["Set --sleep-idle-seconds -1 (now 5)"])


@pytest.mark.parametrize(
    ("engine", "typed", "on_gpu", "expected"),
    [
        *((engine, "", on_gpu, []) for engine in ENGINES for on_gpu in (True, False, None)),
        (
            "llama.cpp",
            "-t 16 --no-cache-prompt",
            False,
            ["Set --threads 4 (now 16)", "Remove --no-cache-prompt"],
        ),
        (
            "llama.cpp",
            "-t 16 -fa off -ngl 8",
            True,
            ["Set --n-gpu-layers 33 (now 8)", "Set --flash-attn auto (now off)"],
        ),
        ("llama.cpp", "-fa off -t 4", False, []),
        ("vllm", "--enforce-eager", True, ["Remove --enforce-eager"]),
        ("vllm", "--enforce-eager", False, []),
        ("ollama", "OLLAMA_KEEP_ALIVE=0", None, ["Set OLLAMA_KEEP_ALIVE=-1 (now 0)"]),
    ],
)
def test_settings_are_judged_against_the_hardware_with_no_traffic(engine, typed, on_gpu, expected):
    cpu = replace(CpuConditions(), usable_cores=32, physical_cores=16, quota_cores=4)
    free_bytes = 20 * GB if on_gpu else None
    found = tuning.faults(
        ENGINES[engine], served(engine, typed), cpu, on_gpu=on_gpu, free_gpu_bytes=free_bytes
    )
    assert [instruction(one.change) for one in found] == expected


def test_options_that_ollama_s_v1_routes_ignore_are_not_believed():
    asked = {"options": {"num_ctx": 32_768}, "keep_alive": -1}
    call = Client(ENGINES["ollama"]).call(whole(4096, 20), 2, asked=asked).call
    assert (call.options, call.context_tokens) == ({}, None)


@pytest.mark.parametrize(
    ("protocol", "before", "expected"),
    [
        ("openai", "16384", "Set OLLAMA_CONTEXT_LENGTH=16384"),
        ("ollama", "2048", "Send the same num_ctx in every call to this model"),  # It has 4,096 now.
    ],
)
def test_a_reload_is_mended_where_the_context_can_be_set_and_never_by_a_smaller_one(
    protocol, before, expected
):
    call = {"protocol": protocol, "reloaded_by": "options", "options_before": {"num_ctx": before}}
    assert fixes(diagnose("", "model_load", "ollama", call)) == [expected]
