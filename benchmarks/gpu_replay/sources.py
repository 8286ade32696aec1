"""Reads each source's files, and says what is known of each request. docs/figures.md credits them.

A truth is worked out from the recording alone, never with meshtrace's cost model. A reading that a source did
not record is left out, except for the card's name, specification and processes, which any driver gives.
"""

import csv
import json
import re
from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate
from statistics import mean

from benchmarks.gpu_replay.recording import ENGINE_PID, Recording, Request, Tick
from meshtrace.records.hardware import EngineLoad, GpuReading
from meshtrace.records.model import KvLayers, ModelFacts

MIB = 2**20
# From each model's configuration. A step does not read an untied input table.
QWEN_7B = ModelFacts(14_141_000_000, 15_231_000_000, (KvLayers(57_344),), bits_per_weight=16, layers=28)
QWEN_HALF_B = ModelFacts(988_000_000, 988_000_000, (KvLayers(12_288),), bits_per_weight=16, layers=24)
LLAMA_8B = ModelFacts(15_010_000_000, 16_061_000_000, (KvLayers(131_072),), bits_per_weight=16, layers=32)
QWEN_8B_AWQ = ModelFacts(4_854_000_000, 6_099_000_000, (KvLayers(147_456),), layers=36)
# Model-estimated: the log gives only the size of an expert's tensors, and the server's resident memory.
DEEPSEEK_FLASH = ModelFacts(
    10_450_000_000,
    154 * 10**9,
    bits_per_weight=6.4,
    layers=43,
    experts=256,
    experts_used=6,
    expert_bytes=147 * 10**9,
)

# One A40 alone takes 31 ms for a step of the 7B model, and runs kernels for 90% of it.
_A40_KERNELS_S, _A40_HOST_S = 0.028, 0.003
_CLEAR_LEAD = 1.25  # The truth is known where the largest part is this much larger than the next.
_SHARING = ("batching", "prefill_interference")


def read_all(folder):
    for source in (_a40, _beside_a_neighbour, _kv_full, _long_prompts, _experts_on_the_cpu, _mi300x):
        yield from source(folder)


def _card(name, peak_gb_s, held_bytes, index=0, **figures):
    figures.setdefault("process_bytes", {ENGINE_PID: round(held_bytes)})
    return GpuReading(
        f"GPU-{index}", name, memory_used_bytes=round(held_bytes), peak_bytes_per_s=peak_gb_s * 1e9, **figures
    )


def _rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [{key: _number(value) for key, value in row.items()} for row in csv.DictReader(file)]


def _number(text):
    try:
        return float(text)
    except ValueError:
        return text


def _clearly_largest(parts):
    """`parts` gives the seconds of each group of causes."""
    first, second, *_ = sorted(parts, key=parts.get, reverse=True)
    return first if parts[first] >= _CLEAR_LEAD * parts[second] else ()


def _load_at(at_s, requests):
    """What vLLM's metrics page says by default, counted from the requests' own times."""
    running = waiting = prompt_tokens = 0
    for request in requests:
        queue_s, prefill_s, decode_s = request.timings_s
        scheduled_s = request.end_s - decode_s - prefill_s
        waiting += scheduled_s - queue_s <= at_s < scheduled_s
        running += scheduled_s <= at_s < request.end_s
        prompt_tokens += request.prompt_tokens * (scheduled_s + prefill_s <= at_s)
    return EngineLoad(running, waiting, prompt_tokens=prompt_tokens)


def _a40(folder):
    for run in _rows(folder / "a40-vllm/runs.csv"):
        name, tensor, path = run["run"], round(run["tp"]), folder / "a40-vllm" / run["run"]
        stages, is_small = 2 if name.startswith("P") else 1, "0.5B" in run["model"]
        steps = _rows(path / "steps.csv") if (path / "steps.csv").exists() else []
        requests = [_a40_request(row, steps, tensor, is_small) for row in _rows(path / "requests.csv")]
        ticks = [
            Tick(row["ts"], _a40_cards(row), row["cpu_server_pct"] / 100, _load_at(row["ts"], requests))
            for row in _rows(path / "resources.csv")
        ]
        command = f"vllm serve m --tensor-parallel-size {tensor} --pipeline-parallel-size {stages}"
        yield Recording(f"a40 {name}", command, QWEN_HALF_B if is_small else QWEN_7B, requests, ticks)


def _a40_cards(row):
    indexes = [index for index in range(4) if f"gpu{index}_util" in row]
    return tuple(
        _card(
            "NVIDIA A40",
            696,
            held_bytes := row[f"gpu{index}_mem_mib"] * MIB,
            index,
            memory_total_bytes=46068 * MIB,
            process_bytes={ENGINE_PID: round(held_bytes)} if held_bytes > 100 * MIB else {},
            busy=row[f"gpu{index}_util"] / 100,
            memory_busy=row[f"gpu{index}_memutil"] / 100,
            peers={f"GPU-{other}": "host" for other in indexes if other != index},
        )
        for index in indexes
    )


