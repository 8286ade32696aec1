"""Checks meshtrace's readings and verdicts on a real, otherwise idle NVIDIA GPU. It needs no network.

It takes about three minutes, and writes the raw readings to gpu-readings.json: please send that file in.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

import meshtrace
from meshtrace.errors import InputError
from meshtrace.hardware.gpu.nvidia import NvidiaSource
from meshtrace.hardware.sampler import Sampler
from meshtrace.plan import cards

_WIDTH, _LAYERS = 8192, 16
_LAYER_BYTES = _WIDTH * _WIDTH * 2
# It works until its input closes, so it cannot outlive the check.
_NEIGHBOUR = """
import select, sys, torch
matrix = torch.zeros(4096, 4096, dtype=torch.float16, device="cuda")
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    for _ in range(20):
        matrix @ matrix
    torch.cuda.synchronize()
"""


class Check:
    def __init__(self):
        self.uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        self.results, self.readings = [], {}
        self.weights = [
            torch.randn(_WIDTH, _WIDTH, dtype=torch.float16, device="cuda") for _ in range(_LAYERS)
        ]
        self.vector = torch.zeros(_WIDTH, dtype=torch.float16, device="cuda")
        self.pinned = torch.zeros(_WIDTH, _WIDTH, dtype=torch.float16).pin_memory()

    def resident_step(self):
        for layer in self.weights:
            torch.mv(layer, self.vector)

    def streamed_step(self):
        for layer in self.weights:
            torch.mv(layer.copy_(self.pinned, non_blocking=True), self.vector)

    def copy_step(self):
        for source, target in zip(self.weights[::2], self.weights[1::2], strict=True):
            target.copy_(source)

    def chatty_step(self):
        self.resident_step()
        for _ in range(5000):
            self.vector.add_(0)[0].item()

    def note(self, name, passed, detail):
        self.results.append({"check": name, "passed": passed, "detail": detail})
        print({True: "pass", False: "FAIL", None: "n/a "}[passed], f"{name}: {detail}", flush=True)

    def sampled(self, name, step, duration_s):
        sampler = Sampler([NvidiaSource()], 0.25)
        sampler.stay_eager(duration_s + 5)
        sampler.start()
        settled_ns = time.monotonic_ns() + 10**9
        steps_per_s = repeat(step, duration_s)
        samples = sampler.history.covering(settled_ns, time.monotonic_ns())[1:]
        sampler.stop(2)
        gpus = [gpu for sample in samples for gpu in sample.gpus if gpu.uuid == self.uuid]
        self.readings[name] = {"steps_per_s": steps_per_s, "samples": [asdict(gpu) for gpu in gpus]}
        return steps_per_s, gpus

    def peak(self, specified):
        _, (gpu, *_) = self.sampled("idle", lambda: time.sleep(0.1), 3)
        with contextlib.suppress(InputError):
            specified = specified or cards.CARDS[cards.find(gpu.name)][1]
        computed = (gpu.peak_bytes_per_s or 0) / 1e9
        passed = specified and abs(computed / specified - 1) <= 0.03
        self.note("peak", passed, f"{gpu.name}: {computed:.0f} GB/s against {specified or 'no --peak given'}")

    def rate(self, name, step, figure, tolerance):
        steps_per_s, gpus = self.sampled(name, step, 10)
        known = [value for gpu in gpus if (value := getattr(gpu, figure)) is not None]
        if not known:
            self.note(name, None, "this GPU does not measure it")
            return
        moved, reported = steps_per_s * _LAYERS * _LAYER_BYTES, statistics.mean(known)
        self.note(
            name,
            abs(reported / moved - 1) <= tolerance,
            f"{reported / 1e9:.1f} GB/s reported, {moved / 1e9:.1f} moved",
        )

    def verdict(self, name, step, domain, cause):
        with (
            meshtrace.request(name) as request,
            meshtrace.model_call("random", _LAYERS * _LAYER_BYTES, self.uuid) as call,
        ):
            repeat(step, 6, call.token)
        found = request.diagnosis
        self.readings[name] = asdict(found)
        passed = found.cause == cause and domain in (None, found.domain)
        self.note(name, passed, f"{found.summary}: {found.detail}")

    def beside_a_neighbour(self):
        command = [sys.executable, "-c", _NEIGHBOUR]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
            if not neighbour.stdout.readline():
                self.note("a neighbour", None, "a second process cannot use this GPU")
                return
            self.sampled("a neighbour's readings", self.resident_step, 5)
            self.verdict("a neighbour", self.resident_step, None, "gpu_contention")

    def fork(self):
        if not (child := os.fork()):
            with meshtrace.request() as request:
                time.sleep(0.6)
            import prometheus_client

            os._exit(not (request.diagnosis and self.uuid.encode() in prometheus_client.generate_latest()))
        self.note("fork", os.waitpid(child, 0)[1] == 0, "a child reads the GPU")

    def slowdown(self):
        rates = {False: [], True: []}
        for traced in [False, True, True, False] * 3:
            meshtrace.init(console=False) if traced else meshtrace.shutdown()
            with meshtrace.request():
                rates[traced].append(repeat(self.resident_step, 4))
        loss = 1 - statistics.median(rates[True]) / statistics.median(rates[False])
        self.note("slowdown", loss < 0.01, f"sampling slows a decode loop by {loss:.2%}")


def repeat(step, duration_s, after_each=int):
    started, steps = time.monotonic(), 0
    while time.monotonic() - started < duration_s or steps < 8:
        step()
        torch.cuda.synchronize()
        after_each()
        steps += 1
    return steps / (time.monotonic() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak", type=float, help="the card's memory bandwidth by its data sheet, in GB/s")
    parser.add_argument("--output", type=Path, default=Path("gpu-readings.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        return "gpu-check needs an NVIDIA GPU that torch can use"
    check = Check()
    try:
        check.peak(arguments.peak)
        check.rate("HBM, device copy", check.copy_step, "hbm_bytes_per_s", 0.1)
        check.rate("HBM, matrix-vector product", check.resident_step, "hbm_bytes_per_s", 0.1)
        check.rate("PCIe, pinned copy", check.streamed_step, "pcie_rx_bytes_per_s", 0.15)
        meshtrace.init(console=False)
        check.verdict("resident decode", check.resident_step, "hbm", "saturated")
        check.verdict("weights copied in", check.streamed_step, "pcie", "weights_not_resident")
        check.verdict("tiny kernels", check.chatty_step, "none", "host_overhead")
        check.verdict("an idle GPU", lambda: time.sleep(0.05), "unknown", "unknown")
        check.beside_a_neighbour()
        check.fork()
        check.slowdown()
    finally:
        found = {
            "schema": 1,
            "torch": torch.__version__,
            "results": check.results,
            "readings": check.readings,
        }
        arguments.output.write_text(json.dumps(found, indent=1))
    return int(any(result["passed"] is False for result in check.results))


if __name__ == "__main__":
    sys.exit(main())
