"""The misconfigurations. Each is one setting of a healthy engine, with a workload that feels it."""

import os
from typing import NamedTuple

CORES = len(os.sched_getaffinity(0))


class Case(NamedTuple):
    engine: str
    # A flag, a VARIABLE or a request's option, with its value. "" is a flag's that takes none.
    wrong: dict[str, object]
    workload: str  # A function of workloads.py.
    beside: dict[str, object] | None = None  # Settings that the healthy engine has too.

    @property
    def name(self):
        settings = " ".join(f"{name} {value}".strip() for name, value in self.wrong.items())
        return f"{self.engine} {settings}"


# These were known while the rules were written.
KNOWN = [
    Case("llama-server", {"--threads": 4 * CORES}, "answer"),
    Case("llama-server", {"--threads": 1}, "document"),
    Case("llama-server", {"--ubatch-size": 2}, "document"),
    Case("llama-server", {"--no-cache-prompt": ""}, "chat"),
    Case("llama-server", {"--cache-ram": 0}, "chats", beside={"--parallel": 1}),
    Case("llama-server", {"--parallel": 1}, "question_during_an_essay"),
    Case("llama-server", {"--sleep-idle-seconds": 1}, "occasional"),
    Case("ollama", {"num_thread": 2 * CORES}, "few_words"),
    Case("ollama", {"num_ctx": 384}, "chat"),
    Case("ollama", {"OLLAMA_KEEP_ALIVE": 0}, "few_words"),
    Case("ollama", {"OLLAMA_MAX_LOADED_MODELS": 1}, "retrieval"),
    Case("vllm", {"--no-enable-prefix-caching": ""}, "chat"),
    Case("vllm", {"--max-num-seqs": 1}, "question_during_an_essay"),
    Case("vllm", {"--dtype": "float32"}, "document"),
]
# These were written after the rules, and are scored apart.
UNSEEN = [
    Case("llama-server", {"--threads-batch": 1}, "document"),
    Case("llama-server", {"--batch-size": 2}, "document"),
    Case("llama-server", {"cache_prompt": "false"}, "chat"),
    Case("llama-server", {"--no-cont-batching": ""}, "question_during_an_essay"),
    Case("llama-server", {"--cache-type-k": "q4_0", "--cache-type-v": "q4_0"}, "chat"),
    Case("llama-server", {"--cpu-mask": "0x1"}, "answer"),
    Case("ollama", {"num_batch": 2}, "document"),
    Case("ollama", {"num_thread": 1}, "document"),
    Case("ollama", {"OLLAMA_CONTEXT_LENGTH": 384}, "chat"),
    Case("ollama", {"keep_alive": "1s"}, "occasional"),
    Case("vllm", {"OMP_NUM_THREADS": 4 * CORES}, "answer"),
    Case("llama-server", {"--cache-ram": 1}, "chats", beside={"--parallel": 1}),
    Case("llama-server", {"--flash-attn": "off"}, "chat"),
    Case("llama-server", {"--no-repack": ""}, "document"),
    Case("vllm", {"OMP_NUM_THREADS": 1}, "document"),
    Case("vllm", {"--max-num-batched-tokens": 8}, "document", beside={"--max-num-seqs": 8}),
]
# Every engine is also a healthy control on these.
EVERYDAY = ("answer", "document", "chat")
