"""Replays runs that were recorded on real GPUs, and scores the verdicts. See docs/figures.md."""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks.gpu_replay import player, predictions, sources

_LEAST_RIGHT, _MOST_WRONG, _MOST_ERROR = 0.9, 0.02, 0.15


def score(recording, count, seed):
    """Prints a row, and returns how many verdicts were right, unknown and wrong."""
    indexes = range(len(recording.requests))
    wanted = set(random.Random(seed).sample(indexes, min(count, len(indexes))))
    marks, causes, attained = Counter(), Counter(), None
    for request, assessment in player.play(recording, wanted):
        cause = assessment.diagnosis.cause
        causes[cause] += 1
        attained = next(iter(assessment.runs.values())).baseline.attained_share
        if request.truth:
            marks["right" if cause in request.truth else "unknown" if cause == "unknown" else "wrong"] += 1
    said = ", ".join(f"{cause} {number}" for cause, number in causes.most_common())
    said += f"; learnt that the card attains {attained:.0%}" if attained else ""
    print(f"{_row(recording.name, marks)}  {said}", flush=True)
    return marks


def _row(title, marks):
    return f"{title:<40}{marks.total():>6}{marks['right']:>7}{marks['unknown']:>9}{marks['wrong']:>7}"


def check_predictions(recordings):
    errors = predictions.errors(recordings)
    print("\nMedian error of the other runs' steps, as predicted from")
    for name, own in errors.items():
        print(f"{name:<40}{median(own):>6.1%}{'' if median(own) < _MOST_ERROR else '  MISSED'}")
    print(f"{'all pairs':<40}{median(error for own in errors.values() for error in own):>6.1%}")
    return max(map(median, errors.values())) < _MOST_ERROR


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds a40-vllm and the other sources")
    parser.add_argument("names", nargs="*", help="only the runs whose name holds one of these")
    parser.add_argument("--requests", type=int, default=40, help="judged in each run; default 40")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    try:
        recordings = list(sources.read_all(arguments.folder))
    except FileNotFoundError as missing:
        return f"{missing.filename} does not exist"
    chosen = [one for one in recordings if any(name in one.name for name in arguments.names or [""])]
    if not chosen:
        return f"no run has such a name. They are: {', '.join(one.name for one in recordings)}"

    print(
        f"{'Requests whose truth is known':<40}{'all':>6}{'right':>7}{'unknown':>9}{'wrong':>7}  all verdicts"
    )
    marks = sum((score(one, arguments.requests, arguments.seed) for one in chosen), Counter())
    right, wrong = (marks[mark] / max(marks.total(), 1) for mark in ("right", "wrong"))
    met = right >= _LEAST_RIGHT and wrong < _MOST_WRONG
    print(f"{_row('all', marks)}  {right:.1%} right, {wrong:.1%} wrong{'' if met else ': MISSED'}")
    return int(not (check_predictions(recordings) and met))


if __name__ == "__main__":
    sys.exit(main())
