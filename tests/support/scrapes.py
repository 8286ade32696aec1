import time

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families

from tests.support.real_engines import http


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def matching(self, name, **labels):
        return [one for one in self.samples if one.name == name and labels.items() <= one.labels.items()]

    def value(self, name, **labels):
        """The sum over the series that match, or None where there is none."""
        found = self.matching(name, **labels)
        return sum(sample.value for sample in found) if found else None


def scrape(port=None):
    return Page(
        (http(f"http://127.0.0.1:{port}/metrics") if port else prometheus_client.generate_latest()).decode()
    )


def until(condition, timeout_s=15, every_s=0.02):
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            if result := condition():
                return result
        except OSError:  # Not listening yet.
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(every_s)
