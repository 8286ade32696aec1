"""A real coding agent, through the proxy, to a real engine."""

import json
import os
import select
import socket
import subprocess

from tests.support import coding_agent, pods, real_engines
from tests.support.proxied import proxy
from tests.support.traced import calls, tree

STEPS = 3
EXAMPLE = '<tool_call>{"name": "bash", "arguments": {"command": "ls"}}</tool_call>'
# The engine's grammar then lets the tiny model run this command and no other.
ONLY_LS = {"type": "object", "properties": {"command": {"enum": ["ls"]}}, "required": ["command"]}


def settings(base_url):
    forced = {"tools": [{"type": "function", "function": {"name": "bash", "parameters": ONLY_LS}}]}
    asked = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 64, "temperature": 0}
    return {
        "agent": {
            "system_template": f"Always answer {EXAMPLE}",
            "instance_template": "{{task}}",
            "step_limit": STEPS,
        },
        "environment": {"cwd": "/project"},
        "model": {"model_kwargs": {"api_base": base_url, "api_key": "none", "extra_body": forced, **asked}},
    }


def test_its_tool_loop_is_one_request_under_the_name_in_its_base_url(tmp_path):
    program, project = coding_agent.program(), tmp_path / "project"
    under = pods.unprivileged(tmp_path, {"/project": project}, [program.parents[1]])
    with (
        real_engines.llama_server_with_tools("--threads", "1") as engine,
        proxy(engine.url, tmp_path / "journal.jsonl") as before,
        socket.create_server(("127.0.0.1", 0)) as elsewhere,
    ):
        base_url = f"{before.url}/meshtrace/agent/mini/session/first-task/v1"
        (project / "mini.yaml").write_text(json.dumps(settings(base_url)))
        (project / "canary.py").touch()
        env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{elsewhere.getsockname()[1]}")
        env |= {"NO_PROXY": "127.0.0.1", "PATH": os.environ["PATH"], "MSWEA_CONFIGURED": "1"}
        env |= {"HOME": "/project", "TMPDIR": "/project", **coding_agent.OFFLINE}
        options = ["--model=openai/smol", "--agent-class=default", "--config=/project/mini.yaml"]
        options += ["--task=Where do I start?", "--output=/project/steps.json"]
        subprocess.run(
            [*under, program, *options], env=env, stdin=subprocess.DEVNULL, check=True, timeout=180
        )
        assert not select.select([elsewhere], [], [], 0)[0], "it called another host"
        before.process.terminate()  # The last reply may have asked for a tool, whose result will never come.
        before.process.wait(60)
        entries = sorted(before.entries(1), key=lambda entry: entry["started_at"])

    # By the agent's own log. A reply in which the tiny model calls no tool ends the loop.
    log = (project / "steps.json").read_text()
    replies = [one for one in json.loads(log)["messages"] if "response" in one.get("extra", {})]
    loop_calls = next((at for at, one in enumerate(replies, 1) if not one.get("tool_calls")), STEPS)
    assert loop_calls > 1 and sum(len(calls(entry)) for entry in entries) == STEPS
    assert [name for name, _ in tree(entries[0])] == [*["chat smol", "bash"] * (loop_calls - 1), "chat smol"]
    assert {(one["name"], one["session"], one["outcome"]) for one in entries} == {
        ("mini", "first-task", "accepted")
    }
    first, second, *_ = (one["call"] for one in calls(entries[0]))
    assert second["cached_tokens"] >= first["input_tokens"] / 2
    assert {"prefill", "decode", "tool"} <= entries[0]["phases_s"].keys()
    assert "canary.py" in log and "canary" not in json.dumps(entries)
