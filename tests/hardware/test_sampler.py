"""The sampler's timing, on the test's clock."""

from meshtrace.hardware.sampler import HUNG_AFTER_S, RETRY_AFTER_S, Sampler
from meshtrace.hardware.source import DownError, Source


class Scripted(Source):
    name = "scripted"

    def __init__(self, read):
        self.read = read


def test_a_source_that_is_down_is_left_alone_and_then_tried_again():
    now_s, reads = [100.0], []

    def read():
        reads.append(now_s[0])
        if len(reads) == 1:
            raise DownError("the driver is gone")
        return {"cpu_busy_s": 2}

    sampler = Sampler([Scripted(read)], 1, lambda: now_s[0])
    seen = []
    for step_s in (0, RETRY_AFTER_S - 1, 1):
        now_s[0] += step_s
        seen.append((sampler.sample().cpu_busy_s, sampler.health[0].up))
    assert seen == [(None, False), (None, False), (2, True)]
    assert len(reads) == 2


def test_a_source_hangs_only_once_its_call_has_lasted_too_long():
    now_s, problems = [100.0], []

    def read():
        for step_s in (HUNG_AFTER_S, 1):
            now_s[0] += step_s
            sampler.check_for_hang()
            problems.append(sampler.health[0].problem)
        return {}

    sampler = Sampler([Scripted(read)], 1, lambda: now_s[0])
    sampler.sample()
    assert problems == ["", "it hangs"]
