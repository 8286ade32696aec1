"""A part of `python -m benchmarks.setups`, and llama-server's router."""

import json
import sys

import pytest

from tests.support import real_engines
from tests.support.traced import Traced, calls


@pytest.mark.parametrize(
    "part",
    [
        "--engine ollama --way relay monitor --client openai-streamed",
        "--engine llama-server --way nginx --client openai-whole anthropic",
    ],
)
def test_common_set_ups_get_the_right_verdict(shell, part):
    assert " 0.0% wrong" in shell(sys.executable, "-m", "benchmarks.setups", *part.split()).stdout


def test_a_router_s_swap_is_a_model_load_and_no_lookup_undoes_it(tmp_path):
    (folder := tmp_path / "models").mkdir()
    for kind in ("F16", "Q8_0"):
        (folder / f"{kind}.gguf").symlink_to(real_engines.gguf(kind))
    port, program = real_engines.free_port(), real_engines.conda_program("llama.cpp", "llama-server")
    url = f"http://127.0.0.1:{port}"
    command = [program, "--models-dir", folder, "--models-max", "1", "--port", port, "--metrics"]
    with real_engines.serving(command, f"{url}/health"):
        traced = Traced(tmp_path / "journal")
        for model, tokens in (("F16", 1), ("Q8_0", 1), ("F16", 1), ("F16", 64)):
            story = [{"role": "user", "content": "Write a very long story."}]
            body = {"model": model, "messages": story, "max_tokens": tokens, "temperature": 0}
            real_engines.http(f"{url}/v1/chat/completions", body)
        *swaps, answer = traced.all()
        models = json.loads(real_engines.http(f"{url}/models"))["data"]
    for phases_s in (entry["phases_s"] for entry in swaps):
        assert phases_s["model_load"] > phases_s.get("engine_queue", 0) + phases_s.get("other", 0)
    assert "model_load" not in answer["phases_s"]
    assert calls(answer)[0]["call"]["weight_bytes"] == pytest.approx(270e6, rel=0.02)
    assert [one["id"] for one in models if one["status"]["value"] == "loaded"] == ["F16"]
