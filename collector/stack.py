"""Starts the stack: with Docker where there is an engine, else natively, without Grafana."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from collector import programs

MESHTRACE = (sys.executable, "-m", "meshtrace")
PORTS = {
    "otlp_grpc": 4317,
    "otlp_http": 4318,
    "health": 13133,
    "own_metrics": 8888,
    "prometheus": 9090,
    "alertmanager": 9093,
    "jaeger": 16686,
    "jaeger_otlp": 14317,
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write(folder, *options, command=MESHTRACE):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run([*command, "stack", ".", *options], cwd=folder, check=True, stdout=subprocess.DEVNULL)


class NativeStack:
    """What `meshtrace stack` writes, with loopback addresses in place of the compose file's host names."""

    def __init__(self, folder, ports=PORTS, *options, command=MESHTRACE):
        self.folder = folder
        self.at = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        self.processes = {}
        links = [f"--{name}-url=http://{self.at[name]}" for name in ("prometheus", "jaeger")]
        write(folder, "--overwrite", "--no-grafana", *links, *options, command=command)
        (folder / "queue").mkdir(exist_ok=True)
        self.edit("prometheus.yaml", "alertmanager:9093", self.at["alertmanager"])
        self.edit("prometheus.yaml", "collector:8888", self.at["own_metrics"])

    def edit(self, name, old, new):
        path = self.folder / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.stop(name)

    def start(self):
        self.start_jaeger()
        self.start_alertmanager()
        self.start_prometheus()
        self.start_collector()

    def start_prometheus(self):
        flags = [
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=prometheus",
            "--web.enable-remote-write-receiver",
            "--web.user-assets=pages",
        ]
        flags += ["--enable-feature=exemplar-storage", f"--web.listen-address={self.at['prometheus']}"]
        program = programs.prometheus()
        if (
            pages := Path(program).parents[1] / "share/prometheus/web"
        ).exists():  # Debian's keeps them apart.
            flags.append(f"--web.local-assets={pages}")
        self._start("prometheus", [program, *flags], f"{self.at['prometheus']}/-/ready")

    def start_alertmanager(self):
        flags = [
            "--config.file=alertmanager.yaml",
            "--storage.path=alertmanager",
            "--cluster.listen-address=",
        ]
        flags += [f"--web.listen-address={self.at['alertmanager']}"]
        self._start("alertmanager", [programs.alertmanager(), *flags], f"{self.at['alertmanager']}/-/ready")

    def start_jaeger(self):
        unused = (
            "admin.http.host-port",
            "collector.grpc-server.host-port",
            "collector.http-server.host-port",
        )
        unused += ("collector.otlp.http.host-port", "query.grpc-server.host-port")
        flags = [f"--{flag}=127.0.0.1:0" for flag in unused]
        flags += [f"--collector.otlp.grpc.host-port={self.at['jaeger_otlp']}", "--memory.max-traces=50000"]
        flags += [f"--query.http-server.host-port={self.at['jaeger']}"]
        self._start(
            "jaeger",
            [programs.jaeger(), *flags],
            f"{self.at['jaeger']}/api/services",
            OTEL_TRACES_SAMPLER="always_off",
        )

    def start_collector(self, *overlays, **env):
        configs = [f"--config={name}" for name in ("collector.yaml", *overlays)]
        addresses = {
            "OTLP_GRPC": "otlp_grpc",
            "OTLP_HTTP": "otlp_http",
            "HEALTH": "health",
            "TRACE_STORE": "jaeger_otlp",
        }
        env |= {f"MESHTRACE_{variable}": self.at[name] for variable, name in addresses.items()}
        env |= {
            "MESHTRACE_PROMETHEUS": f"http://{self.at['prometheus']}",
            "MESHTRACE_QUEUE": self.folder / "queue",
        }
        env |= {"MESHTRACE_OWN_METRICS_PORT": self.at["own_metrics"].rpartition(":")[2]}
        self._start("collector", [programs.collector(), *configs], self.at["health"], **env)

    def stop(self, name, how=signal.SIGTERM):
        process = self.processes.pop(name)
        process.send_signal(how)
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _start(self, name, command, ready, **env):
        log = self.folder / f"{name}.log"
        env = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")} | env
        with log.open("ab") as output:
            process = self.processes[name] = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
            try:
                _DIRECT.open(f"http://{ready}", timeout=2).close()
                return
            except OSError:
                continue
        raise SystemExit(f"{name} did not start:\n{log.read_text()[-2000:]}")


def _has_docker():
    commands = (["docker", "info"], ["docker", "compose", "version"])
    return shutil.which("docker") and not any(
        subprocess.run(one, capture_output=True).returncode for one in commands
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--demo", action="store_true", help="with Docker, also run the demo, to fill the dashboards"
    )
    arguments = parser.parse_args()
    folder = programs.CACHE / "stack"
    if _has_docker():
        profile = ["--profile", "demo"] if arguments.demo else []
        print("Grafana will be at http://127.0.0.1:3000, and OTLP at http://127.0.0.1:4318.", flush=True)
        write(folder, "--overwrite")
        os.execvp("docker", ["docker", "compose", "--file", str(folder / "compose.yaml"), *profile, "up"])

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with NativeStack(folder) as stack:
        stack.start()
        print(f"No Docker engine, so these run natively, without Grafana. Data and logs: {stack.folder}")
        for title, name in {
            "Prometheus": "prometheus",
            "Alertmanager": "alertmanager",
            "Jaeger's API": "jaeger",
        }.items():
            print(f"  {title:13} http://{stack.at[name]}")
        print(
            f"Send to it: OTEL_EXPORTER_OTLP_ENDPOINT=http://{stack.at['otlp_http']} meshtrace demo",
            flush=True,
        )
        while all(process.poll() is None for process in stack.processes.values()):
            time.sleep(1)
        return "One of the programs ended; see its log."


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
