"""GPUs as they are deployed.

The A40's figures are from IsseiHasegawa/vLLM-experiment, the 4090's from fergusfinn/mps-embedding-inference
and casys-kaist/LLMServingSim.
"""

import random
from dataclasses import replace
from unittest import mock

import pytest

from meshtrace import engines
from meshtrace.analyser.baseline_store import BaselineStore
from meshtrace.diagnosis import assess
from meshtrace.diagnosis.account import Account
from meshtrace.diagnosis.readings.observe import observe
from meshtrace.discovery.engine_load import parse_load
from meshtrace.engines.metadata import Metadata
from meshtrace.performance.critical_path import critical_times_ns
from meshtrace.records.conditions import Baseline, Usual
from meshtrace.records.hardware import EngineLoad, GpuReading, ProcessReading, Readings, Sample
from meshtrace.records.model import KvLayers, ModelFacts, SettingChange
from meshtrace.records.timeline import ModelCall, Span, Timeline
from tests.support.scenes import ENDPOINT, PID, S, action, seconds, verdict

QWEN_7B = ModelFacts(14_141_000_000, 15_231_000_000, (KvLayers(57_344),), bits_per_weight=16, layers=28)
LLAMA_8B = ModelFacts(15_010_000_000, 16_061_000_000, (KvLayers(131_072),), bits_per_weight=16, layers=32)
QWEN_30B = ModelFacts(
    6_100_000_000,
    61 * 10**9,
    bits_per_weight=16,
    layers=48,
    experts=128,
    experts_used=8,
    expert_bytes=58 * 10**9,
)
SATURATED = ("decode", "hbm", "saturated")
NIXL = '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both"}'


def served(command, shape=QWEN_7B, page="", **environment):
    """The model's facts, with what the engine's own file reads of this command line."""
    engine = engines.named("vllm" if command.startswith("vllm") else "llama.cpp")
    metadata = Metadata(ENDPOINT, command=tuple(command.split()), environment=environment)
    with mock.patch.multiple(metadata, get=lambda path: {"props": 1}, text=lambda path: page):
        found = engine.look_up(metadata, "m")
    return replace(shape, settings=found.settings, slots=found.slots)


def cards(count=1, path=None, name="NVIDIA A40", peak_gb_s=696, busy=0.9, **figures):
    figures = {"process_bytes": {PID: 40 * 10**9}, "pcie_rx_bytes_per_s": 2e6, **figures}
    return tuple(
        GpuReading(
            f"GPU-{index}",
            name,
            peak_bytes_per_s=peak_gb_s * 1e9,
            busy=busy[index] if isinstance(busy, tuple) else busy,
            peers=path and {f"GPU-{other}": path for other in range(count) if other != index},
            **figures,
        )
        for index in range(count)
    )


def rtx_4090(**figures):
    return cards(name="NVIDIA GeForce RTX 4090", peak_gb_s=1008, **{"busy": 1, **figures})


