"""The sidecar that `meshtrace stack` writes, with its own command, user and volumes. No cluster runs it."""

import contextlib
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
import pytest
import yaml

from collector import stack
from tests.support import pods, real_engines
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.real_engines import free_port, http, serving
from tests.support.scrapes import until

NGINX = """
daemon off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream replicas {{ server 127.0.0.1:{0} weight=9; server 127.0.0.1:{1}; }}
    server {{
        listen 127.0.0.1:{port};
        location = /ready {{ return 200; }}
        location / {{ proxy_pass http://replicas; proxy_buffering off; }}
    }}
}}
"""
TURNS = 10
CALLS = {"engine-a": 63, "engine-b": 7}  # `report` calls no load uneven before one replica has had 50.


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    stack.write(folder := tmp_path_factory.mktemp("stack"))
    return folder


def test_it_needs_no_privilege_and_the_engine_is_stopped_only_after_its_calls(written, engine, tmp_path):
    containers = pods.containers(written)
    engine.answers = [Answer(recorded("ollama-chat.stream"), hold=(hold := threading.Event()))]
    with (
        pods.sidecar(containers["meshtrace"], engine, tmp_path / "pod") as sidecar,
        ThreadPoolExecutor() as pool,
    ):
        assert psutil.Process(sidecar.process.pid).uids().effective == 65534
        with pytest.raises(OSError, match="Read-only"):
            open(f"/proc/{sidecar.process.pid}/root/file", "w").close()
        # The hook is waiting before the call begins, as the proxy's own hook makes sure.
        hook = pool.submit(
            http, sidecar.url + containers["engine"]["lifecycle"]["preStop"]["httpGet"]["path"]
        )
        assert not wait([hook], 1).done
        body = {"model": "smol", "messages": MESSAGES}
        with httpx.stream("POST", f"{sidecar.url}/api/chat", json=body, verify=False) as reply:
            sidecar.process.terminate()
            assert not wait([hook], 1).done
            hold.set()
            assert reply.read() == recorded("ollama-chat.stream")
        assert (hook.result(30), sidecar.process.wait(60)) == (b"ok\n", 0)
        (entry,) = sidecar.entries(1)
    assert (entry["service"], entry["outcome"], "diagnosis" in entry) == ("engine", "accepted", True)


@pytest.fixture(scope="module")
def replicas(written, tmp_path_factory):
    """Two llama-servers behind nginx, which gives the second one call in ten. Both have had their calls."""
    folder, port = tmp_path_factory.mktemp("replicas"), free_port()
    with contextlib.ExitStack() as running:
        sidecars = {}
        for pod in CALLS:
            engine = running.enter_context(real_engines.llama_server("--threads", "1"))
            sidecar = pods.sidecar(pods.containers(written)["meshtrace"], engine, folder / pod)
            sidecars[pod] = running.enter_context(sidecar)
        (folder / "nginx.conf").write_text(NGINX.format(*(one.port for one in sidecars.values()), port=port))
        nginx = [shutil.which("nginx") or "/usr/sbin/nginx", "-p", folder, "-c", folder / "nginx.conf"]
        running.enter_context(serving(nginx, f"http://127.0.0.1:{port}/ready"))

        def ask(prefix, messages):
            url = f"http://127.0.0.1:{port}/meshtrace/agent/{prefix}/v1/chat/completions"
            body = {"model": "smol", "messages": messages, "max_tokens": 3, "temperature": 0}
            return json.loads(http(url, body, {"User-Agent": "curl"}))["choices"][0]["message"]

        messages = []
        for turn in range(TURNS):
            messages.append({"role": "user", "content": f"Name fruit {turn}."})
            messages.append(ask("chat/session/fruits", messages))
        for _ in range(sum(CALLS.values()) - TURNS):
            ask("titles", MESSAGES)
        for pod, sidecar in sidecars.items():
            sidecar.entries(CALLS[pod])
        yield sidecars


def test_report_shows_an_uneven_load_and_a_conversation_that_moves(replicas, as_json, command):
    journals = [one.journal for one in replicas.values()]
    (model,) = as_json("report", *journals)["replicas"]
    assert {one["engine"].partition(":")[0]: one["calls"] for one in model["replicas"]} == CALLS
    moves = model["moves"]
    assert (model["uneven"], moves["conversations"], moves["moved_calls"]) == (True, 1, 2)
    assert moves["lost_calls"] >= 1 and moves["stayed_and_lost_calls"] == 0
    assert "engine-b" in command("report", *journals, "--session", "fruits")


def test_prometheus_adds_the_replicas_up_and_tells_their_engines_apart(replicas, written, tmp_path):
    """The scrape is the PodMonitor's, in the form that the Prometheus Operator gives it."""
    monitor = yaml.safe_load((written / "kubernetes/proxy.yaml").read_text())
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    job = {
        "job_name": "sidecars",
        "scrape_interval": "1s",
        "metrics_path": endpoint["path"],
        "authorization": {"credentials": pods.TOKEN},
        "static_configs": [
            {"targets": [f"127.0.0.1:{one.port}"], "labels": {"pod": pod}} for pod, one in replicas.items()
        ],
        "metric_relabel_configs": [
            {re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in rule.items()}
            for rule in endpoint["metricRelabelings"]
        ],
    }
    with stack.NativeStack(tmp_path, {name: free_port() for name in stack.PORTS}) as running:
        (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        running.start_prometheus()

        def sums(metric, label):
            url = f"http://{running.at['prometheus']}/api/v1/query?query=sum({metric})by({label})"
            found = json.loads(http(url))["data"]["result"]
            return {one["metric"][label]: float(one["value"][1]) for one in found}

        until(
            lambda: sums("meshtrace_requests_total", "service_name") == {"engine": sum(CALLS.values())},
            60,
            0.2,
        )
        calls = sums("gen_ai_client_operation_duration_seconds_count", "server_address")
    assert calls == CALLS
