"""A real Prometheus, with the files that `meshtrace stack` wrote."""

import json
import sys

from collector.stack import PORTS, NativeStack
from tests.support.proxied import proxy
from tests.support.real_engines import free_port, http, serving
from tests.support.scrapes import until


def test_a_monitor_and_a_proxy_that_have_a_token_are_scraped(engine, tmp_path):
    env, port = {"MESHTRACE_MONITOR_TOKEN": "a-token-for-the-test"}, free_port()
    (tmp_path / "token").write_text("a-token-for-the-test\n")
    monitor = [sys.executable, "-m", "meshtrace", "monitor", "--port", port]
    with (
        serving(monitor, f"http://127.0.0.1:{port}/healthz", env),
        proxy(engine.url, tmp_path / "journal.jsonl", **env) as gateway,
    ):
        options = [f"--target=127.0.0.1:{port}", f"--target=127.0.0.1:{gateway.port}/meshtrace/metrics"]
        ports = {name: free_port() for name in PORTS}
        with NativeStack(tmp_path / "stack", ports, *options, f"--token-file={tmp_path}/token") as stack:
            stack.edit("prometheus.yaml", "scrape_interval: 15s", "scrape_interval: 1s")
            stack.start_prometheus()

            def services():
                reply = json.loads(http(f"http://{stack.at['prometheus']}/api/v1/query?query=meshtrace_info"))
                return {one["metric"]["service_name"] for one in reply["data"]["result"]}

            until(lambda: services() == {"meshtrace-monitor", "meshtrace-proxy"}, 60, 0.2)
