import json
from http import HTTPStatus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrace.records.codec import DecodeError, decode, dumps, encode
from meshtrace.records.conditions import Baseline, Conditions, GpuConditions, ModelRun, Usual
from meshtrace.records.hardware import GpuReading, ProcessReading, Sample
from meshtrace.records.model import KvLayers, ModelFacts
from meshtrace.records.timeline import Rhythm

Name = type("Name", (str,), {})
RECORDS = [
    ModelRun(
        ModelFacts(8, kv=(KvLayers(1.5, 4096, "sliding"),)),
        {"decode": Conditions("sampled", gpu=GpuConditions(("GPU-1",), throttle="thermal", shared=True))},
        Baseline(Usual(0.02, 1e-6, 0.1, 10, 900, 12)),
    ),
    Sample(
        5,
        gpus=(GpuReading("GPU-1", process_bytes={7: None, 8: 9}),),
        processes={"a": ProcessReading((7,), 0)},
    ),
    Rhythm(0.02, ((1, 2), (3, 4))),
]
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("defaults", [False, True])
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)
def test_a_record_comes_back_from_json_as_it_was(record, defaults):
    assert decode(type(record), json.loads(json.dumps(encode(record, defaults=defaults)))) == record


def test_defaults_are_left_out_unless_they_are_asked_for():
    assert encode(ModelRun(ModelFacts(8))) == {"facts": {"step_bytes": 8}}
    assert encode(Rhythm(0), defaults=True).items() >= {"usual_gap_s": 0, "more_long_gaps_s": 0}.items()


@pytest.mark.parametrize(
    "value", ["a\x1b\n", "\u2028\x9b", "caf\udce9", 2**70, 1e-7, HTTPStatus.OK, Name("a")]
)
def test_any_text_or_number_is_written_as_printable_ascii_and_comes_back(value):
    written = dumps({"name": [value]}).decode("ascii")
    assert written.isprintable() and json.loads(written) == {"name": [value]}


def test_what_a_later_release_adds_does_no_harm():
    stored = {"bytes_per_token": 2, "kind": "novel", "layers": None, "window_tokens": 8.0, "added": [1]}
    assert decode(KvLayers, stored) == KvLayers(2, 8, "novel")


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (Sample, [], "it is not an object"),
        (Sample, {}, "at_ns is missing"),
        (Sample, {"at_ns": True}, "at_ns is not a finite number"),
        (Sample, {"at_ns": float("nan")}, "at_ns is not a finite number"),
        (Sample, {"at_ns": 1, "gpus": [{"uuid": "a"}, {"uuid": 3}]}, "gpus[1].uuid is not text"),
        (GpuReading, {"uuid": "a", "process_busy": {"x": 1}}, "process_busy.x is not named by a number"),
        (Rhythm, {"usual_gap_s": 1, "long_gaps": [[1]]}, "long_gaps[0] is not a list of 2"),
    ],
)
def test_an_error_names_the_bad_field(kind, value, message):
    with pytest.raises(DecodeError) as raised:
        decode(kind, value)
    assert str(raised.value) == message


@given(st.sampled_from(RECORDS), st.data(), JSON)
def test_any_value_in_any_field_is_either_read_or_refused_by_name(record, data, value):
    stored = encode(record, defaults=True)
    name = data.draw(st.sampled_from(sorted(stored)))
    try:
        assert type(decode(type(record), stored | {name: value})) is type(record)
    except DecodeError as error:
        assert str(error).startswith(name)
