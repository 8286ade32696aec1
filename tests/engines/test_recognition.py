import json

import pytest

from meshtrace import engines
from meshtrace.engines.command_line import option
from meshtrace.engines.metadata import Metadata
from tests.support.exchanges import Client, whole


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/usr/bin/ollama serve", "ollama"),
        ("llama-server -m a.gguf", "llama.cpp"),
        ("/opt/llama serve -hf a/b", "llama.cpp"),
        ("python3 /venv/bin/vllm serve a/b", "vllm"),
        ("python3.12 -u -X utf8 -m vllm.entrypoints.openai.api_server", "vllm"),
        ("python -m sglang.launch_server --model-path a/b", "sglang"),
        ("python -m llama_cpp.server", "llama-cpp-python"),
        ("python /venv/bin/mlx_lm.server", "mlx-lm"),
        ("python -m mlx_lm server", "mlx-lm"),
        ("python /venv/bin/transformers serve", "transformers"),
        ("python /venv/bin/transformers chat", None),
        ("llama cli", None),
        ("python app.py vllm", None),
        ("ssh ollama", None),
        ("python", None),
        ("", None),
    ],
)
def test_an_engine_is_known_by_its_command_line(command, name):
    assert engines.of_command(command.split()) is engines.ENGINES.get(name)


@pytest.mark.parametrize(
    "command", ["x --max-num-seqs 8", "x --max_num_seqs=8", "x --max-num-seqs 2 --max-num-seqs 8"]
)
def test_an_option_may_be_written_in_several_ways(command):
    assert option(command.split(), "--max-num-seqs") == "8"


def test_sglang_is_known_by_a_field_of_its_own():
    reply = json.loads(whole(9, 5))
    reply["choices"][0]["matched_stop"] = None
    assert Client().call(json.dumps(reply).encode(), 1).call.engine == "sglang"


def test_a_reply_s_own_mark_outweighs_discovery():
    client = Client(engines.ENGINES["vllm"])
    assert client.call(whole(9, 5), 1).call.engine == "vllm"
    assert client.call(whole(9, 5, system_fingerprint="fp_ollama"), 1).call.engine == "ollama"


@pytest.mark.parametrize("name", ["llama.cpp", "ollama", "sglang", "vllm"])
def test_an_engine_is_known_by_a_page_of_its_own(engine, name):
    path, key = engines.ENGINES[name].own_page
    engine.pages = {path: json.dumps({key: "1"}).encode()}
    assert engines.answering(Metadata(engine.url)).name == name


def test_an_unrecognised_server_is_not_asked_for_its_models(engine):
    engine.pages = {}
    assert engines.look_up(engines.UNKNOWN, Metadata(engine.url), "m") is None
    assert engine.looked_up and "/v1/models" not in engine.looked_up
