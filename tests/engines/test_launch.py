import shlex

import pytest

from meshtrace.engines.launch import Launch
from meshtrace.records.model import SettingChange


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        ("llama-server -t 8 -m 'a b'", ("--threads", "8", "2"), "llama-server -m 'a b' --threads 2"),
        ("llama-server --threads=8 -t -1", ("--threads", "8", "2"), "llama-server --threads 2"),
        (
            "taskset -c 0 llama-server -c 9",
            ("--ctx-size", "9", "64"),
            "taskset -c 0 llama-server --ctx-size 64",
        ),
        ("vllm serve --enforce_eager org/m", ("--enforce-eager", "", None), "vllm serve org/m"),
        (
            "llama-server -np 1 -c 2048",
            ("--parallel", "1", "4", "--ctx-size 8192 --kv-unified"),
            "llama-server --parallel 4 --ctx-size 8192 --kv-unified",
        ),
        (
            "env OLLAMA_KV_CACHE_TYPE=f16 ollama serve",
            ("OLLAMA_KV_CACHE_TYPE", "f16", "q8_0", "OLLAMA_FLASH_ATTENTION=1"),
            "OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1 ollama serve",
        ),
        (
            "ollama serve",
            ("GGML_CUDA_DISABLE_GRAPHS", "1", None),
            "env -u GGML_CUDA_DISABLE_GRAPHS ollama serve",
        ),
    ],
)
def test_a_change_replaces_every_spelling_of_its_setting_and_nothing_else(before, change, after):
    assert str(Launch.from_words(shlex.split(before)).changed(SettingChange(*change))) == after


def test_a_request_s_option_leaves_the_command_alone():
    launch = Launch(("ollama", "serve")).changed(SettingChange("num_ctx", "2048", "8192"))
    assert (str(launch), launch.request_options) == ("ollama serve", {"num_ctx": "8192"})


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("A=1 taskset -c 0 nice llama-server", None),
        ("env -u A B=1 ollama serve", None),
        ("nice env OLLAMA_KEEP_ALIVE=0 ollama serve", "env"),
        ("env -i ollama serve", "env -i"),
        ("/usr/bin/sudo -u ollama ollama serve", "sudo"),
        ("docker exec box ollama serve", "docker"),
        ("ssh box llama-server", "ssh"),
    ],
)
def test_a_launcher_that_would_hide_the_engine_or_its_variables_is_named(command, launcher):
    launch = Launch.from_words(shlex.split(command))
    assert (launch.detached_by, str(launch).endswith(command.removeprefix("env "))) == (launcher, True)
