import pytest

from tests.released import offers
from tests.released.offers import no_longer_offered
from tests.released.release import RECORDINGS, Release
from tests.support.traced import ROOT


@pytest.mark.timeout(300)  # Some start several interpreters.
@pytest.mark.parametrize("area", offers.AREAS, ids=lambda area: area.__name__)
@pytest.mark.parametrize("recording", RECORDINGS, ids=lambda folder: folder.name)
def test_all_that_a_release_offered_is_still_offered(recording, area, tmp_path):
    assert no_longer_offered(Release(ROOT, tmp_path), area, recording) == []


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