def scene(
    facts, gpus, step_ms=None, load=None, baseline=None, cores=1, first_sample_s=0, stages=None, **call
):
    """One call that begins at 3 s. By default it is 200 steps of decode."""
    stages = stages or {"decode": 200 * step_ms / 1e3}
    if step_ms:
        steps = round(stages["decode"] * 1e3 / step_ms)
        call = {"decode_steps": steps, "decode_s": stages["decode"], "output_tokens": steps + 1, **call}
    call = {"engine": "vllm", "split": "engine", "input_tokens": 200, "cached_tokens": 0, **call}
    call, parts, end_ns = ModelCall(operation="chat", model="m", endpoint=ENDPOINT, **call), [], 3 * S
    for phase, duration_s in stages.items():
        parts.append(Span(phase, "stage", phase, end_ns, end_ns := end_ns + round(duration_s * S), 1))
    request = Span("agent", "request", "other", 3 * S, end_ns)
    timeline = Timeline((request, replace(request, kind="model_call", parent=0, call=call), *parts))
    samples = tuple(
        Sample(
            at_ns,
            gpus=gpus,
            processes={ENDPOINT: ProcessReading((PID,), cores * at_ns / S, accelerated=True)},
            loads={ENDPOINT: load} if load else {},
        )
        for at_ns in range(round(first_sample_s * S), end_ns + S, S // 4)
    )
    run = observe(timeline, {ENDPOINT: Readings(samples, engine=ENDPOINT)}, {call.key: facts})[call.key]
    return timeline, {call.key: replace(run, baseline=baseline or Baseline())}


def judge(*arguments, **keywords):
    return assess(*scene(*arguments, **keywords)).diagnosis


def usually(step_ms):
    return Baseline(Usual(step_ms / 1e3, 0, 0.03, 100, 1000, 9))


def share(diagnosis, cause):
    return seconds(diagnosis)[cause] / seconds(diagnosis).total()


def settings(diagnosis):
    return [one.setting for one in diagnosis.actions if one.setting]


# A neighbour

TWO_HOLDERS = {
    "process_bytes": {PID: 18 * 10**9, 7: 3 * 10**9},
    "process_names": {PID: "vllm", 7: "embedder"},
}


@pytest.mark.parametrize("tokens_per_s", [28.2, 24.7])
@pytest.mark.parametrize(
    ("figures", "baseline"),
    [
        pytest.param({"process_busy": {PID: 0.47, 7: 0.53}}, None, id="the driver gives its share"),
        pytest.param({"memory_busy": 1}, usually(16.3), id="the baseline shows the loss"),
        pytest.param({"memory_busy": 0.65}, None, id="memory is idle for a third of the time"),
    ],
)
def test_a_neighbour_that_halves_the_speed_is_named(figures, baseline, tokens_per_s):
    found = judge(LLAMA_8B, rtx_4090(**TWO_HOLDERS, **figures), 1e3 / tokens_per_s, baseline=baseline)
    assert verdict(found) == ("decode", "none", "gpu_contention")
    assert share(found, "gpu_contention") == pytest.approx(0.55, abs=0.07)
    assert found.subject == "embedder" and found.actions[0].id == "own_gpu"


@pytest.mark.parametrize(
    "figures",
    [
        pytest.param({**TWO_HOLDERS, "process_busy": {PID: 0.99}}, id="an idle process"),
        pytest.param({**TWO_HOLDERS, "memory_busy": 1}, id="one whose share is not given"),
        pytest.param({"process_bytes": {PID: None, 7: None, 8: None}}, id="a Windows desktop"),
        pytest.param(
            {"process_bytes": {1: 10**10, 2: 10**9}, "process_busy": {1: 1}}, id="hidden process ids"
        ),
    ],
)
def test_a_process_that_only_holds_memory_is_no_cause(figures):
    found = judge(LLAMA_8B, rtx_4090(**figures), 16.3)
    assert verdict(found) == SATURATED and not seconds(found)["gpu_contention"]


def test_a_busy_neighbour_that_costs_the_call_nothing_is_no_cause():
    gpus = rtx_4090(**TWO_HOLDERS, process_busy={PID: 0.85, 7: 0.15})
    assert not seconds(judge(LLAMA_8B, gpus, 16.3, baseline=usually(16.3)))["gpu_contention"]


@pytest.mark.parametrize("memory_busy", [1, None])
def test_a_slow_step_beside_a_process_of_which_nothing_is_known_has_no_cause(memory_busy):
    assert judge(LLAMA_8B, rtx_4090(**TWO_HOLDERS, memory_busy=memory_busy), 35.5).cause == "unknown"


def test_a_neighbour_slows_prefill_too():
    gpus = rtx_4090(**TWO_HOLDERS, process_busy={PID: 0.4, 7: 0.6})
    found = judge(LLAMA_8B, gpus, stages={"prefill": 2.5}, input_tokens=8000)
    assert verdict(found) == ("prefill", "none", "gpu_contention")


# Slowness that nothing explains


def test_what_a_step_takes_beyond_its_baseline_is_not_saturation():
    found = judge(LLAMA_8B, rtx_4090(), 26, baseline=usually(16.3))
    assert share(found, "unknown") > 0.25 and "slower_than_usual" in found.warnings


@pytest.mark.parametrize("baseline", [None, usually(31)])
def test_a_batch_takes_no_more_than_its_sequences_can_cost(baseline):
    found = judge(QWEN_7B, cards(), 120, EngineLoad(running=8), baseline)
    assert found.cause == "unknown" and share(found, "batching") < 0.03


# A full KV cache

KV_PAGE = 'vllm:cache_config_info{block_size="16",gpu_memory_utilization="%s",num_gpu_blocks="2588"} 1.0'


def queued(facts, gpus=(), **load):
    stages = {"engine_queue": 60}
    return judge(facts, gpus or rtx_4090(), load=EngineLoad(**load), stages=stages, callers_ahead=229)


def test_a_queue_for_kv_memory_is_not_one_for_slots():
    facts = served("vllm serve m --max-num-seqs 256", LLAMA_8B, KV_PAGE % 0.9)
    found = queued(facts, running=37, waiting=192, kv_used_share=0.99)
    assert verdict(found) == ("engine_queue", "hbm", "kv_cache_full")
    assert "99% full with only 37 of 256 slots in use" in found.detail
    assert SettingChange("--kv-cache-dtype", "auto", "fp8") in settings(found)
    assert not action(found, "more_slots")


@pytest.mark.parametrize(("free_gb", "is_proposed"), [(9, True), (0.8, False)])
def test_more_kv_memory_is_proposed_only_where_the_gpu_has_it(free_gb, is_proposed):
    facts = served("vllm serve m --kv-cache-memory-bytes 5G", LLAMA_8B, KV_PAGE % 0.9)
    gpus = rtx_4090(memory_total_bytes=32 * 10**9, memory_used_bytes=round((32 - free_gb) * 1e9))
    more = action(queued(facts, gpus, running=37, waiting=192, kv_used_share=0.99), "more_kv_memory")
    assert bool(more) == is_proposed
    if more:
        assert 5 * 2**10 < int(more.setting.proposed[:-1]) < (5 * 2**30 + free_gb * 1e9) / 2**20


@pytest.mark.parametrize(("running", "kv_used_share"), [(256, 0.99), (256, 0.4), (37, None)])
def test_a_queue_for_slots_is_still_overload(running, kv_used_share):
    facts = served("vllm serve m --max-num-seqs 256", LLAMA_8B)
    assert queued(facts, running=running, waiting=192, kv_used_share=kv_used_share).cause == "overload"


@pytest.mark.parametrize(("waiting", "cause"), [(192, "kv_cache_full"), (3, "kv_preemption")])
def test_a_few_evictions_do_not_explain_a_long_queue(waiting, cause):
    timeline, runs = scene(
        LLAMA_8B, rtx_4090(), load=EngineLoad(37, waiting, 0.99), stages={"engine_queue": 9}
    )
    ((key, run),) = runs.items()
    seen = run.conditions["engine_queue"]
    conditions = {"engine_queue": replace(seen, load=replace(seen.load, preemptions=3))}
    assert assess(timeline, {key: replace(run, conditions=conditions)}).diagnosis.cause == cause


def test_a_prompt_that_does_not_fit_waits_for_a_cache_that_is_not_full():
    facts, load = served("vllm serve m", LLAMA_8B, KV_PAGE % 0.9), EngineLoad(1, 1, 0.7)
    found = judge(
        facts, rtx_4090(), load=load, stages={"engine_queue": 9}, input_tokens=29_000, callers_ahead=1
    )
    assert found.cause == "kv_cache_full"


# Prefill and decode servers


def test_a_decode_server_that_waits_for_kv_blocks_is_not_overloaded():
    page = 'vllm:num_requests_waiting 6\nvllm:num_requests_waiting_by_reason{reason="deferred"} 6\n'
    load = {"running": 4, "waiting": 6, "kv_used_share": 0.2}
    facts = served(f"vllm serve m {NIXL}")
    found = queued(facts, **load, deferred=parse_load(page).deferred)
    assert verdict(found) == ("engine_queue", "network", "interconnect")
    assert queued(facts, **load).cause == "unknown"  # An older version does not say why calls wait.
    assert queued(facts, **load, deferred=0).cause == "overload"


@pytest.mark.parametrize("flags", ["", NIXL.replace("Nixl", "Offloading"), NIXL.replace("both", "producer")])
def test_calls_that_are_deferred_on_another_server_are_not_blamed_on_the_network(flags):
    assert queued(served(f"vllm serve m {flags}"), running=4, waiting=6, deferred=6).cause == "unknown"


# Layouts


def test_a_pipeline_has_one_card_s_bandwidth_and_is_told_to_share_each_layer():
    found = judge(served("vllm serve m -pp 2"), cards(2, "host", busy=0.92), 31.9, EngineLoad(running=6))
    assert verdict(found) == SATURATED and "696 GB/s" in found.detail
    first = found.actions[0]
    assert (first.setting.name, first.setting.proposed) == ("--tensor-parallel-size", "2")
    assert first.low_s < 200 * (31.9 - 19.3) / 1e3 < first.high_s


def test_a_loaded_pipeline_without_peer_to_peer_is_left_as_it_is():
    assert not settings(judge(served("vllm serve m -pp 4"), cards(4, "host"), 40, EngineLoad(running=80)))


def test_cards_without_peer_to_peer_wait_for_each_other_under_load():
    facts, gpus = served("vllm serve m -tp 4"), cards(4, "host")
    loaded = judge(facts, gpus, 20.5, EngineLoad(running=35))
    assert verdict(loaded) == ("decode", "pcie", "interconnect") and "without peer-to-peer" in loaded.detail
    assert 7 < 20.5 * share(loaded, "interconnect") < 11  # The step log leaves 9.6 ms to the exchange.
    assert action(loaded, "faster_interconnect").kind == "hardware"
    assert verdict(judge(facts, gpus, 12.7, EngineLoad(running=1))) == SATURATED


def test_nvlink_s_exchanges_are_small_and_those_of_an_unknown_link_are_not_named():
    facts, load = served("vllm serve m -tp 4"), EngineLoad(running=35)
    found = judge(facts, cards(4, "nvlink"), 13, load)
    assert verdict(found) == SATURATED
    assert [part.domain for part in found.breakdown if part.cause == "interconnect"] == ["nvlink"]
    assert not seconds(judge(facts, cards(4), 20.5, load))["interconnect"]


@pytest.mark.parametrize(("value", "path", "is_proposed"), [("1", "nvlink", True), ("1", "host", False)])
def test_peer_to_peer_is_turned_on_again_only_where_the_cards_have_it(value, path, is_proposed):
    facts = served("vllm serve m -tp 4", NCCL_P2P_DISABLE=value)
    found = judge(facts, cards(4, path), 20.5, EngineLoad(running=35))
    assert found.cause == "interconnect"
    assert settings(found) == [SettingChange("NCCL_P2P_DISABLE", "1", None)] * is_proposed


def test_tensor_parallelism_over_two_hosts_crosses_the_network():
    found = judge(served("vllm serve m -tp 4 --nnodes 2"), cards(2, "nvlink"), 21, EngineLoad(running=35))
    assert verdict(found) == ("decode", "network", "interconnect")


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("all_at_work", [False, True])
def test_data_parallel_ranks_are_engines_of_their_own(ranks, all_at_work):
    busy = (0.9, *[0.9 * all_at_work] * (ranks - 1))
    load = EngineLoad(running=ranks if all_at_work else 1)
    found = judge(served(f"vllm serve m --data-parallel-size {ranks}"), cards(ranks, busy=busy), 31, load)
    assert verdict(found) == SATURATED and "66% of the GPU's 696 GB/s" in found.detail
    assert set(seconds(found)) == {"saturated", "step_overhead"}


def test_data_parallel_ranks_divide_a_mixture_s_experts():
    def batching_s(command, count):
        gpus, load = cards(count, "nvlink"), EngineLoad(running=16 * count)
        found = assess(*scene(served(command, QWEN_30B), gpus, 40, load))
        return next(part for part in found.diagnosis.breakdown if part.cause == "batching").seconds

    assert batching_s("vllm serve m -dp 4 -ep", 4) < batching_s("vllm serve m", 1)


@pytest.mark.parametrize(
    ("flags", "busy", "step_ms", "ceiling"),
    [
        ("--split-mode tensor", 0.9, 16, "1.39 TB/s"),
        ("", 0.47, 27, "696 GB/s"),
        ("-sm none", (0.9, 0), 27, "696"),
    ],
)
def test_llama_server_s_split_mode_decides_the_bandwidth(flags, busy, step_ms, ceiling):
    facts = served(f"llama-server -np 1 {flags}")
    found = judge(facts, cards(2, "pcie", busy=busy), step_ms, engine="llama.cpp")
    assert verdict(found) == SATURATED and ceiling in found.detail


@pytest.mark.parametrize("facts", [QWEN_7B, served("vllm serve m --config serve.yaml")])
def test_an_unknown_layout_gives_no_bandwidth(facts):
    found = judge(facts, cards(2, busy=0.5), 31)
    assert set(seconds(found)) == {"unknown"} and "GB/s" not in found.detail


def test_a_mig_instance_is_judged_by_its_own_share_of_the_card():
    instance = cards(
        name="NVIDIA A100", peak_gb_s=1020, busy=None, partitioned=True, pcie_rx_bytes_per_s=None
    )
    found = judge(QWEN_7B, instance, 18)
    assert verdict(found) == SATURATED and "1.02 TB/s" in found.detail


def test_unified_memory_is_dram():
    mac = cards(name="Apple M4 Pro", peak_gb_s=273, unified=True, pcie_rx_bytes_per_s=None)
    assert verdict(judge(QWEN_7B, mac, 62, engine="llama.cpp")) == ("decode", "dram", "saturated")


# Prefill


def test_a_prefill_with_no_sample_of_its_own_ran_where_its_decode_did():
    found = judge(QWEN_7B, cards(), 31, first_sample_s=3.1, stages={"prefill": 0.04, "decode": 3.1})
    assert [part.cause for part in found.breakdown if part.phase == "prefill"] == ["compute"]


def test_a_slow_prefill_stands_out_from_an_ordinary_one():
    ordinary, slow = (
        judge(QWEN_7B, cards(), stages={"prefill": 8000 / rate}, input_tokens=8000) for rate in (6000, 600)
    )
    assert set(seconds(ordinary)) == {"compute"}
    assert next(one.value for one in ordinary.evidence if one.name == "prefill_ceiling") == pytest.approx(
        9300, 0.05
    )
    assert slow.cause == "unknown"


def test_a_prompt_on_cards_without_peer_to_peer_is_mostly_exchange():
    found = judge(
        served("vllm serve m -tp 4"), cards(4, "host"), stages={"prefill": 0.156}, input_tokens=1154
    )
    assert verdict(found) == ("prefill", "pcie", "interconnect")


# The GPU is not used, or waits


@pytest.mark.parametrize("holders", [{}, {PID: 3 * 10**8}])
def test_a_claim_of_the_gpu_counts_for_nothing_where_the_driver_shows_it_empty(holders):
    empty = cards(busy=0, process_bytes=holders, memory_used_bytes=6 * 10**8, memory_total_bytes=48 * 10**9)
    facts = replace(QWEN_7B, gpu_share=1)
    assert "gpu_unused" in judge(facts, empty, 300, cores=8, engine="ollama").warnings
    # With its cores at rest, it uses a GPU that cannot be read.
    assert "gpu_unused" not in judge(facts, empty, 30, cores=1, engine="ollama").warnings


def test_weights_that_were_widened_to_32_bits_are_the_first_fix():
    wide = replace(
        QWEN_7B.with_weights_scaled(2), settings={"--dtype": "float32", "checkpoint_type": "bfloat16"}
    )
    first = judge(wide, cards(), 56).actions[0]
    assert first.setting == SettingChange("--dtype", "float32", "auto")
    assert first.low_s < 200 * (56 - 31) / 1e3 < first.high_s


def test_eager_mode_is_the_fix_only_where_it_is_on():
    eager, graphs = (
        judge(served(f"vllm serve m {flag}"), cards(busy=0.3), 90) for flag in ("--enforce-eager", "")
    )
    assert eager.cause == graphs.cause == "host_overhead"
    assert eager.actions[0].setting == SettingChange("--enforce-eager", "", None)
    assert not settings(graphs) and not any("graphs" in one.text for one in graphs.actions)


def test_a_gpu_that_idles_under_a_large_batch_waits_for_the_host_also_in_a_short_call():
    small = ModelFacts(988_000_000, kv=(KvLayers(12_288),), bits_per_weight=16, layers=24)
    gpus = cards(busy=0.5, pcie_rx_bytes_per_s=None)
    found = judge(served("vllm serve m", small), gpus, 8.6, EngineLoad(running=45), stages={"decode": 0.6})
    assert found.cause == "host_overhead"


@pytest.mark.parametrize(("free_gb", "proposed"), [(30, ["29"]), (0.5, [])])
def test_layers_move_to_the_gpu_only_where_it_has_room(free_gb, proposed):
    facts = replace(served("llama-server -np 1 -ngl 14"), context_tokens=4096)
    held = {"process_bytes": {PID: 8 * 10**9}, "memory_used_bytes": 8 * 10**9}
    gpus = cards(busy=0.1, memory_total_bytes=round((8 + free_gb) * 1e9), **held)
    found = judge(facts, gpus, 150, cores=8, engine="llama.cpp")
    assert found.cause == "partial_offload" and [one.proposed for one in settings(found)] == proposed
    assert action(found, "fit_on_gpu").kind == "tradeoff"


# What a card attains


@pytest.mark.parametrize(
    ("step_ms", "holders", "learnt"), [(31.1, {}, 0.72), (90, {}, None), (31.1, TWO_HOLDERS, None)]
)
def test_a_card_s_undisturbed_calls_show_what_it_attains_for_any_model(tmp_path, step_ms, holders, learnt):
    store = BaselineStore(tmp_path / "baselines.json", "service")
    timeline, runs = scene(QWEN_7B, cards(**holders), step_ms, EngineLoad(running=1))
    store.learn(Account(timeline, runs, critical_times_ns(timeline.spans)))
    timeline, runs = scene(LLAMA_8B, cards(), 33)
    (run,) = store.added_to(runs, timeline).values()
    assert run.baseline.step is None
    assert run.baseline.attained_share == (learnt and pytest.approx(learnt, abs=0.02))


# Any deployment


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_layout_and_readings_gives_parts_that_sum_to_the_request(seed):
    pick = random.Random(seed).choice
    flags = ["", "-tp 2", "-pp 2", "-dp 2", "-tp 2 -pp 2", "-tp 8", "-tp 0", "-tp x", "-dp 999999", NIXL]
    commands = [*(f"vllm serve m {one}" for one in flags), "llama-server -sm row", "llama-server -ngl 3"]
    shapes = [QWEN_7B, QWEN_30B, ModelFacts(), ModelFacts(1), replace(QWEN_7B, gpu_share=0.5)]
    for _ in range(60):
        command = pick(commands)
        gpus = cards(
            pick([1, 2, 4]),
            pick([None, "host", "pcie", "nvlink"]),
            peak_gb_s=pick([0, 696]),
            busy=pick([None, 0, 0.5, 1]),
            memory_busy=pick([None, 0.6]),
            process_busy=pick([None, {}, {7: 1}, {PID: 0.5, 7: 0.5}]),
            **pick([{}, TWO_HOLDERS, {"process_bytes": {PID: None, 7: None}}]),
        )
        load = EngineLoad(
            *(pick([None, 0, 1, 40]) for _ in range(2)), pick([None, 0, 1]), deferred=pick([None, 3])
        )
        stages = {phase: pick([0.01, 0.4, 2]) for phase in ("engine_queue", "prefill", "decode")}
        engine = "vllm" if command.startswith("vllm") else "llama.cpp"
        facts, baseline = served(command, pick(shapes)), pick([None, usually(16)])
        found = judge(
            facts,
            gpus,
            pick([2, 30]),
            load,
            baseline,
            stages=stages,
            engine=engine,
            input_tokens=pick([None, 4000]),
        )
        assert all(part.seconds >= 0 for part in found.breakdown)
        assert seconds(found).total() == pytest.approx(sum(stages.values()))
        assert all(one.saves_s <= sum(stages.values()) + 1e-9 for one in found.actions if one.saves_s)


ONE_CALL = EngineLoad(running=1)


def test_a_neighbour_on_a_card_that_the_engine_does_not_work_on_takes_nothing():
    own, other = cards(2)
    holders = {"process_bytes": {PID: 30 * 10**9, 7: 5 * 10**9}, "process_names": {7: "trainer"}}
    gpus = replace(own, process_busy={PID: 0.9}), replace(other, process_busy={7: 0.8}, **holders)
    assert not seconds(judge(served("vllm serve m -dp 2"), gpus, 31, ONE_CALL))["gpu_contention"]


def test_a_neighbour_takes_no_more_of_a_prefill_than_the_card_s_arithmetic_leaves():
    gpus = rtx_4090(**TWO_HOLDERS, process_busy={PID: 0.9, 7: 0.6})
    prompt = {"load": ONE_CALL, "input_tokens": 8000}
    fast, slow = (
        judge(served("vllm serve m", LLAMA_8B), gpus, stages={"prefill": s}, **prompt) for s in (0.9, 3)
    )
    assert seconds(fast)["gpu_contention"] < 0.1 and slow.cause == "gpu_contention"


def test_a_batch_that_stays_at_a_default_size_waits_for_slots():
    facts = served("vllm serve m", LLAMA_8B, KV_PAGE % 0.9)
    assert queued(facts, running=256, waiting=192, kv_used_share=0.96).cause == "overload"
    assert queued(facts, running=231, waiting=192, kv_used_share=0.96).cause == "kv_cache_full"


def test_weights_that_were_left_in_the_host_s_memory_are_not_slow_kernels():
    facts = served("vllm serve m --cpu-offload-gb 4", LLAMA_8B)
    assert not seconds(judge(facts, rtx_4090(pcie_rx_bytes_per_s=None), 200, ONE_CALL))["inefficient_kernels"]


@pytest.mark.parametrize(("count", "is_proposed"), [(4, True), (8, False)])
def test_tensor_parallel_is_proposed_only_where_the_cards_divide_the_heads(count, is_proposed):
    facts = served(f"vllm serve m -pp {count}", replace(QWEN_7B, kv=(KvLayers(57_344, heads=4),)))
    found = judge(facts, cards(count, "nvlink"), 33, ONE_CALL)
    assert ("tensor_parallel" in [one.id for one in found.actions]) == is_proposed


def test_a_healthy_tensor_parallel_group_on_nvlink_has_nothing_to_fix():
    gpus = cards(8, "nvlink", name="NVIDIA H100 80GB HBM3", peak_gb_s=3350, busy=0.97)
    assert (
        judge(served("vllm serve m -tp 8", LLAMA_8B), gpus, 3.4, ONE_CALL).actions[0].id == "nothing_to_fix"
    )


@pytest.mark.parametrize(("name", "is_throttled"), [("Tesla T4", False), ("NVIDIA A40", True)])
def test_a_card_that_is_powered_by_its_slot_runs_far_below_its_boost_clock_by_design(name, is_throttled):
    gpus = cards(name=name, busy=1, throttle="power_cap", clock_share=0.45)
    found = judge(served("vllm serve m"), gpus, load=ONE_CALL, stages={"prefill": 5}, input_tokens=8000)
    assert bool(seconds(found)["gpu_throttled"]) == is_throttled
