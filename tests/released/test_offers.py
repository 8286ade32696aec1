import shutil

import pytest

from tests.released import offers
from tests.released.release import RECORDINGS, Release
from tests.support.traced import ROOT

# For each area, a public name to take away, and a line that is then missed.
REMOVALS = {
    offers.api: ("MESHTRACE_BUNDLE", "init checks MESHTRACE_BUNDLE"),
    offers.flags: ("--trace-id", "report --trace-id takes one value"),
    offers.telemetry: ("meshtrace.paused_s", "span attribute meshtrace.paused_s: number"),
    offers.json_output: ("slowest_5_percent", "report.agents[].slowest_5_percent"),
    offers.monitor: ("pcie_tx_bytes_per_s", "readings.samples[].gpus[].pcie_tx_bytes_per_s: number"),
}
each_area = pytest.mark.parametrize("area", offers.AREAS, ids=lambda area: area.__name__)
pytestmark = pytest.mark.timeout(300)  # Each starts several interpreters.


def no_longer_offered(release, area, recording):
    recorded = (recording / "offers" / f"{area.__name__}.txt").read_text().splitlines()
    return offers.missing(recorded, area(release, recording))


@pytest.fixture
def copy(tmp_path):
    tree = tmp_path / "copy"
    shutil.copytree(ROOT / "meshtrace", tree / "meshtrace")
    shutil.copy(ROOT / "pyproject.toml", tree)
    return Release(tree, tmp_path)


@each_area
@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda folder: folder.name)
def test_all_that_a_release_offered_is_still_offered(recording, area, tmp_path):
    assert no_longer_offered(Release(ROOT, tmp_path), area, recording) == []


@each_area
def test_a_renamed_name_is_missed(area, copy):
    name, line = REMOVALS[area]
    for source in copy.tree.rglob("*.py"):
        if name in (text := source.read_text()):
            source.write_text(text.replace(name, f"{name}_"))
    assert line in no_longer_offered(copy, area, RECORDINGS[0])


def test_a_removed_function_or_argument_is_missed_and_an_added_one_is_not(copy):
    with (copy.tree / "meshtrace" / "__init__.py").open("a") as source:
        source.write("del useful\ndef reject(): ...\ndef flush(timeout=5.0, added=None): ...\n")
    assert no_longer_offered(copy, offers.api, RECORDINGS[0]) == [
        "meshtrace.useful",
        "reject takes reason in position 1",
        "reject takes reason=''",
        "useful requires ()",
    ]
