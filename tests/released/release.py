"""Runs one version of meshtrace as its users do: by the command line, or under a program of theirs."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.real_engines import free_port, serving
from tests.support.traced import ROOT

RECORDINGS = sorted(folder.parent for folder in Path(__file__).parent.glob("*/offers"))
TOKEN = "a-token-for-the-test"
_SHIPPED = ("meshtrace", "pyproject.toml", "collector", "dashboards", "docs/runbook.md")


@dataclass
class Monitor:
    url: str
    engine_url: str


@dataclass
class Release:
    tree: Path  # It holds all that is shipped.
    home: Path  # The working folder and the cache of every process.

    @classmethod
    def of_commit(cls, commit, home):
        tree = home / commit
        tree.mkdir()
        archive = ["git", "archive", commit, *_SHIPPED]
        packed = subprocess.run(archive, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=tree, input=packed, check=True)
        return cls(tree, home)

    @classmethod
    def copy_of_today(cls, home):
        tree = home / "copy"
        for name in _SHIPPED:
            (tree / name).parent.mkdir(exist_ok=True)
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tree / name)
        return cls(tree, home)

    def command(self, *arguments, **env):
        return self._python("meshtrace", *arguments, **env).stdout

    def json(self, *arguments, **env):
        return json.loads(self.command(*arguments, "--json", **env))

    def program(self, name, *arguments, **env):
        return self._python(f"tests.released.programs.{name}", *arguments, **env)

    @contextlib.contextmanager
    def monitor(self):
        port, engine_port = free_port(), free_port()
        command = [sys.executable, "-m", "tests.released.programs.monitor", port, engine_port]
        env = self._variables(MESHTRACE_MONITOR_TOKEN=TOKEN)
        with serving(command, f"http://127.0.0.1:{port}/healthz", env, cwd=self.home):
            yield Monitor(f"http://127.0.0.1:{port}", f"http://127.0.0.1:{engine_port}")

    @contextlib.contextmanager
    def proxy(self, upstream, *options, **env):
        """Gives its address and its process."""
        port = free_port()
        command = [sys.executable, "-m", "meshtrace", "proxy", upstream, "--port", port, *options]
        url, env = f"http://127.0.0.1:{port}", self._variables(MESHTRACE_MONITOR_TOKEN=TOKEN, **env)
        with serving(command, f"{url}/api/ps", env, cwd=self.home) as process:
            yield url, process

    def _python(self, module, *arguments, status=0, **env):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        env = os.environ | self._variables(**env)
        done = subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    def _variables(self, **more):
        own = {"PYTHONPATH": f"{self.tree}{os.pathsep}{ROOT}", "XDG_CACHE_HOME": self.home / "cache"}
        return {name: str(value) for name, value in (own | more).items()}
