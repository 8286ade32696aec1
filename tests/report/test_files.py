import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.errors import InputError
from meshtrace.report import files, formats

LAYOUTS = {
    "lines": lambda values: "\n".join(map(json.dumps, values)),
    "array": json.dumps,
    "indented array": lambda values: json.dumps(values, indent=2, ensure_ascii=False),
    "indented documents": lambda values: "\r\n".join(json.dumps(one, indent=4) for one in values),
}


def read(path):
    skipped = files.Skipped()
    found = [value for _, value, _ in files.values(str(path), skipped, lambda _: None)]
    return found, [one["line"] for one in skipped.listed]


@given(
    st.lists(st.floats(0, 1e9) | st.dictionaries(st.text(), st.text() | st.lists(st.booleans())), min_size=1),
    st.sampled_from(sorted(LAYOUTS)),
    st.integers(1, 40),
)
def test_every_value_is_read_wherever_the_blocks_end(tmp_path, monkeypatch, values, layout, block):
    monkeypatch.setattr(files, "_BLOCK_CHARS", block)
    (tmp_path / "file").write_text(LAYOUTS[layout](values), encoding="utf-8")
    assert read(tmp_path / "file") == (values, [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limit_is_on_one_value_and_not_on_the_file(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(files, "_BLOCK_CHARS", 16)
    monkeypatch.setattr(files, "LARGEST_VALUE_CHARS", 100)
    values = [{"latency_ms": number} for number in range(500)]
    (tmp_path / "file").write_text(LAYOUTS[layout](values))
    assert read(tmp_path / "file") == (values, [])
    (tmp_path / "file").write_text(LAYOUTS[layout]([*values, {"text": "x" * 200}]))
    with pytest.raises(InputError, match="over the limit of 100 characters"):
        read(tmp_path / "file")


@pytest.mark.parametrize(
    ("text", "bad_line"),
    [
        ('{"a": 1}\n{"torn":\n{"a": 2}\n', 2),
        ('[\n  {\n    "a": 1\n  },\n  {\n    "b": oops,\n    "c": 3\n  },\n  {\n    "a": 2\n  }\n]\n', 5),
        ('[\n  {"a": 1},\n  {"a": 2},\n  oops\n]\n', 4),
        ('[2026-12-25] starting\n{"a": 1}\n{"a": 2}', 1),
        ('[{"a": 1}, {"a": 2}, {"a', 1),
    ],
    ids=range(5),
)
def test_a_broken_value_costs_only_itself(tmp_path, text, bad_line):
    (tmp_path / "file").write_text(text)
    assert read(tmp_path / "file") == ([{"a": 1}, {"a": 2}], [bad_line])


def test_a_file_that_starts_with_endless_empty_values_is_refused(command, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_MOST_BAD_VALUES_AT_THE_START", 50)
    (tmp_path / "file").write_text("[" + "{}," * 60 + '{"latency_ms": 3}]')
    assert "stopped after 50 values" in command("report", tmp_path / "file", status=2)
