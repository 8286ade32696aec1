"""Files that a release wrote open whole."""

import hashlib
import json
import platform
import shutil
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import pytest

from tests.released import offers
from tests.released.release import RECORDINGS, Release
from tests.support.traced import ROOT, read_journal


def recorded(pattern):
    """Not every release wrote every kind of file."""
    return [path for folder in RECORDINGS for path in folder.glob(pattern)]


@pytest.fixture(params=RECORDINGS, ids=lambda folder: folder.name)
def recording(request):
    return request.param


@pytest.fixture
def today(tmp_path):
    return Release(ROOT, tmp_path)


@pytest.mark.parametrize("name", ["journal.jsonl", "bench/journal.jsonl"])
def test_a_journal_gives_every_request_with_its_outcome_and_its_phases(today, recording, name):
    written = defaultdict(list)
    for entry in read_journal(recording / name):
        written[entry["name"]].append(entry)
    report = today.json("report", recording / name, "--html", "report.html")
    assert report["skipped"]["count"] == 0
    assert {agent["name"] for agent in report["agents"]} == written.keys()
    for agent in report["agents"]:
        entries = written[agent["name"]]
        outcomes = {outcome: one["count"] for outcome, one in agent["outcomes"].items()}
        assert outcomes == Counter(entry["outcome"] for entry in entries)
        phases_s = sum((Counter(entry["phases_s"]) for entry in entries), Counter())
        read_s = {one["phase"]: one["mean_s"] * len(entries) for one in agent["phases"]}
        assert read_s == pytest.approx(phases_s, abs=1e-6)


def test_a_request_of_a_journal_is_drawn_with_its_spans(today, recording):
    entry = next(one for one in read_journal(recording / "journal.jsonl") if one["name"] == "markers")
    drawn = today.command("report", recording / "journal.jsonl", "--trace-id", entry["trace_id"], COLUMNS=200)
    assert [span["name"] for span in entry["spans"] if span["name"][:12] not in drawn] == []


def test_bench_goes_on_from_stored_results(today, recording, engine):
    folder = shutil.copytree(recording / "bench", today.home / "bench-results")
    (stored,) = json.loads((folder / "results.json").read_text())["runs"]
    offers.as_ollama(engine)
    results = offers.bench(today, engine, "--resume", "--repeat", 2)
    kept, added = results["runs"]
    assert kept.items() >= stored.items() and added["repeat"] == 2
    assert [(cell["runs"], cell["attempted"]) for cell in results["cells"]] == [(2, 8)]
    assert (folder / "journal.jsonl").read_text().startswith((recording / "bench/journal.jsonl").read_text())


def released_name_of_this_machine():
    """A calibration is stored under it, so any other name would lose every stored calibration."""

    def read(path):
        return Path(path).read_text() if Path(path).exists() else ""

    rows = (line.partition(":") for line in read("/proc/cpuinfo").splitlines())
    cpu = {value.strip(): 0 for key, _, value in rows if key.strip() in ("model name", "cpu family", "model")}
    parts = (
        platform.machine(),
        "/".join(cpu) or platform.node(),
        read("/sys/class/dmi/id/product_name").strip(),
    )
    sizes = f"{psutil.cpu_count()} CPUs", f"{round(psutil.virtual_memory().total / 2**30)} GiB"
    return ", ".join(filter(None, (*parts, *sizes)))


def place_in_the_cache(today, source, **changes):
    def file_name(machine):
        return f"{source.name.partition('-')[0]}-{hashlib.sha256(machine.encode()).hexdigest()[:12]}.json"

    (calibration,) = source.parent.glob("calibration-*.json")
    assert source.name == file_name(json.loads(calibration.read_text())["machine"])
    stored, path = (
        json.loads(source.read_text()),
        today.home / "cache/meshtrace" / file_name(released_name_of_this_machine()),
    )
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(stored | changes))
    return stored


def test_a_calibration_is_found_and_used(today, recording):
    (source,) = recording.glob("calibration-*.json")
    stored = place_in_the_cache(today, source, machine=released_name_of_this_machine())
    bandwidth = today.json("plan", "7.55GB", "--device", "cpu")["device"]["bandwidth"]
    assert (bandwidth["value"], bandwidth["basis"]) == (stored["dram_bytes_per_s"], "measured")


@pytest.mark.parametrize("source", recorded("baselines-*.json"), ids=lambda path: path.parent.name)
def test_a_model_s_first_call_is_judged_by_its_stored_baseline(today, source):
    (stored,) = place_in_the_cache(today, source)["models"]
    today.program("own_model", 1)
    (entry,) = read_journal(today.home / "own_model.jsonl")
    assert entry["models"][0]["baseline"]["step"]["calls"] == len(stored["steps"]["points"])


@pytest.mark.parametrize("archive", recorded("stack.tar.gz"), ids=lambda path: path.parent.name)
def test_stack_renews_a_released_folder_and_keeps_the_edits_in_it(today, archive, tmp_path_factory):
    subprocess.run(["tar", "-xzf", archive], cwd=today.home, check=True)
    (today.home / "monitoring/alertmanager.yaml").write_text("edited")
    renewed, fresh = (
        offers.write_stack(today, status=1),
        offers.write_stack(Release(ROOT, tmp_path_factory.mktemp("fresh"))),
    )
    names = [
        path.relative_to(fresh) for path in fresh.rglob("[!.]*") if path.is_file() and path.suffix != ".whl"
    ]
    differing = [name for name in names if (renewed / name).read_bytes() != (fresh / name).read_bytes()]
    assert [(renewed / name).read_text() for name in differing] == ["edited"]
