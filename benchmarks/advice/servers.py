"""Each engine with its default settings, started as a `Launch` says."""

import contextlib
import json
import os
import shutil
import subprocess

import httpx

from meshtrace.engines.launch import Launch
from meshtrace.protocols.ollama import LOAD_OPTIONS
from tests.support import real_engines
from tests.support.real_engines import CACHE, MODEL

_EMBEDDER, _HUB_EMBEDDER = "minilm", "sentence-transformers/all-MiniLM-L6-v2"


def healthy(engine):
    if engine == "ollama":
        variables = {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1", "OLLAMA_MODELS": str(_ollama_models())}
        return Launch((real_engines.conda_program("ollama", "ollama"), "serve"), variables)
    if engine == "llama-server":
        program, file = real_engines.conda_program("llama.cpp", "llama-server"), real_engines.gguf("Q8_0")
        return Launch((program, "--model", str(file), "--alias", MODEL))
    command = (real_engines.vllm_program(), "serve", str(real_engines.model_folder()))
    # It would compile for minutes, and claim most of the host's memory.
    flags = f"--served-model-name {MODEL} --enforce-eager --max-model-len 4096 --kv-cache-memory-bytes 1G"
    return Launch((*command, *flags.split()), real_engines.VLLM_VARIABLES)


@contextlib.contextmanager
def started(engine, launch):
    port = real_engines.free_port()
    url, variables = f"http://127.0.0.1:{port}", {k: v for k, v in launch.variables.items() if v is not None}
    if engine == "ollama":
        server = real_engines.serving(launch.command, f"{url}/api/version", variables | {"OLLAMA_HOST": url})
    else:
        command = (*launch.command, "--host", "127.0.0.1", "--port", port)
        server = real_engines.serving(command, f"{url}/health", variables, 400)
    fresh = httpx.Limits(max_keepalive_connections=0)  # llama-server hangs up after a stream, unannounced.
    with server, httpx.Client(base_url=url, timeout=600, trust_env=False, limits=fresh) as http:
        yield Client(http, engine == "ollama", launch.request_options)


class Client:
    def __init__(self, http, is_native, options):
        self._http, self._is_native = http, is_native
        values = {name: _as_json(text) for name, text in options.items()}
        self._load_options = {name: values.pop(name) for name in LOAD_OPTIONS if name in values}
        self._options = values

    def chat(self, messages, tokens, on_token=lambda: None):
        body = {"model": MODEL, "messages": messages, "stream": True, **self._options}
        if self._is_native:
            path = "/api/chat"
            body["options"] = {"num_predict": tokens, "temperature": 0, **self._load_options}
        else:
            path = "/v1/chat/completions"
            body |= {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
            body["stream_options"] = {"include_usage": True}
        text = ""
        with self._http.stream("POST", path, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if (line := line.removeprefix("data: ")).startswith("{"):
                    frame = json.loads(line)
                    delta = frame.get("message") or (frame.get("choices") or [{}])[0].get("delta", {})
                    if delta.get("content"):
                        text += delta["content"]
                        on_token()
        return text

    def embed(self, text):
        body = {"model": _EMBEDDER, "input": text, **self._options}
        self._http.post("/api/embed", json=body).raise_for_status()


def _as_json(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def _ollama_models():
    """The chat model, and an embedding model."""
    models, folder = CACHE / "ollama-models-with-embedder", CACHE / _EMBEDDER
    if not (models / "has-embedder").exists():
        from huggingface_hub import snapshot_download

        snapshot = snapshot_download(_HUB_EMBEDDER, allow_patterns=["*.json", "model.safetensors"])
        shutil.copytree(snapshot, folder, dirs_exist_ok=True)  # Ollama refuses the cache's symlinks.
        # `ollama create` sends no subfolder, so the pooling's settings move up.
        config = json.loads((folder / "config.json").read_text()) | {"pooling_mode_mean_tokens": True}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("1_Pooling", "."))
        shutil.copytree(real_engines.ollama_models(), models, dirs_exist_ok=True)
        (models / "Modelfile").write_text(f"FROM {folder}\n")
        with real_engines.ollama(models=models) as server:
            create = [real_engines.conda_program("ollama", "ollama"), "create", _EMBEDDER]
            variables = os.environ | {"OLLAMA_HOST": server.url}
            subprocess.run(create, cwd=models, env=variables, check=True, capture_output=True)
        (models / "has-embedder").touch()
    return models
