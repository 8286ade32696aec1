"""What tracing costs, as ratios within one run. It needs an idle machine."""

import argparse

from benchmarks.overhead import peers, small

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=8)
parser.add_argument(
    "--only", choices=("peers", "markers", "idle", "exit", "import", "engine"), action="append"
)
arguments = parser.parse_args()
parts = {
    "peers": lambda: peers.compare(arguments.rounds),
    "markers": small.markers,
    "idle": small.idle,
    "exit": small.exiting,
    "import": small.importing,
    "engine": small.real_engine,
}
results = [result for name in arguments.only or parts for result in parts[name]()]
print("\n| Measure | Result | Target | |\n|---|---|---|---|")
for measure, result, target in results:
    mark = "lost in noise" if result <= 0 else "met" if result <= target else "missed"
    print(f"| {measure} | {result:.2f} | ≤ {target} | {mark} |")
