"""Records what a release offers, and files that it writes: python -m tests.released.record COMMIT

The tests hold every later commit to each recording in this folder. Never edit or renew a recording to
make them pass.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.released import offers
from tests.released.release import Release
from tests.support.canned_engine import CannedEngine
from tests.support.otlp_sink import OtlpSink


def record_files(release, recording):
    with OtlpSink() as sink:
        offers.run_app(release, sink)
    shutil.copy(release.home / "journal.jsonl", recording)

    with CannedEngine() as engine:
        offers.as_ollama(engine)
        offers.bench(release, engine)
    derived = shutil.ignore_patterns("*.html", "*.csv")
    shutil.copytree(release.home / "bench-results", recording / "bench", ignore=derived)
    shutil.rmtree(release.home / "bench-results")

    release.command("calibrate", "--force")
    (calibration,) = release.home.glob("cache/meshtrace/calibration-*.json")
    shutil.copy(calibration, recording)
    with release.monitor() as monitor:
        (recording / "readings.json").write_text(json.dumps(offers.readings(monitor), indent=1) + "\n")
    shutil.rmtree(release.home / "cache")


def record_offers(release, recording):
    (recording / "offers").mkdir()
    for area in offers.AREAS:
        lines = {line for line in area(release, recording) if not line.endswith(": null")}
        implied = {line.rpartition(": ")[0] for line in lines}
        text = "".join(f"{line}\n" for line in sorted(lines - implied))
        (recording / "offers" / f"{area.__name__}.txt").write_text(text)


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
