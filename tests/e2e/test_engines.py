"""Real Ollama and real llama-server."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import gguf as reference
import pytest

import meshtrace
from meshtrace.engines import ENGINES
from meshtrace.engines.metadata import Metadata
from meshtrace.models import gguf, gguf_facts, safetensors
from tests.support import clients, other_languages, real_engines
from tests.support.clients import ANTHROPIC, COMPATIBLE, MESSAGES, NATIVE
from tests.support.real_engines import http
from tests.support.traced import calls, read_journal, verdict


class Engine:
    def __init__(self, server, path):
        self.server, self.path = server, path
        self.name = "ollama" if path == NATIVE else "llama.cpp"

    def ask(self, tokens, stream=False, messages=MESSAGES, **more):
        """The engine's own seconds of prefill and of decode."""
        body = {"model": "smol", "messages": messages, "stream": stream}
        if self.path == NATIVE:
            body |= {"options": {"num_predict": tokens, "temperature": 0, **more.pop("options", {})}}
        else:
            body |= {"max_tokens": tokens, "temperature": 0}
        reply = http(self.server.url + self.path, body | more)
        last = json.loads([line.removeprefix(b"data: ") for line in reply.splitlines() if b"{" in line][-1])
        if self.path == NATIVE:
            return last["prompt_eval_duration"] / 1e9, last.get("eval_duration", 0) / 1e9
        return last["timings"]["prompt_ms"] / 1e3, last["timings"]["predicted_ms"] / 1e3


@pytest.fixture(params=["ollama", "llama"])
def real(request):
    engine = Engine(
        request.getfixturevalue(request.param), NATIVE if request.param == "ollama" else COMPATIBLE
    )
    engine.ask(2)
    return engine


@pytest.mark.parametrize("stream", [False, True])
def test_prefill_and_decode_are_within_2_percent_of_the_engine_s_own(real, traced, stream):
    fresh = [{"role": "user", "content": f"{uuid.uuid4()} {MESSAGES[0]['content']}"}]
    own = real.ask(32, stream, fresh)
    phases = traced.one()["phases_s"]
    assert (phases["prefill"], phases["decode"]) == pytest.approx(own, rel=0.02)
    assert "model_load" not in phases


@pytest.mark.parametrize("stream", [False, True])
def test_four_callers_on_one_slot(real, traced, stream):
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda _: real.ask(32, stream), range(4)))
    first, *_, third, fourth = sorted(traced.all(), key=lambda entry: entry["duration_s"])
    assert verdict(third) == verdict(fourth) == ("engine_queue", "none", "overload")
    assert first["diagnosis"]["phase"] == "decode"
    assert "model_load" not in fourth["phases_s"]


def test_a_long_answer_shows_its_dram_bandwidth_beside_the_ceiling(real, traced, measured_ceilings):
    real.ask(96)
    diagnosis = traced.one()["diagnosis"]
    evidence = {one["name"]: one["value"] for one in diagnosis["evidence"]}
    assert evidence["dram_ceiling"] == measured_ceilings.dram_bytes_per_s
    rate = evidence.get("undisturbed_step_rate", evidence["step_rate"])
    assert evidence["dram_bandwidth"] == pytest.approx(evidence["bytes_per_step"] * rate, rel=0.01)
    assert 140e6 < evidence["bytes_per_step"] < 280e6


def test_the_financial_agent(real, shell, tmp_path):
    url = real.server.url + ("" if real.path == NATIVE else "/v1")
    arguments = ("--url", url, "--model", "smol", "--callers", 3, "--slots", 1)
    done = shell("python", "examples/financial_agent.py", *arguments, MESHTRACE_JOURNAL=tmp_path / "journal")
    entries = read_journal(tmp_path / "journal")
    assert len(entries) == len(done.stdout.splitlines()) == 3
    assert sum(entry["outcome"] == "rejected" for entry in entries) == done.stdout.count("cannot answer")
    assert all(calls(entry) and "tool" in entry["phases_s"] for entry in entries)
    assert verdict(entries[-1]) == ("admission", "none", "overload")


def test_every_client(real, traced):
    table = clients.table(real.path)
    for name, stream in table:
        clients.ask(name, real.server.url, real.path, stream)
    entries = traced.all()
    assert len(entries) == len(table)
    for entry in entries:
        assert calls(entry)[0]["call"].items() >= {"split": "engine", "output_tokens": 8}.items()
        assert entry["outcome"] == "accepted" and {"prefill", "decode"} <= entry["phases_s"].keys()


