import contextlib
import socket
import ssl
import subprocess
import threading
import time

import httpx
import openai
import pytest

import meshtrace
from tests.support.canned_engine import MESSAGES, Answer, CannedEngine, recorded
from tests.support.gateway import Gateway
from tests.support.pooled_clients import FAILURES, LIBRARIES
from tests.support.real_engines import free_port
from tests.support.scrapes import until
from tests.support.traced import Traced, calls, verdict

BODY = {"model": "smol", "messages": MESSAGES, "stream": False}
each_library = pytest.mark.parametrize("library", LIBRARIES)


@pytest.fixture
def gateway(engine):
    with Gateway(engine.url) as server:
        yield server


def ask(library, url):
    with LIBRARIES[library]() as post, meshtrace.request():
        post(url, BODY)


@each_library
def test_what_a_gateway_adds_to_the_engine_s_own_total_is_a_slow_link(gateway, traced, library):
    gateway.delay_s = 0.75
    ask(library, f"{gateway.url}/api/chat")
    entry = traced.one()
    assert verdict(entry) == ("transport", "network", "slow_link")
    assert f"the way to 127.0.0.1:{gateway.server_port}" in entry["diagnosis"]["detail"]


def test_a_wait_that_nothing_explains_is_not_the_engine_s_queue(gateway, tmp_path):
    traced = Traced(tmp_path / "journal", sample_interval=0)
    gateway.delay_s = 0.75
    ask("httpx", f"{gateway.url}/v1/chat/completions")
    assert verdict(traced.one()) == ("model_unsplit", "unknown", "unknown")


@each_library
def test_a_connection_that_is_slow_to_open_is_a_slow_link(gateway, traced, library):
    with LIBRARIES[library]() as post, meshtrace.request():
        gateway.jam()
        post(f"{gateway.url}/v1/chat/completions", BODY)
    entry = traced.one()
    assert (verdict(entry)[2], entry["diagnosis"]["actions"][0]["id"]) == ("slow_link", "faster_connect")
    assert "engine_queue" not in entry["phases_s"]


@each_library
def test_a_slow_name_lookup_is_told_from_connecting(engine, tmp_path, monkeypatch, library):
    def slow(host, *arguments, real=socket.getaddrinfo, **options):
        if host in ("engine.test", b"engine.test"):
            time.sleep(0.6)
            host = "127.0.0.1"
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    traced = Traced(tmp_path / "journal", sample_interval=0)
    ask(library, f"http://engine.test:{engine.server_port}/api/chat")
    entry = traced.one()
    meshtrace.shutdown()
    assert (verdict(entry)[2], entry["diagnosis"]["actions"][0]["id"]) == ("slow_link", "faster_dns")


@pytest.mark.parametrize(
    ("library", "action"),
    [("httpx", "keep_connections"), ("requests", "keep_connections"), ("aiohttp", "faster_connect")],
)
@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_slow_tls_handshake_is_a_slow_link(traced, tmp_path, library, action):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    class SlowToShakeHands(CannedEngine):
        def get_request(self):
            connection, address = super().get_request()
            time.sleep(0.6)
            return tls.wrap_socket(connection, server_side=True), address

    with SlowToShakeHands() as engine:
        ask(library, f"https://127.0.0.1:{engine.server_port}/api/chat")
        assert traced.one()["diagnosis"]["actions"][0]["id"] == action


@each_library
def test_a_large_body_that_is_slow_to_send_is_a_slow_link(traced, library):
    class SlowToRead(CannedEngine):
        def finish_request(self, *arguments):
            time.sleep(0.8)
            super().finish_request(*arguments)

    with SlowToRead() as engine, LIBRARIES[library]() as post:
        with meshtrace.request():
            post(f"{engine.url}/api/chat", BODY | {"images": ["x" * 12 * 2**20]})
        assert traced.one()["diagnosis"]["actions"][0]["id"] == "faster_upload"


@each_library
def test_a_full_pool_is_not_the_engine_s_queue(engine, traced, library):
    engine.answers = [Answer(recorded("llama-v1-chat.json"), wait_s=1)]
    url = f"{engine.url}/v1/chat/completions"
    with LIBRARIES[library](connections=1) as post:
        first = threading.Thread(target=post, args=(url, BODY))
        first.start()
        until(lambda: engine.received)
        with meshtrace.request("second"):
            post(url, BODY)
        first.join()
    (entry,) = (one for one in traced.all() if one["name"] == "second")
    assert verdict(entry) == ("admission", "none", "connection_pool")
    # The engine was busy with the call that held the connection, so a larger pool promises nothing.
    assert [one["saves_s"] for one in entry["diagnosis"]["actions"] if one["id"] == "larger_pool"] == [None]


@each_library
def test_refused_attempts_and_their_back_off_are_retries(gateway, traced, library):
    gateway.refusals = 2
    ask(library, f"{gateway.url}/api/chat")
    entry = traced.one()
    assert (verdict(entry), entry["outcome"]) == (("admission", "none", "retries"), "accepted")
    assert "2 attempts" in entry["diagnosis"]["detail"] and "(429)" in entry["diagnosis"]["detail"]
    assert entry["diagnosis"]["actions"][0]["saves_s"] >= 2


@each_library
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_dead_engine_is_a_warning_even_where_the_app_apologises(traced, library, scheme):
    with LIBRARIES[library]() as post, meshtrace.request(), contextlib.suppress(*FAILURES):
        post(f"{scheme}://127.0.0.1:{free_port()}/api/chat", BODY)
    entry = traced.one()
    assert (verdict(entry)[2], entry["diagnosis"]["warnings"]) == ("retries", ["model_calls_failed"])
    assert len(calls(entry)) == 3
    assert [(one["id"], one["saves_s"]) for one in entry["diagnosis"]["actions"]] == [("no_retries", None)]


def test_the_sdk_s_own_retries_are_seen(gateway, traced):
    gateway.refusals = 1
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none") as api:
        api.chat.completions.with_raw_response  # noqa: B018 (its imports are no part of the request)
        with meshtrace.request():
            api.chat.completions.create(model="smol", messages=MESSAGES)
    assert traced.one()["phases_s"]["admission"] >= 1


def test_another_prompt_after_a_failure_is_no_retry(gateway, traced):
    gateway.refusals = 1
    with meshtrace.request():
        for text in ("one", "another"):
            httpx.post(f"{gateway.url}/api/chat", json=BODY | {"messages": [{"content": text}]}, verify=False)
    assert "admission" not in traced.one()["phases_s"]


def test_the_app_s_own_trace_extension_still_hears_every_step(engine, traced):
    heard = []
    extensions = {"trace": lambda event, _: heard.append(event)}
    with httpx.Client(verify=False) as client:
        response = client.post(f"{engine.url}/api/chat", json=BODY, extensions=extensions)
    assert response.request.extensions["trace"] is extensions["trace"]
    assert {"connection.connect_tcp.started", "http11.response_closed.complete"} <= set(heard)
