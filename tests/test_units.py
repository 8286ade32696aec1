import pytest

from meshtrace.units import QuantityError, parse_count, parse_rate, parse_seconds, parse_size


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_size, "7.55GB", 7.55e9),
        (parse_size, " 24 GiB ", 24 * 2**30),
        (parse_size, "512mb", 512e6),
        (parse_size, "16Gi", 2**34),
        (parse_size, "1,024 MB", 1.024e9),
        (parse_size, "7.55e9", 7.55e9),
        (parse_rate, "82 GB/s", 82e9),
        (parse_rate, "82gb/s", 82e9),
        (parse_rate, "300GBps", 300e9),
        (parse_rate, "10 Gbps", 1.25e9),
        (parse_rate, "1Gbit/s", 1.25e8),
        (parse_count, "8k", 8192),
        (parse_count, "8,192", 8192),
        (parse_seconds, "500ms", 0.5),
        (parse_seconds, "2 min", 120),
    ],
)
def test_as_people_type_them(parse, text, expected):
    assert parse(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parse", "text", "question"),
    [
        (parse_size, "24", "24GB, 24MB"),
        (parse_size, "24G", "24GB or 24GiB"),
        (parse_size, "24Gb", "bytes or bits"),
        (parse_size, "7,55GB", "decimal point"),
        (parse_size, "-1GB", "positive"),
        (parse_size, "0GB", "above zero"),
        (parse_size, "3 apples", "not a size"),
        (parse_rate, "10gbps", "bits or bytes"),
        (parse_rate, "82", "Give the unit"),
        (parse_count, "1.5", "whole number"),
        (parse_seconds, "10", "10s or 10ms"),
    ],
)
def test_what_is_unclear_is_asked_about(parse, text, question):
    with pytest.raises(QuantityError, match=question):
        parse(text)
