"""Runs the commands and the snippets of the README and of docs/, and follows their links."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest

from meshtrace.export import names
from meshtrace.probe.integrations import INTEGRATIONS
from meshtrace.records.timeline import PHASES
from tests.support import real_engines
from tests.support.journals import request, write
from tests.support.real_engines import free_port, http
from tests.support.traced import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTES = [ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *(ROOT / "meshtrace").rglob("README.md")]
SMALL_MATRIX = ["--input-tokens", "96", "--output-tokens", "4", "--requests", "2"]
RUN_UNTIL_STOPPED = (
    "monitor",
    "proxy",
    "gunicorn",
    "--repeat",
    "demo",
)  # The whole demo has tests of its own.


def blocks(language):
    found = (
        re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        for page in PAGES
    )
    return [block for page in found for block in page]


COMMANDS = list(
    dict.fromkeys(re.sub(r"\s+#.*", "", line) for block in blocks("sh") for line in block.splitlines())
)


@pytest.fixture(scope="module")
def reader_s_ollama(tmp_path_factory):
    models = shutil.copytree(real_engines.ollama_models(), tmp_path_factory.mktemp("ollama") / "models")
    with real_engines.ollama(models) as server:
        http(f"{server.url}/api/copy", {"source": "smol", "destination": "llama3.2"})
        yield server


@pytest.fixture
def reader_s_folder(tmp_path, monkeypatch, reader_s_ollama):
    monkeypatch.setenv("OLLAMA_HOST", reader_s_ollama.url)
    entries = [
        request(("decode", 0, 2 + at / 100), bundle=bundle, at_s=60 * at, session="chat-42")
        for at in range(30)
        for bundle in ("v1", "v2")
    ]
    write(tmp_path / "requests.jsonl", entries)
    write(tmp_path / "tasks.jsonl", map(json.loads, blocks("json")))
    (tmp_path / "token").write_text("a secret")
    (tmp_path / "app.py").write_text("def app(environ, start_response): ...")
    (tmp_path / "advisor.py").write_text("def answer(prompt): return 'INR 33,45,564'")
    return tmp_path


@pytest.mark.parametrize("snippet", blocks("python"), ids=lambda snippet: str(len(snippet)))
def test_a_snippet_gives_a_verdict(shell, reader_s_folder, snippet):
    assert "bound by" in shell("python", "-c", snippet, cwd=reader_s_folder).stderr


@pytest.mark.parametrize("line", [line for line in COMMANDS if line.startswith("meshtrace")])
def test_a_command(shell, reader_s_folder, llama, line):
    line = line.replace("http://127.0.0.1:8080", llama.url).replace("9464", str(free_port()))
    line = line.replace("proxy http://127.0.0.1:11434", f"proxy {llama.url} --port {free_port()}")
    command = shlex.split(line.replace("--host 0.0.0.0", f"--port {free_port()}"))
    if command[1] == "bench":
        command += SMALL_MATRIX + ([] if "--rate" in command else ["--concurrency", "1"])
    if not set(command).intersection(RUN_UNTIL_STOPPED):
        assert "Traceback" not in shell(*command, cwd=reader_s_folder).stderr
        return
    env = os.environ | {"GUNICORN_CMD_ARGS": f"--bind 127.0.0.1:{free_port()}"}
    with subprocess.Popen(
        command, cwd=reader_s_folder, env=env, stderr=subprocess.PIPE, text=True
    ) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(4)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1] and process.returncode in (0, 130)


def test_every_make_target_exists(shell):
    text = "".join(page.read_text() for page in (*PAGES, *NOTES))
    targets = set(re.findall(r"(?:^|`)make ([a-z][a-z0-9-]+)", text, re.MULTILINE))
    assert len(targets) > 10
    shell("make", "--dry-run", *targets)


def test_every_link_leads_somewhere():
    for page in (*PAGES, *NOTES):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
            ]


def test_the_reference_is_complete():
    def missing(wanted, page):
        return [name for name in wanted if f"`{name}`" not in (ROOT / "docs" / page).read_text()]

    source = "".join(path.read_text() for path in (ROOT / "meshtrace").rglob("*.py"))
    assert not missing([metric.prometheus_name for metric in names.METRICS], "reference.md")
    assert not missing(INTEGRATIONS, "reference.md")
    assert not missing(re.findall(r'faults\.drop\("(\w+)"', source), "reference.md")
    assert not missing(PHASES, "first-verdict.md")
