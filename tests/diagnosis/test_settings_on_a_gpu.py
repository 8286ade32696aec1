"""Settings whose value the GPU's memory bounds, and the spellings that turn CUDA graphs off."""

from dataclasses import replace

import pytest

from meshtrace.diagnosis import tuning
from meshtrace.engines import ENGINES
from meshtrace.records.conditions import CpuConditions
from meshtrace.records.hardware import EngineLoad
from meshtrace.records.timeline import Rival, Sharing
from tests.diagnosis import test_gpu_deployments as gpus
from tests.engines.test_settings import GB, served
from tests.support.scenes import PID

QUEUED = {"stages": {"engine_queue": 30, "prefill": 0.1, "decode": 4}, "callers_ahead": 7}


def card(free_gb, **figures):
    used = 22 * GB
    return gpus.cards(
        memory_total_bytes=used + free_gb * GB, memory_used_bytes=used, process_bytes={PID: used}, **figures
    )


@pytest.mark.parametrize(("free_gb", "slots"), [(2, None), (10, 3), (40, 8)])
@pytest.mark.parametrize("engine", ["ollama", "llama.cpp"])
def test_only_as_many_slots_are_proposed_as_the_gpu_has_room_for(engine, free_gb, slots):
    facts = served(engine, "-np 1 -c 32768", gpus.LLAMA_8B, context_tokens=32_768, slots=1, gpu_share=1.0)
    found = gpus.judge(facts, card(free_gb), 25, engine=engine, **QUEUED)
    more = next((one for one in found.actions if one.id == "more_slots"), None)
    slots = slots and (min(slots, 4) if engine == "llama.cpp" else slots)
    assert (more and int(more.setting.proposed)) == slots
    assert not more or (more.saves_s > 25) == (slots == 8)


@pytest.mark.parametrize(("slots", "context", "expected"), [(1, 131_072, 32_768), (8, 16_384, 4096)])
def test_a_context_that_pushes_the_model_out_of_the_gpu_is_made_smaller(slots, context, expected):
    typed = f"OLLAMA_CONTEXT_LENGTH={context}"
    facts = served("ollama", typed, gpus.LLAMA_8B, context_tokens=context, slots=slots, gpu_share=0.68)
    found = gpus.judge(
        facts, card(1, busy=0.1), 150, cores=8, engine="ollama", load=EngineLoad(connections=0)
    )
    assert found.levers[0].startswith(f"Set OLLAMA_CONTEXT_LENGTH={expected} (now {context})")
    assert found.actions[0].kind == "tradeoff"
    (fault,) = tuning.faults(ENGINES["ollama"], facts, CpuConditions(), on_gpu=True, free_gpu_bytes=GB)
    assert fault.change == found.actions[0].setting
    assert not tuning.oversized_context(ENGINES["ollama"], facts, GB, used_tokens=expected)
    assert not tuning.oversized_context(ENGINES["ollama"], replace(facts, gpu_share=0.3), GB)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("-O 0", "Remove --optimization-level"),
        ("--optimization-level=0", "Remove --optimization-level"),
        ("-cc.cudagraph_mode=NONE", "Remove cudagraph_mode from --compilation-config"),
        ('--compilation-config {"cudagraph_mode":"NONE"}', "Remove cudagraph_mode from"),
        ("--config vllm.yaml", "Check that the engine runs with CUDA graphs"),
    ],
)
def test_vllm_that_may_have_no_cuda_graphs_is_not_told_to_get_a_faster_cpu(typed, expected):
    found = gpus.judge(gpus.served(f"vllm serve m {typed}"), gpus.cards(busy=0.4), 55, EngineLoad(running=1))
    assert any(text.startswith(expected) for text in found.levers)
    assert "faster_host" not in [one.id for one in found.actions]


def test_a_prefix_cache_that_vllm_left_off_is_turned_on_only_after_a_miss():
    facts = gpus.served("vllm serve m", page='vllm:cache_config_info{enable_prefix_caching="False"} 1')
    assert ENGINES["vllm"].change("prefix_cache", None, facts) is None
    assert ENGINES["vllm"].change("prefix_cache", 5000, facts).name == "--enable-prefix-caching"


def test_a_second_slot_comes_before_moving_another_agent_s_one_call():
    facts = served("ollama", "", gpus.LLAMA_8B, context_tokens=4096, slots=1, gpu_share=1.0)
    ahead = {"callers_ahead": 1, "sharing": Sharing(rivals=(Rival("coder", ahead_s=30),))}
    found = gpus.judge(facts, card(17), 25, engine="ollama", **QUEUED | ahead)
    assert found.subject == "coder" and found.levers[0].startswith("Set OLLAMA_NUM_PARALLEL=2")
