import gzip
import io
import json
import sys

import pytest

from meshtrace.diagnosis.causes import CAUSES
from tests.support.journals import dram, request, write


@pytest.fixture
def journal(tmp_path):
    typical = [
        request(("tool:rates", 0, 1), ("decode", 1, 4), at_s=at, bundle="v1", readings=dram(6e10, 8e10))
        for at in range(36)
    ]
    queued = [
        request(("admission", 0, 20), ("decode", 20, 23), at_s=7200, bundle="v2", trace_id=0xABC << 116)
    ] * 2
    cold = request(("model_load", 0, 5), ("decode", 5, 8), at_s=7300)
    refused = request(("assembly", 0, 0.01), outcome="rejected", at_s=7400)
    return write(
        tmp_path / "journal", [*typical, *queued, cold, refused, request(("decode", 0, 1), name="other")]
    )


def test_what_binds_the_typical_request_and_the_slowest(as_json, journal):
    agent, _ = as_json("report", journal)["agents"]
    latency = agent["latency_s"]
    assert agent["outcomes"] == {
        "accepted": {"count": 39, "share": 0.975},
        "rejected": {"count": 1, "share": 0.025},
    }
    assert [
        (latency[key]["n"], latency[key]["p50"]) for key in ("all_attempts", "accepted", "cold", "warm")
    ] == [(40, 4), (39, 4), (1, 8), (39, 4)]
    assert (latency["all_attempts"]["p95"], latency["accepted"]["p95"], latency["first_useful"]["n"]) == (
        8,
        23,
        39,
    )
    assert (agent["typical"]["phase"], agent["slowest_5_percent"]["cause"]) == ("decode", "overload")
    assert sum(phase["mean_s"] for phase in agent["phases"]) == pytest.approx(latency["all_attempts"]["mean"])
    assert [(one["domain"], one["share"]) for one in agent["domains"]] == [("dram", 0.75)]
    assert {(one["id"], one["requests"], round(one["saves_s"])) for one in agent["levers"]} == {
        ("shorter_answer", 36, 55),
        ("more_capacity", 2, 40),
        ("keep_loaded", 1, 5),
    }
    assert [(one["cause"], round(one["seconds"])) for one in agent["breakdown"][:4]] == [
        ("unknown", 117),
        ("overload", 40),
        ("slow_tool", 36),
        ("cold_load", 5),
    ]
    assert sum(one["share"] for one in agent["breakdown"]) == pytest.approx(1)


def test_the_terminal_and_the_page_show_the_breakdown_and_the_actions(command, journal, tmp_path):
    output = command("report", journal, "--agent", "answer", "--html", tmp_path / "page")
    assert "overload 1 s 20%" in output and "[more_capacity]" in output
    page = (tmp_path / "page").read_text()
    assert CAUSES["overload"].meaning in page and CAUSES["overload"].colour in page
    drawn = command("report", journal, "--trace-id", "abc")
    assert "20 s admission overload waited 20 s" in drawn and "1. Add capacity" in drawn


@pytest.mark.parametrize(
    ("options", "attempts"),
    [
        (["--agent", "other"], 1),
        (["--bundle", "v2"], 2),
        (["--trace-id", "abc"], 2),
        (["--since", "2026-12-25T13:00"], 4),
        (["--since", "2026-12-25T19:31+05:30", "--until", "2026-12-25T14:03:00Z"], 1),
    ],
)
def test_filters(as_json, journal, options, attempts):
    assert sum(agent["attempts"] for agent in as_json("report", journal, *options)["agents"]) == attempts


def test_five_latencies(as_json, command, tmp_path):
    path = write(tmp_path / "log", [{"timing": {"latency": value}} for value in (100, 120, 150, 200, 900)])
    options = ("--field", "timing.latency", "--unit", "ms")
    figures = as_json("report", path, *options)["agents"][0]["latency_s"]["all_attempts"]
    assert (figures["p50"], figures["p95"], figures["n"]) == (0.15, 0.9, 5) and "too small" in figures["note"]
    output = command("report", path, *options)
    assert "All attempts 5 150 ms 900 ms* 900 ms*" in output and "sample is too small" in output


@pytest.mark.parametrize(
    "line",
    [
        {"latency_ms": 900},
        {"durationMs": "900"},
        {"elapsed": "0.9s"},
        {"latency_seconds": 0.9},
        {"duration (us)": 9e5},
    ],
)
def test_a_field_that_names_its_unit_needs_no_option(as_json, tmp_path, line):
    agent = as_json("report", write(tmp_path / "log", [line, line | {"status": 503}]))["agents"][0]
    assert (agent["latency_s"]["accepted"]["p50"], agent["outcomes"]["error"]["count"]) == (0.9, 1)


SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: b"\n \n" + text.replace("\n", "\n\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "joined files": lambda text: text.replace("\n{", "\n\ufeff{").encode(),
    "no line breaks": lambda text: text.replace("\n", "").encode(),
    "an indented array": lambda text: json.dumps(
        [json.loads(line) for line in text.splitlines()], indent=2
    ).encode(),
    "indented, as by jq": lambda text: "\n".join(
        json.dumps(json.loads(one), indent=2) for one in text.splitlines()
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_however_it_was_saved(as_json, journal, monkeypatch, form):
    clean, saved = as_json("report", journal), SAVED[form](journal.read_text())
    journal.write_bytes(saved)
    assert as_json("report", journal) == clean
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved)))
    assert as_json("report", "-") == clean


@pytest.mark.parametrize(
    "broken",
    [
        '{"schema": 1, "name": "to',
        "\x00\x00\x00{",
        '{"schema": 1, "duration_s": NaN}',
        '{"schema": 1, "duration_s": "9"}',
        '{"schema": 1, "duration_s": 9, "phases_s": {"tool": -1}}',
        '{"schema": 1, "duration_s": 9, "diagnosis": 3}',
        '{"schema": "1", "duration_s": "9", "phases_s": {"tool": "9"}}',
        '{"hello": "world"}',
        "[" * 5000,
    ],
    ids=range(9),
)
def test_a_broken_line_is_skipped_and_reported_by_its_number(as_json, command, journal, broken):
    clean, lines = as_json("report", journal), journal.read_text().splitlines()
    journal.write_text("\n".join([*lines[:2], broken, *lines[2:]]))
    report = as_json("report", journal)
    assert (report["agents"], report["skipped"]["count"]) == (clean["agents"], 1)
    assert ", line 3: " in command("report", journal)


def test_a_gzip_file_that_is_cut_off_gives_what_it_has(as_json, journal):
    journal.write_bytes(gzip.compress(journal.read_bytes() * 20, 0)[:-50_000])
    report = as_json("report", journal)
    assert report["agents"][0]["attempts"] > 500 and "cut off" in report["skipped"]["listed"][0]["reason"]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("", [], "is empty"),
        ("\n\n", [], "is empty"),
        ("latency\n12\n", [], "unit of 'latency' is unclear"),
        ("a,b\nc,d\n", [], "at line 1, it is not complete JSON"),
        ('{"schema": 2, "duration_s": 1}', [], "has schema 2"),
        ('{"latency": 12}', [], "--unit"),
        ('{"took": 12}', [], "the numbers in a line are: took"),
        ('{"took": 12}', ["--field", "tok"], "no field 'tok'"),
        ('{"latency_ms": 12}', ["--agent", "nobody"], "matches the filters"),
        ('{"latency_ms": 12}', ["--since", "yesterday"], "is not a time"),
        ('{"latency_ms": 12}', ["--what-if", "magic"], "does not understand"),
        (None, [], "No such file"),
    ],
)
def test_bad_input_is_named(command, tmp_path, content, options, cause):
    if content is not None:
        (tmp_path / "input").write_text(content)
    assert cause in command("report", tmp_path / "input", *options, status=2)


def test_the_page_never_replaces_its_input(command, journal):
    assert "also an input" in command("report", journal, "--html", journal, status=2)


def test_names_stay_text(command, tmp_path):
    name = "<script>x</script>[bold]\x1b[2J\udcff"
    entry = request((f"tool:{name}", 0, 1), name=name, bundle=name)
    output = command(
        "report", write(tmp_path / "j", [entry] * 2), "--html", tmp_path / "page", "--trace-id", "0"
    )
    assert "\x1b" not in output and "<script>x</script>[bold]\\x1b[2J" in output
    page = (tmp_path / "page").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page


def test_a_line_with_only_the_documented_fields(as_json, tmp_path):
    diagnosis = {
        "phase": "decode",
        "share": 0.78,
        "domain": "dram",
        "cause": "saturated",
        "warnings": [],
        "levers": [],
    }
    line = {
        "schema": 1,
        "name": "answer",
        "outcome": "accepted",
        "duration_s": 9,
        "diagnosis": diagnosis,
        "spans": [],
    }
    path = write(tmp_path / "j", [line | {"phases_s": {"prefill": 1, "decode": 8}}])
    (agent,) = as_json("report", path, "--what-if", "decode twice as fast", "--html", tmp_path / "page")[
        "agents"
    ]
    assert agent["what_if"][0]["latency_s"]["p50"] == 5
    assert "bound by decode in DRAM: saturated" in (tmp_path / "page").read_text()


def test_damaged_spans_cost_only_what_needs_them(as_json, tmp_path):
    root = request(("decode", 0, 2))["spans"][0]
    damaged = [
        request(("decode", 0, 2), spans=spans)
        for spans in ([{}], [3], "x", [root, root | {"parent": 9}], [root | {"paused_s": "1"}])
    ]
    path = write(tmp_path / "j", damaged)
    (agent,) = as_json("report", path, "--what-if", "decode 2x faster", "--html", tmp_path / "page")["agents"]
    assert (agent["attempts"], agent["what_if"][0]["requests_changed"]) == (5, 0)


def test_a_journal_whose_whole_numbers_gained_a_point_keeps_its_phases(as_json, journal):
    clean = as_json("report", journal)
    journal.write_text(journal.read_text().replace('"schema": 1,', '"schema": 1.0,'))
    assert as_json("report", journal) == clean