def test_a_cold_call_with_a_short_answer_is_model_load(traced):
    with real_engines.ollama() as server:
        for context in (2048, 2048, 1024):
            Engine(server, NATIVE).ask(2, options={"num_ctx": context})
        cold, warm, changed = traced.all()
    assert (verdict(cold), verdict(changed)) == (
        ("model_load", "none", "cold_load"),
        ("model_load", "none", "reload"),
    )
    assert "model_load" not in warm["phases_s"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_lone_caller_under_a_grammar_is_not_overloaded(ollama, traced, stream):
    Engine(ollama, NATIVE).ask(48, stream, format="json")
    assert "engine_queue" not in traced.one()["phases_s"]


@pytest.mark.parametrize(("name", "path"), [("openai", COMPATIBLE), ("anthropic", ANTHROPIC)])
def test_routes_without_timings_are_estimated(real, traced, name, path):
    for stream in (True, True, True, False):
        clients.ask(name, real.server.url, path, stream, tokens=48)
    entries = traced.all()
    assert [entry["diagnosis"]["phase"] for entry in entries[-2:]] == ["decode"] * 2
    last = calls(entries[-1])[0]["call"]
    timed = (real.path, path) == (COMPATIBLE, COMPATIBLE)
    assert (last["split"], last["engine"]) == ("engine" if timed else "estimated", real.name)


def test_ollama_0_24_loads_and_answers_on_every_route(traced):
    with real_engines.ollama(version="0.24") as server:
        for name, path in (("ollama", NATIVE), ("openai", COMPATIBLE), ("anthropic", ANTHROPIC)):
            clients.ask(name, server.url, path, True, tokens=16)
        entries = traced.all()
    assert ["model_load" in entry["phases_s"] for entry in entries] == [True, False, False]
    assert all("decode" in entry["phases_s"] for entry in entries)
    assert {calls(entry)[0]["call"]["engine"] for entry in entries} == {"ollama"}


def test_a_router_s_swap_is_a_load(traced, tmp_path):
    for model, kind in (("first", "Q8_0"), ("second", "Q4_K_M")):
        (tmp_path / f"{model}.gguf").symlink_to(real_engines.gguf(kind))
    with real_engines.llama_router(tmp_path, "--models-max", "1") as server:
        for model in ("first", "second", "second"):
            http(server.url + COMPATIBLE, {"model": model, "messages": MESSAGES, "max_tokens": 2})
        entries = traced.all()
    assert ["model_load" in entry["phases_s"] for entry in entries] == [True, True, False]
    assert "engine_queue" not in entries[1]["phases_s"]


def test_a_prompt_that_ollama_cut(ollama, traced):
    Engine(ollama, NATIVE).ask(
        2, messages=[{"role": "user", "content": "rent " * 400}], options={"num_ctx": 256}
    )
    assert "prompt_truncated" in traced.one()["diagnosis"]["warnings"]


def test_embeddings_are_retrieval(traced):
    with (
        real_engines.llama_server("--embeddings", "--pooling", "mean") as server,
        meshtrace.request(),
        meshtrace.prompt_prep(),
    ):
        for path in ("/v1/embeddings", "/embedding"):
            http(server.url + path, {"model": "smol", "input": "savings"})
    entry = traced.one()
    assert entry["phases_s"].keys() == {"prompt_prep", "other"}
    assert [span.get("outcome") for span in calls(entry)] == [None, None]


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_bytes_per_step_agree_with_the_tensor_table(kind):
    path = real_engines.gguf(kind)
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reference.GGUFReader(path).tensors}
    assert "output.weight" not in sizes  # The model's embeddings are tied, so a step reads every tensor.
    assert gguf.read_facts(path).step_bytes == sum(sizes.values())


def test_every_source_of_facts_agrees(ollama):
    from_file = gguf.read_facts(real_engines.gguf("F16"))
    for other in (
        ENGINES["ollama"].look_up(Metadata(ollama.url), "smol"),
        safetensors.read_facts(real_engines.model_folder()),
    ):
        assert other.step_bytes == pytest.approx(from_file.step_bytes, rel=0.002)
        assert other.kv == from_file.kv


def test_the_table_of_tensor_types_is_ggml_s():
    known = {
        kind: sizes for kind, sizes in reference.GGML_QUANT_SIZES.items() if kind.name != "Q8_1"
    }  # Never stored.
    assert len(known) > 25
    for kind, (values, size_bytes) in known.items():
        assert gguf_facts.tensor_bytes(gguf_facts.TYPE_NAMES.get(kind.value, ""), [values]) == size_bytes, (
            kind.name
        )


def test_clients_in_other_languages_get_their_verdicts_through_the_proxy(real, tmp_path):
    other_languages.check_their_verdicts(real.server, tmp_path)