def _a40_request(row, steps, cards, is_small):
    tokens, end_s = round(row["n_gen"]), row["ts"]
    queue_s, prefill_s, decode_s = timings_s = row["queued_s"], row["prefill_s"], row["decode_s"]
    last = bisect_left(steps, end_s, key=lambda step: step["ts"])
    own = steps[max(last - tokens, 0) : last]  # A running sequence gets a token from each step.
    phases = {("queue",): queue_s, ("prefill",): prefill_s, ("decode",): decode_s}
    phase = _clearly_largest({**phases, (): row["e2e_s"] - sum(timings_s)})
    if phase == ("decode",):
        truth = ("host_overhead", "step_overhead") if is_small else _a40_decode(decode_s, tokens, cards, own)
    elif phase == ("prefill",):  # A shorter prompt costs no more than a decode step.
        truth = ("compute", "prefill_interference") if cards == 1 and row["n_prompt"] > 256 else ()
    else:
        truth = phase and ("overload", "prefill_interference")
    times_s = tuple(step["ts"] for step in own) if len(own) == tokens else ()
    return Request(row["arrival_ts"], end_s, round(row["n_prompt"]), tokens, timings_s, times_s, truth)


def _a40_decode(decode_s, tokens, cards, steps):
    """Tensor parallel cards divide one card's kernels. The rest of a step with no prompt is exchange."""
    step_s, reading_s = decode_s / (tokens - 1), _A40_KERNELS_S / cards
    rest_s = step_s - reading_s - _A40_HOST_S
    plain = [step for step in steps if not step["n_ctx_toks"]]
    if cards == 1 or not plain:
        return _clearly_largest({("saturated",): reading_s, _SHARING if cards == 1 else (): rest_s})
    # On one card, the step log shows each further sequence to add 0.1 ms.
    batch_s = mean(step["n_gen_reqs"] - 1 for step in plain) * 1e-4 / cards
    exchange_s = mean(step["exec_s"] for step in plain) - reading_s - _A40_HOST_S - batch_s
    parts = {("saturated",): reading_s, ("interconnect",): exchange_s, _SHARING: rest_s - exchange_s}
    return _clearly_largest(parts)


def _one_after_another(durations_s, start_s, prompt_tokens, output_tokens, prefill_s, truth):
    ends_s = list(accumulate(durations_s, initial=start_s))[1:]
    return [
        Request(
            end_s - length_s + 1e-3,
            end_s,
            prompt_tokens,
            output_tokens,
            (0, prefill_s, length_s - prefill_s - 2e-3),
            truth=truth,
        )
        for end_s, length_s in zip(ends_s, durations_s, strict=True)
    ]


def _beside_a_neighbour(folder):
    """Only the mean rate was recorded, and no process's share of the GPU's time."""
    for step, name in enumerate(("alone", "a neighbour under MPS", "a time-sliced neighbour"), 1):
        text = (folder / f"rtx4090-dmon/step{step}_gen.txt").read_text("utf-8")
        count, rate = (float(re.search(rf"{key}: ([\d.]+)", text)[1]) for key in ("requests", "Throughput"))
        lines = (folder / f"rtx4090-dmon/dmon_step{step}.txt").read_text("utf-8").splitlines()
        rows = [list(map(float, line.split())) for line in lines if not line.startswith("#")]
        holders = {ENGINE_PID: 18 * 10**9} | ({200: 3 * 10**9} if step > 1 else {})
        truth = ("gpu_contention",) if step > 1 else ("saturated",)
        start_s = 4 if step > 1 else 1  # By then, both processes are at work.
        count = min(int(count), int((len(rows) - start_s) * rate / 256))
        requests = _one_after_another([256 / rate] * count, start_s, 32, 256, 1 / rate, truth)
        ticks = []
        for at_s, (_, busy, memory_busy, *_, clock_mhz, rx_mb_s, tx_mb_s) in enumerate(rows):
            card = replace(
                _card("NVIDIA GeForce RTX 4090", 1008, sum(holders.values()), process_bytes=holders),
                busy=busy / 100,
                memory_busy=memory_busy / 100,
                clock_share=clock_mhz / 3105,
                pcie_rx_bytes_per_s=rx_mb_s * 1e6,
                pcie_tx_bytes_per_s=tx_mb_s * 1e6,
            )
            ticks.append(Tick(at_s, (card,), load=_load_at(at_s, requests)))
        yield Recording(f"4090 {name}", "vllm serve m", LLAMA_8B, requests, ticks)


