"""The pages, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.journals import dram, request, write

HOSTILE = "<img src=x onerror=alert(1)>\"'"


@pytest.fixture
def pages(command, tmp_path, monkeypatch):
    entries = [
        request(
            (f"tool:{HOSTILE}", 0, 1),
            ("decode", 1, 2 + at % 7),
            name=HOSTILE,
            at_s=at * 60,
            readings=dram(6e10, 8e10),
        )
        for at in range(200)
    ]
    command(
        "report", write(tmp_path / "j", entries), "--what-if", "no queue", "--html", tmp_path / "report.html"
    )
    matrix = ("--input-tokens", "64,128", "--concurrency", "1,2", "--requests", 4, "--slo", "1s")
    command("bench", "--agent", "os.path:basename", *matrix, "--output", tmp_path / "bench")
    return {"report": tmp_path / "report.html", "bench": tmp_path / "bench/report.html"}


@pytest.mark.parametrize(("name", "heading"), [("report", HOSTILE), ("bench", "os.path:basename")])
def test_no_error_no_request_and_no_overflow_in_light_and_dark(pages, name, heading):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-quic"]
        )
        backgrounds = set()
        for scheme, width in (("light", 1200), ("dark", 390)):
            page, problems, fetched = (
                browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 900}),
                [],
                [],
            )
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda problem, problems=problems: problems.append(problem))
            page.on("request", lambda asked, fetched=fetched: fetched.append(asked.url))
            page.goto(pages[name].as_uri())
            assert (problems, fetched) == ([], [pages[name].as_uri()])
            assert page.locator("h1").inner_text() == heading and not page.locator("img").count()
            assert page.locator(".card").first.bounding_box()["y"] < 400  # The answer comes first.
            assert page.locator(".column > i, .shares i").first.bounding_box()["height"] > 0
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
