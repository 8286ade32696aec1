import contextlib
import socket
import urllib.request
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import SpanKind

import meshtrace
from meshtrace.probe.addresses import address
from tests.support.scrapes import scrape
from tests.support.traced import calls


@pytest.mark.parametrize(
    ("given", "origin"),
    [
        (("http", "engine", None), "http://engine:80"),
        (("https", "admin:p@ss@engine", None), "https://engine:443"),
        (("http", "::1", 8080), "http://[::1]:8080"),
        (("http", "token@[fe80::1%eth0]", "8080"), "http://[fe80::1%eth0]:8080"),
        (("https", "मॉडल.example", 8443), "https://मॉडल.example:8443"),
        (("http", "admin:password", 80), "http://malformed.invalid:80"),
        (("http", "engine?key=secret", 80), "http://malformed.invalid:80"),
        (("http", "engine/?to=alice@secret", 80), "http://malformed.invalid:80"),
        (("http", "engine", 99999), "http://malformed.invalid:80"),
    ],
)
def test_an_address_is_a_scheme_a_host_and_a_port(given, origin):
    assert address(*given).origin == origin


@given(
    st.text("a1:@/?#[]%. \n℀\ud800", max_size=12), st.none() | st.integers(-1, 70000) | st.text(max_size=2)
)
def test_every_address_can_be_split_again(host, port):
    parts = urlsplit(address("http", host, port).origin)
    assert parts.hostname and parts.port is not None and not (parts.username or parts.path or parts.query)


def test_a_password_in_urllib_s_url_is_in_no_output_and_harms_no_other_request(engine, traced, monkeypatch):
    look_up = socket.getaddrinfo  # urllib takes the credentials for part of the host's name.
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **named: look_up("127.0.0.1", *rest, **named))
    secret_url = engine.url.replace("//", "//admin:PASSWORD@")
    for url in (secret_url, engine.url):
        with meshtrace.request():
            urllib.request.urlopen(f"{url}/api/chat", b'{"model": "smol"}').read()
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"{url}/rates")
    assert [calls(entry)[0]["call"]["endpoint"] for entry in traced.all()] == [engine.url] * 2
    page = scrape()
    assert "PASSWORD" not in traced.path.read_text() + page.text
    assert page.value("meshtrace_requests_total") == 2


@pytest.mark.parametrize(
    "attributes",
    [
        {"server.address": "admin:PASSWORD@store", "server.port": 6333},
        {"url.full": "http://admin:PASSWORD@store:6333/PASSWORD?key=PASSWORD"},
    ],
)
def test_another_instrumentation_s_address_loses_its_credentials(traced, attributes):
    tracer = TracerProvider().get_tracer("client")
    with meshtrace.request():
        tracer.start_span("GET", kind=SpanKind.CLIENT, attributes={"http.method": "GET", **attributes}).end()
    assert [span["name"] for span in traced.one()["spans"][1:]] == ["store:6333"]
