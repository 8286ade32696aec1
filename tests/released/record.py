"""Records what a release offers, and files that it writes: python -m tests.released.record COMMIT

The tests hold every later commit to each recording in this folder. Never edit or renew a recording to
make them pass: what is taken away on purpose goes in removals.py, with its upgrade step.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.released import offers
from tests.released.release import Release
from tests.support.canned_engine import CannedEngine
from tests.support.otlp_sink import OtlpSink


def record_files(release, recording):
    with OtlpSink() as sink:
        offers.run_app(release, sink, "gpu", MESHTRACE_ANALYSIS="thread")
    shutil.copy(release.home / "journal.jsonl", recording)

    with CannedEngine() as engine:
        offers.as_ollama(engine)
        offers.bench(release, engine)
    derived = shutil.ignore_patterns("*.html", "*.csv")
    shutil.copytree(release.home / "bench-results", recording / "bench", ignore=derived)
    shutil.rmtree(release.home / "bench-results")

    shutil.rmtree(release.home / "cache")
    release.program("own_model", 12)
    release.command("calibrate", "--force")
    for kind in ("calibration", "baselines"):
        (stored,) = release.home.glob(f"cache/meshtrace/{kind}-*.json")
        shutil.copy(stored, recording)
    with release.monitor() as monitor:
        (recording / "readings.json").write_text(json.dumps(offers.readings(monitor), indent=1) + "\n")
    shutil.rmtree(release.home / "cache")

    folder = offers.write_stack(release)
    shutil.rmtree(folder / "image")  # The release itself, as a wheel.
    with tarfile.open(recording / "stack.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)


def record_offers(release, recording):
    """A line that one of three runs lacks came of that run's timing."""
    (recording / "offers").mkdir()
    for area in offers.AREAS:
        runs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as home:
                runs.append(area(Release(release.tree, Path(home)), recording))
        lines = {line for line in set.intersection(*runs) if not line.endswith(": null")}
        implied = {line.rpartition(": ")[0] for line in lines}
        offers.file_of(area, recording).write_text("".join(f"{line}\n" for line in sorted(lines - implied)))


def main(commit):
    for name in tuple(os.environ):
        if name.startswith(("OTEL_", "MESHTRACE_")):
            del os.environ[name]
    recording = Path(__file__).absolute().with_name(commit)
    recording.mkdir()
    with tempfile.TemporaryDirectory() as home:
        release = Release.of_commit(commit, Path(home))
        record_files(release, recording)
        record_offers(release, recording)


if __name__ == "__main__":
    main(*sys.argv[1:])
