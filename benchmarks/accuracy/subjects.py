"""The real engines, behind one way to ask them."""

import contextlib
import functools
import itertools
import json

import httpx

from benchmarks.accuracy.rivals import RivalProcess, is_a_rival
from benchmarks.accuracy.through_proxy import Proxies
from tests.support import real_engines

ESSAY = "Write a long guide to saving for retirement, in ten detailed numbered steps."
ENGINES = ("ollama", "llama-server", "llama-server-4", "transformers", "vllm")


class Served:
    """Calls alternate between streamed and whole replies."""

    conversation = None  # Its number, where the requests take turns among several.

    def __init__(self, name, server):
        self.name = name
        self.server = server
        self.model = server.model
        # A short answer takes about half a second, and a long prompt about three times that.
        self.short_tokens, self.long_lines = (10, 40) if name == "vllm" else (24, 24)
        self.prefill_s = 0.15 if name == "vllm" else 0.04  # By then a short prompt's call is decoding.
        # So many make a step more than twice as long, so that the batch is its largest cause.
        self.crowd = 47 if name == "vllm" else 3
        self._streams = itertools.cycle((True, False))
        # llama-server hangs up after a stream, unannounced.
        url = Proxies.current.url_before(server) if Proxies.current else server.url
        fresh = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.Client(base_url=url, timeout=600, trust_env=False, limits=fresh)

    def ask(self, prompt=ESSAY, tokens=None, stream=None, stop=(), history=None, **options):
        stream = next(self._streams) if stream is None else stream
        if history is None and self.conversation is not None and not is_a_rival.get():
            history, prompt = [prompt, "Who asks?"], f"Customer {self.conversation}. {ESSAY}"
        turns = zip(itertools.cycle(("user", "assistant")), (*(history or ()), prompt))
        body = {"messages": [{"role": role, "content": text} for role, text in turns], "stream": stream}
        tokens = tokens or self.short_tokens
        if self.name == "ollama":
            options |= {"num_predict": tokens, "temperature": 0, **({"stop": stop} if stop else {})}
            return self.post("/api/chat", **body, options=options)
        until = {"stop": stop} if stop else {"ignore_eos": True}
        return self.post("/v1/chat/completions", **body, max_tokens=tokens, temperature=0, **until)

    def ending_after(self, tokens):
        """An answer that is not cut off: it stops at a phrase that it first writes after so many tokens."""
        lines = (
            line.removeprefix("data: ")
            for line in self.ask(tokens=tokens, stream=True, history=()).iter_lines()
        )
        frames = [json.loads(line) for line in lines if line.startswith("{")]
        deltas = (frame.get("message") or frame["choices"][0]["delta"] for frame in frames)
        text = "".join(delta.get("content") or "" for delta in deltas)
        endings = (text[-length:] for length in range(4, len(text) + 1))
        phrase = next(ending for ending in endings if text.find(ending) == len(text) - len(ending))
        return functools.partial(self.ask, tokens=tokens + 2, stop=[phrase], history=())

    def post(self, path, **body):
        if RivalProcess.current and is_a_rival.get():
            return RivalProcess.current.post(self.server.url + path, {"model": self.model, **body})
        headers = Proxies.current and Proxies.current.headers(self.server)
        return self._client.post(path, json={"model": self.model, **body}, headers=headers).raise_for_status()

    def loaded(self):
        return self._client.get("/api/ps").json()["models"]

    def delete(self):
        self._client.request("DELETE", "/api/delete", json={"model": self.model}).raise_for_status()


class InProcess:
    name = "transformers"
    short_tokens, long_lines = 10, 32

    def __init__(self):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(real_engines.model_folder())
        self._model = transformers.AutoModelForCausalLM.from_pretrained(real_engines.model_folder()).float()

    def ask(self, prompt=ESSAY, tokens=None, **options):
        inputs = self._tokenizer(prompt, return_tensors="pt")
        tokens = tokens or self.short_tokens
        self._model.generate(
            **inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, **options
        )

    def ending_after(self, tokens):
        length = len(self._tokenizer(ESSAY)["input_ids"]) + tokens

        def long_enough(token_ids, *_, **__):
            return token_ids.new_full((1,), token_ids.shape[-1] >= length).bool()

        return functools.partial(self.ask, tokens=tokens + 2, stopping_criteria=[long_enough])


@contextlib.contextmanager
def start(name):
    if name == "transformers":
        yield InProcess()
        return
    servers = {
        "ollama": real_engines.ollama,
        "llama-server": real_engines.llama_server,
        "llama-server-4": functools.partial(real_engines.llama_server, default_flags=True),
        "vllm": real_engines.vllm,
    }
    with servers[name]() as server:
        yield Served(name, server)
