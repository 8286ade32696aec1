"""Checks the cost model and the GPU verdicts against published runs. See meshtrace/performance/README.md."""

import argparse
import statistics
import sys
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.gpu_data import fitting, predictions, runs, verdicts
from benchmarks.gpu_data.predictions import changes, unmeasured


def error(cases):
    """The median error in tokens/s."""
    return statistics.median(abs(step_s / estimate.expected - 1) for _, estimate, step_s in cases)


def report(title, cases, target=None):
    """Prints a row, and returns whether it meets its target."""
    if not (cases := list(cases)):
        print(f"{title:<44} no cases")
        return True
    by_source = defaultdict(list)
    for case in cases:
        by_source[case[0]].append(case)
    in_range = statistics.mean(estimate.low <= step_s <= estimate.high for _, estimate, step_s in cases)
    met = target is None or error(cases) <= target
    each = ", ".join(f"{source.split('/')[0]} {error(own):.0%}" for source, own in by_source.items())
    goal = f"{target:.0%}{'' if met else ' MISSED'}" if target else ""
    print(f"{title:<44}{len(cases):>6}{error(cases):>8.1%}{in_range:>10.0%}  {goal:<11}{each}")
    return met


def check(folder):
    resident, batched = runs.read(folder, "resident"), runs.read(folder, "batched")
    capped, offloaded = runs.read(folder, "power_cap"), runs.read(folder, "offload")
    stock = [run for run in resident + batched if run.is_stock]
    print(f"Fitted to every source: {fitting.fit(stock)}")
    constants = {}
    for source in dict.fromkeys(run.source for run in resident + batched + capped + offloaded):
        constants[source] = fitting.fit([run for run in stock if run.source != source])

    alone = [run for run in stock if run.step.batch == 1]
    primary = [run for run in alone if run.is_primary]
    eager = [run for run in resident if not run.is_stock]
    swept = [run for run in offloaded if run.row["variant"] == "sweep" and run.device.hbm_bytes_per_s]
    same_card = {
        "weight format": list(changes(primary, constants, "quant")),
        "model": list(changes(primary, constants, "model")),
        "context": list(changes(alone, constants, "context")),
        "batch": list(changes(stock, constants, "batch")),
    }
    print(f"\n{'Each source predicted by the others':<44}{'cases':>6}{'error':>8}{'in range':>10}  target")
    met = [
        report("plan, one sequence", unmeasured(primary, constants), 0.15),
        report("  every context length", unmeasured(alone, constants)),
        report("  with no layer count", unmeasured(primary, constants, only_bytes=True)),
        report("  batches", unmeasured([run for run in batched if run.is_primary], constants)),
        report("  transformers", unmeasured(eager, constants)),
        report("another model on a card that was learnt", predictions.after_learning(primary, constants)),
        report("  the same, without learning", predictions.after_learning(primary, constants, learn=False)),
        report("a change on the same card", (case for cases in same_card.values() for case in cases), 0.1),
        *(report(f"  of the {name}", cases) for name, cases in same_card.items()),
        report("another card", changes(primary, constants, "gpu"), 0.2),
        report("another number of cards", changes(primary, constants, "gpu_count")),
        report("another weight format in transformers", changes(eager, constants, "quant")),
        report("another power cap", changes(capped, constants, "sm_mhz", predictions.at_its_clock)),
        report(
            "more or fewer experts on the CPU", changes(swept, constants, "offload", predictions.as_offloaded)
        ),
    ]
    return [*met, *check_verdicts(folder, primary, [run for run in batched if run.is_primary])]


def tally(title, diagnoses, cause=None, most=None):
    """Prints a row, and returns whether `cause` is the verdict in under `most` of the cases."""
    counts = Counter(diagnosis.cause for diagnosis in diagnoses)
    shares = {name: count / counts.total() for name, count in counts.most_common()}
    met = cause is None or shares.get(cause, 0) < most
    goal = f"  ({cause} under {most:.0%}{'' if met else ': MISSED'})" if cause else ""
    each = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
    print(f"{title:<44}{counts.total():>6}  {each}{goal}")
    return met


def check_verdicts(folder, alone, batched):
    def judged(some, **options):
        return [verdicts.judge(run, busy, **options) for run in some for busy in (0.85, 0.93, 1)]

    def as_published(name):
        return [verdicts.judge(run) for run in runs.read(folder, name) if run.device.hbm_bytes_per_s]

    print("\nThrough the real diagnosis, with the constants that meshtrace ships")
    report("what-if, another weight format", verdicts.what_if(predictions.pairs(alone, "quant")))
    report("what-if, another card", verdicts.what_if(predictions.pairs(alone, "gpu")))
    print("\nVerdicts, with the GPU 85, 93 and 100% busy where the source does not say")
    return [
        tally("one sequence", judged(alone), "inefficient_kernels", 0.05),
        tally("  given only the weight bytes", judged(alone, only_bytes=True), "inefficient_kernels", 0.05),
        tally("batches", judged(batched), "unknown", 0.1),
        tally("with the driver's utilisation", as_published("utilisation")),
        tally("under power caps", as_published("power_cap")),
        tally("partly on the CPU", as_published("offload")),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds resident.csv and the other files")
    folder = parser.parse_args().folder
    try:
        return int(not all(check(folder)))
    except FileNotFoundError as missing:
        return f"{missing.filename} does not exist"


if __name__ == "__main__":
    sys.exit(main())
