"""The three real engines, behind one way to ask them."""

import contextlib
import itertools

import httpx

from tests.support import real_engines

ESSAY = "Write a long guide to saving for retirement, in ten detailed numbered steps."


class Served:
    """Calls alternate between streamed and whole replies."""

    short_tokens = 24

    def __init__(self, name, server):
        self.name = name
        self.server = server
        self.model = server.model
        self._streams = itertools.cycle((True, False))
        # llama-server hangs up after a stream, unannounced.
        fresh = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.Client(base_url=server.url, timeout=600, trust_env=False, limits=fresh)

    def ask(self, prompt=ESSAY, tokens=None, **options):
        body = {"messages": [{"role": "user", "content": prompt}], "stream": next(self._streams)}
        tokens = tokens or self.short_tokens
        if self.name == "ollama":
            self.post("/api/chat", **body, options={"num_predict": tokens, "temperature": 0, **options})
        else:
            self.post("/v1/chat/completions", **body, max_tokens=tokens, temperature=0)

    def post(self, path, **body):
        return self._client.post(path, json={"model": self.model, **body}).raise_for_status()

    def loaded(self):
        return self._client.get("/api/ps").json()["models"]

    def delete(self):
        self._client.request("DELETE", "/api/delete", json={"model": self.model}).raise_for_status()


class InProcess:
    name = "transformers"
    short_tokens = 10

    def __init__(self):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(real_engines.model_folder())
        self._model = transformers.AutoModelForCausalLM.from_pretrained(real_engines.model_folder()).float()

    def ask(self, prompt=ESSAY, tokens=None):
        inputs = self._tokenizer(prompt, return_tensors="pt")
        tokens = tokens or self.short_tokens
        self._model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)


@contextlib.contextmanager
def start(name):
    if name == "transformers":
        yield InProcess()
        return
    with real_engines.ollama() if name == "ollama" else real_engines.llama_server() as server:
        yield Served(name, server)
