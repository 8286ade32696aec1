"""The stack's native programs: from PATH, from Debian's packages, or built from their Go modules."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("MESHTRACE_DEV_CACHE") or Path.home() / ".cache" / "meshtrace-dev")
WANTS_PROMETHEUS_3 = os.environ.get("MESHTRACE_DEV_PROMETHEUS") == "3"
_BUILDER = "go.opentelemetry.io/collector/cmd/builder@v0.165.0"
_JAEGER = "github.com/jaegertracing/jaeger@v1.75.0"
_PROMETHEUS_3 = "github.com/prometheus/prometheus@v0.305.0"  # Release 3.5.0, as in the compose file.
_ALERTMANAGER = "github.com/prometheus/alertmanager@v0.28.1"
# Less for the compiler to do: no inlining and no debugging data. The Collector's builder always trims paths,
# and only builds with the same flags share compiled packages.
_GO_FLAGS = "-trimpath '-gcflags=all=-l -dwarf=false' '-ldflags=-s -w'"


def prometheus(name="prometheus"):
    """Or promtool. Debian's, unless MESHTRACE_DEV_PROMETHEUS is 3: that takes some minutes to build."""
    if WANTS_PROMETHEUS_3:
        return _from_module(name, _PROMETHEUS_3, f"./cmd/{name}")
    if found := shutil.which(name):
        return found
    path = CACHE / "debian" / "usr" / "bin" / name
    for package in ("prometheus", name):  # Before Debian 13, promtool has no package of its own.
        if path.exists():
            break
        _need("apt-get", name)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:  # Unpacked, not installed: that would start a service.
            subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
            subprocess.run(["dpkg", "--extract", *Path(folder).glob("*.deb"), CACHE / "debian"], check=True)
    return str(path)


def collector():
    recipe = Path(__file__).with_name("builder.yaml")

    def build(folder):
        _go("run", _BUILDER, "--config", recipe, cwd=folder)
        return folder / "built" / "otelcol"

    return _built("otelcol", _BUILDER + recipe.read_text(), build)


def jaeger():
    """Its API only: the module does not hold the built web pages."""
    return _from_module("jaeger", _JAEGER, "./cmd/all-in-one")


def alertmanager():
    """Debian's runs only when it is installed, since it reads its templates from a fixed path."""
    return _from_module("alertmanager", _ALERTMANAGER, "./cmd/alertmanager")


def _from_module(name, module, command):
    def build(folder):
        source = json.loads(_go("mod", "download", "-json", module, cwd=folder))["Dir"]
        _go("build", "-o", folder / name, command, cwd=source)
        return folder / name

    return _built(name, module, build)


def _built(name, recipe, build):
    path = CACHE / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    if not path.exists():
        _need("go", name)
        print(f"Building {name}, once. It takes some minutes.", flush=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            build(Path(folder)).rename(path)
    return str(path)


def _go(*arguments, cwd):
    own_flags = subprocess.check_output(["go", "env", "GOFLAGS"], text=True).strip()
    env = os.environ | {"CGO_ENABLED": "0", "GOFLAGS": f"{_GO_FLAGS} {own_flags}"}
    return subprocess.run(["go", *arguments], cwd=cwd, env=env, check=True, stdout=subprocess.PIPE).stdout


def _need(tool, name):
    if not shutil.which(tool):
        raise SystemExit(f"With no Docker engine, {name} needs `{tool}` on PATH.")


if __name__ == "__main__":  # Builds ahead of the first use.
    for program in (collector, jaeger, alertmanager):
        print(program())
