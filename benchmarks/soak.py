"""A million requests, a thousand at a time: is memory flat, and is each counted? Then cost by span count."""

import argparse
import asyncio
import math
import random
import sys
import time

import psutil

import meshtrace
from tests.support.analysers import analyser_cpu_s, own_analyser
from tests.support.scrapes import scrape

_AT_ONCE = 1000
_STAGES = 10


@meshtrace.request
async def answer(number):
    async with meshtrace.tool(f"tool {number}"):  # Each name is new.
        await asyncio.sleep(0.25)
    with meshtrace.model_call(f"model {number}") as call:
        call.token()
        call.token()


async def serve(numbers):
    async def caller():
        for number in numbers:
            await answer(number)

    await asyncio.gather(*(caller() for _ in range(_AT_ONCE)))


def soak(total):
    print("| Requests made | Counted | With a verdict | App, MB | Analyser, MB |\n|---|---|---|---|---|")
    sizes, step = [], total // _STAGES
    for made in range(step, total + 1, step):
        asyncio.run(serve(iter(range(made - step, made))))
        meshtrace.flush(120)
        page = scrape()
        counted, judged = (
            page.value(f"meshtrace_{name}_total") for name in ("requests", "bottleneck_requests")
        )
        app_mb, analyser_mb = (one.memory_info().rss / 1e6 for one in (psutil.Process(), own_analyser()))
        sizes.append(app_mb + analyser_mb)
        print(f"| {made:,} | {counted:,.0f} | {judged:,.0f} | {app_mb:.0f} | {analyser_mb:.0f} |", flush=True)
    return counted == made and sizes[-1] <= 1.05 * max(sizes[: _STAGES // 2])


async def crowded(spans):
    async def tool(turns):
        async with meshtrace.tool("look_up"):
            for _ in range(turns):
                await asyncio.sleep(0)

    turns = random.Random(1)
    async with meshtrace.request("crowded"):
        await asyncio.gather(*(tool(turns.randrange(4)) for _ in range(spans)))


def scaling():
    print("\n| Overlapping spans in a request | CPU, ms | Over n log n, ns |\n|---|---|---|")
    for spans in (100, 1000, 10_000):
        costs_s = []
        for _ in range(5):
            started = time.process_time() + analyser_cpu_s()
            asyncio.run(crowded(spans))
            meshtrace.flush(60)
            costs_s.append(time.process_time() + analyser_cpu_s() - started)
        print(
            f"| {spans:,} | {min(costs_s) * 1e3:.1f} | {min(costs_s) / spans / math.log2(spans) * 1e9:.0f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    meshtrace.init(console=False)
    held = soak(parser.parse_args().requests)
    scaling()
    sys.exit(not held)
