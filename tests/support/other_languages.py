"""curl, the `openai` package for Node, and Go's net/http, each asking through the proxy."""

import json
import shutil
import subprocess

from tests.support import real_engines
from tests.support.proxied import proxy
from tests.support.traced import ROOT, calls

_APPS = ROOT / "tests/e2e/apps"
_OPENAI_FOR_NODE = "openai@5"


def _commands(folder):
    node = real_engines.CACHE / "node"
    if not (node / "node_modules/openai").exists():
        subprocess.run(["npm", "install", "--silent", "--prefix", node, _OPENAI_FOR_NODE], check=True)
    shutil.copy(_APPS / "client.mjs", node)
    subprocess.run(["go", "build", "-o", folder / "client", _APPS / "client.go"], check=True)
    curl = 'curl --silent --fail --noproxy "*" --json "$1" "$0/v1/chat/completions"'
    return {
        "OpenAI": ["node", node / "client.mjs"],
        "curl": ["sh", "-c", curl],
        "Go-http-client": [folder / "client"],
    }


def check_their_verdicts(server, folder):
    commands, messages = (
        _commands(folder),
        [{"role": "user", "content": "Write a long guide to saving, in ten steps."}],
    )
    body = json.dumps({"model": server.model, "messages": messages, "max_tokens": 32, "temperature": 0})
    with proxy(server.url, folder / "journal") as before:
        # The first few teach it the speeds of an engine that gives no timings.
        for command in (*[commands["OpenAI"]] * 4, *commands.values()):
            # Node compiles in background threads, which would take the engine's cores.
            asking = ["nice", "-n", "19", *command, before.url, body]
            assert subprocess.run(asking, check=True, capture_output=True).stdout
        entries = before.entries(7)[4:]
    assert [entry["name"] for entry in entries] == list(commands)
    for entry in entries:
        assert (entry["outcome"], entry["diagnosis"]["phase"]) == ("accepted", "decode"), calls(entry)
        assert entry["diagnosis"]["cause"] in ("compute", "saturated"), entry["diagnosis"]
