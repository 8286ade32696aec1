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


@dataclass
class Monitor:
    url: str
    engine_url: str


@dataclass
class Release:
    tree: Path  # It holds the package and pyproject.toml.
    home: Path  # The working folder and the cache of every process.

    @classmethod
    def of_commit(cls, commit, home):
        tree = home / commit
        tree.mkdir()
        archive = ["git", "archive", commit, "meshtrace", "pyproject.toml"]
        packed = subprocess.run(archive, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=tree, input=packed, check=True)
        return cls(tree, home)

    @classmethod
    def copy_of_today(cls, home):
        tree = home / "copy"
        shutil.copytree(ROOT / "meshtrace", tree / "meshtrace")
        shutil.copy(ROOT / "pyproject.toml", tree)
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

    def _python(self, module, *arguments, **env):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        env = os.environ | self._variables(**env)
        done = subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    def _variables(self, **more):
        own = {"PYTHONPATH": f"{self.tree}{os.pathsep}{ROOT}", "XDG_CACHE_HOME": self.home / "cache"}
        return {name: str(value) for name, value in (own | more).items()}
