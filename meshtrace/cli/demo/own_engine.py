"""The engine that the demo starts where none is running."""

from __future__ import annotations

import contextlib
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
from rich.console import Console

from meshtrace.errors import InputError
from meshtrace.hardware import calibration, ceilings

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("xllamacpp", "gguf", "huggingface_hub")))


@contextlib.contextmanager
def started(model: str | None, console: Console) -> Iterator[str]:
    """Gives its URL."""
    if not is_installed():
        raise InputError(
            "the demo has no engine with a model.\n"
            "Start one, name one with --engine URL, or install llama.cpp: pip install 'meshtrace[demo]'"
        )
    if model and not Path(model).is_file():
        raise InputError(f"no running engine has the model {model!r}, and it is not a GGUF file")
    file = Path(model) if model else _default_file(console)
    threads = min(ceilings.usable_cores(), psutil.cpu_count(logical=False) or 1)
    command = [sys.executable, str(Path(__file__).with_name("llama-server.py")), "--model", str(file)]
    command += ["--alias", file.stem, "--threads", str(threads), "--ctx-size", "4096", "--parallel", "1"]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as server,
    ):
        try:
            if not (url := server.stdout and server.stdout.readline().strip()):
                log.seek(0)
                reason = "".join(log.readlines()[:2]).strip()
                raise InputError(f"llama.cpp ended with status {server.wait()}:\n{reason}")
            yield url
        finally:
            server.kill()


def _default_file(console: Console) -> Path:
    file = calibration.path().with_name(f"{Path(HUB_MODEL).name}.gguf")
    if not file.exists():
        from meshtrace.cli.demo import model_file

        console.print(f"Downloading {HUB_MODEL} (270 MB), once", highlight=False)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=file.parent) as folder:
                draft = Path(folder, file.name)
                model_file.convert(model_file.download(HUB_MODEL), draft)
                draft.replace(file)
        except OSError as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"cannot get {HUB_MODEL}: {reason}\n--model also takes a GGUF file.") from error
    return file