def _kv_full(folder):
    lines = (folder / "rtx4090-kv-full/requests.jsonl").read_text("utf-8").splitlines()
    rows, requests = list(map(json.loads, lines)), []
    for row in rows:
        queued, scheduled, first, last = (
            row[f"{event}_ts"] - rows[0]["queued_ts"]
            for event in ("queued", "scheduled", "first_token", "last_token")
        )
        timings_s = scheduled - queued, first - scheduled, last - first
        truth = _clearly_largest({("kv_cache_full",): timings_s[0], (): max(timings_s[1:])})
        requests.append(Request(queued, last, row["input_toks"], row["output_toks"], timings_s, truth=truth))
    card = _card("NVIDIA GeForce RTX 4090", 1008, 0.9 * 25_250_627_584, memory_total_bytes=25_250_627_584)
    ticks = []
    for row in _rows(folder / "rtx4090-kv-full/timeseries.csv"):
        gauges = {"running": row["running"], "waiting": row["waiting"]}
        load = replace(_load_at(row["t"], requests), **gauges, kv_used_share=row["kv_cache_pct"] / 100)
        ticks.append(Tick(row["t"], (card,), load=load))
    yield Recording("4090 full KV cache", "vllm serve m --max-num-seqs 256", LLAMA_8B, requests, ticks)


def _long_prompts(folder):
    """Only the client's times were recorded."""
    card = _card("NVIDIA GeForce RTX 5080", 960, 14e9)
    for path in sorted((folder / "rtx5080-vllm-itl").glob("*.json")):
        run, requests = json.loads(path.read_text("utf-8")), []
        columns = (run[key] for key in ("start_times", "ttfts", "itls", "input_lens", "output_lens"))
        for start_s, first_s, gaps_s, prompt_tokens, tokens in zip(*columns, strict=True):
            times_s = tuple(accumulate(gaps_s, initial=start_s + first_s))
            # Alone, a step takes 9.3 ms, of which the bytes need over half. Only a prompt takes 0.1 s.
            stalled_s, reading_s = sum(gap for gap in gaps_s if gap > 0.1), len(gaps_s) * 0.0053
            parts = {("saturated",): reading_s, ("prefill_interference",): stalled_s}
            truth = _clearly_largest(parts | {(): sum(gaps_s) - stalled_s - reading_s})
            truth = truth if sum(gaps_s) >= _CLEAR_LEAD * first_s else ()
            requests.append(Request(start_s, times_s[-1], prompt_tokens, tokens, None, times_s, truth))
        seconds = range(int(requests[0].start_s) - 1, int(max(one.end_s for one in requests)) + 2)
        ticks = [Tick(at_s, (card,)) for at_s in seconds]
        yield Recording(f"5080 {path.stem}", "vllm serve m", QWEN_8B_AWQ, requests, ticks)


def _experts_on_the_cpu(folder):
    """The log has each request's times, each card's means for each phase."""
    log = (folder / "moe-offload-llamacpp/live-offload-run.log").read_text("utf-8")
    runs = re.findall(r"run-\d +wall= *([\d.]+)s +ttft= *(\d+)ms +(prompt_toks|toks)= *(\d+)", log)
    means = re.findall(r"(\w+) GPU(\d) rx_mean=(\d+) .*tx_mean=(\d+) .*sm_mean=([\d.]+)", log)
    for phase, counted in (("decode", "toks"), ("prefill", "prompt_toks")):
        requests, at_s = [], 1
        for wall_s, first_ms, _, tokens in (run for run in runs if run[2] == counted):
            sizes = (16, int(tokens)) if phase == "decode" else (int(tokens), 4)
            truth = ("partial_offload",)
            requests += _one_after_another([float(wall_s)], at_s, *sizes, int(first_ms) / 1e3, truth)
            at_s = requests[-1].end_s
        cards = tuple(
            replace(
                _card("NVIDIA GeForce RTX 3090", 936, 22680 * MIB, index, memory_total_bytes=24576 * MIB),
                busy=float(busy) / 100,
                pcie_rx_bytes_per_s=int(rx_mb_s) * 1e6,
                pcie_tx_bytes_per_s=int(tx_mb_s) * 1e6,
            )
            for of_phase, index, rx_mb_s, tx_mb_s, busy in means
            if of_phase == phase
        )
        cores = 0.379 * 24  # The host's share of busy time, of at least as many cores as it has threads.
        ticks = [Tick(second, cards, cores) for second in range(int(at_s) + 2)]
        command = r"llama-server -m m -np 1 -t 24 -ngl 99 -ts 1,1 -ot blk\.[0-9]+\.ffn_.*_exps\.weight=CPU"
        yield Recording(f"2 x 3090 experts on the CPU, {phase}", command, DEEPSEEK_FLASH, requests, ticks)


def _mi300x(folder):
    """No bottleneck is stated, so it shows only that nothing alarming is said."""
    (path,) = (folder / "mi300x-vllm").glob("*_bs1_*.json")
    latencies_s = json.loads(path.read_text("utf-8"))["latencies"]
    requests = _one_after_another(latencies_s, 1, 128, 128, latencies_s[0] / 128, ())
    card = _card("AMD Instinct MI300X", 5300, 172_285_935_616, busy=0.89)
    ticks = [Tick(second, (card,), load=_load_at(second, requests)) for second in range(10)]
    yield Recording("MI300X alone", "vllm serve m", LLAMA_8B, requests, ticks)
