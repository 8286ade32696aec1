"""A report on a million requests, beside `json.loads` over the same lines."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.journals import dram, on_a_cpu, request

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--requests", type=int, default=1_000_000)
count, draw = parser.parse_args().requests, random.Random(1)

with tempfile.TemporaryDirectory() as folder:
    journal, page = Path(folder, "journal"), Path(folder, "page.html")
    shapes = []
    for _ in range(2000):
        wait, tool, prompt, end = (sum(draw.lognormvariate(0, 0.6) for _ in range(n)) for n in (1, 1, 1, 3))
        steps = (
            ("admission", 0, wait),
            ("tool:rates", wait, tool := wait + tool),
            ("prefill", tool, prompt := tool + prompt),
        )
        shapes.append(
            json.dumps(
                request(
                    *steps, ("decode", prompt, prompt + end), run=on_a_cpu(9e11), readings=dram(6e10, 8e10)
                )
            )
        )
    with journal.open("w") as lines:
        for number in range(count):
            stamp = f"T{number * 24 // count:02}:{number * 1440 // count % 60:02}:00"
            lines.write(shapes[number % len(shapes)].replace("T12:00:00", stamp) + "\n")

    started = time.perf_counter()
    with journal.open() as lines:
        for line in lines:
            json.loads(line)
    loads_s = time.perf_counter() - started
    subprocess.run(
        [sys.executable, "-m", "meshtrace", "report", journal, "--html", page],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    report_s = time.perf_counter() - started - loads_s
    print(
        f"{count:,} requests, {journal.stat().st_size / 1e9:.1f} GB: {report_s:.0f} s against {loads_s:.0f} s"
    )
    print(f"Time over json.loads: {report_s / loads_s:.2f} (target 3)")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3:.0f} MB (target 300)")
    print(f"The page: {page.stat().st_size / 1e3:.0f} kB (target 5,000)")
