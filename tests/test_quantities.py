import pytest

from meshtrace.quantities import QuantityError, count, rate, seconds, size


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (size, "7.55GB", 7.55e9),
        (size, " 24 GiB ", 24 * 2**30),
        (size, "512mb", 512e6),
        (size, "16Gi", 2**34),
        (size, "1,024 MB", 1.024e9),
        (size, "7.55e9", 7.55e9),
        (rate, "82 GB/s", 82e9),
        (rate, "82gb/s", 82e9),
        (rate, "300GBps", 300e9),
        (rate, "10 Gbps", 1.25e9),
        (rate, "1Gbit/s", 1.25e8),
        (count, "8k", 8192),
        (count, "8,192", 8192),
        (seconds, "500ms", 0.5),
        (seconds, "2 min", 120),
    ],
)
def test_as_people_type_them(parse, text, expected):
    assert parse(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parse", "text", "question"),
    [
        (size, "24", "24GB, 24MB"),
        (size, "24G", "24GB or 24GiB"),
        (size, "24Gb", "bytes or bits"),
        (size, "7,55GB", "decimal point"),
        (size, "-1GB", "positive"),
        (size, "0GB", "above zero"),
        (size, "3 apples", "not a size"),
        (rate, "10gbps", "bits or bytes"),
        (rate, "82", "Give the unit"),
        (count, "1.5", "whole number"),
        (seconds, "10", "10s or 10ms"),
    ],
)
def test_what_is_unclear_is_asked_about(parse, text, question):
    with pytest.raises(QuantityError, match=question):
        parse(text)
