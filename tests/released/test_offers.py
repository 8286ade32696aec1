import re
import tarfile

import pytest

from tests.released import offers
from tests.released.offers import no_longer_offered
from tests.released.release import RECORDINGS, Release
from tests.released.removals import REMOVALS
from tests.support.traced import ROOT

RECORDED = [
    (folder, area) for folder in RECORDINGS for area in offers.AREAS if offers.file_of(area, folder).exists()
]


@pytest.mark.timeout(300)  # Some start several interpreters.
@pytest.mark.parametrize(("recording", "area"), RECORDED, ids=lambda one: getattr(one, "name", None))
def test_all_that_a_release_offered_is_still_offered(recording, area, tmp_path):
    assert no_longer_offered(Release(ROOT, tmp_path), area, recording) == []


@pytest.mark.parametrize("removal", REMOVALS, ids=lambda removal: removal.upgrade_step)
def test_each_removal_was_once_offered_and_has_its_upgrade_step(removal):
    steps = re.findall(
        r"### When you upgrade\n(.*?)(?=\n#|\Z)", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL
    )
    assert removal.upgrade_step in " ".join(" ".join(steps).split())
    lines = (
        line for folder, area in RECORDED for line in offers.file_of(area, folder).read_text().splitlines()
    )
    assert any(re.fullmatch(removal.lines, line) for line in lines)


def test_no_recording_holds_a_path_of_the_machine_that_made_it():
    contents = {
        path: path.read_bytes() for folder in RECORDINGS for path in folder.rglob("*") if path.is_file()
    }
    for path in [path for path in contents if path.suffix == ".gz"]:
        with tarfile.open(path) as archive:
            contents[path] = b"".join(archive.extractfile(one).read() for one in archive if one.isfile())
    local = re.compile(rb"""[\s"'=:]/(tmp|home|root|work|Users)/|site-packages""")
    assert [path for path, data in contents.items() if local.search(data)] == []


def test_a_removed_function_or_argument_is_missed_and_an_added_one_is_not(tmp_path):
    copy = Release.copy_of_today(tmp_path)
    with (copy.tree / "meshtrace" / "__init__.py").open("a") as source:
        source.write("del useful\ndef reject(): ...\ndef flush(timeout=5.0, added=None): ...\n")
    assert no_longer_offered(copy, offers.api, RECORDINGS[0]) == [
        "meshtrace.useful",
        "reject takes reason in position 1",
        "reject takes reason=''",
        "useful requires ()",
    ]
