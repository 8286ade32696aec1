"""Servers and models that look like others. Their replies and pages follow each one's source or manual."""

import json
import sys
from pathlib import Path

import pytest

import meshtrace
from meshtrace import engines
from meshtrace.discovery.engine_load import parse_load
from meshtrace.engines.metadata import Metadata
from meshtrace.protocols.frames import Frames
from meshtrace.protocols.routes import ROUTES
from tests.support.canned_engine import MESSAGES, Answer, recorded
from tests.support.exchanges import Client, whole
from tests.support.model_files import write_folder, write_gguf
from tests.support.real_engines import free_port, http, serving
from tests.support.traced import ROOT, Traced, calls

CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64, "dtype": "bfloat16"}
LM_STUDIO = "/api/v1/chat"
STATS = {
    "input_tokens": 329,
    "total_output_tokens": 41,
    "reasoning_output_tokens": 10,
    "tokens_per_second": 40,
    "time_to_first_token_seconds": 0.5,
}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path, CONFIG, {"layers.0.weight": 1000})


def page(*entries):
    return json.dumps({"data": entries}).encode()


def ollama_call(engine, tmp_path, model, **asked):
    traced = Traced(tmp_path / "journal")
    http(f"{engine.url}/api/chat", {"model": model, "messages": MESSAGES, "stream": False, **asked})
    return calls(traced.one())[0]["call"]


@pytest.mark.parametrize(
    ("shown", "options", "drafted"),
    [
        ({"modelfile": "FROM /blobs/a\nDRAFT /blobs/b\n"}, {}, True),
        ({"parameters": "draft_num_predict              2"}, {}, True),
        ({}, {"draft_num_predict": 2}, True),
        ({"modelfile": "FROM /blobs/a\nDRAFT /blobs/b\n"}, {"draft_num_predict": 0}, False),
        ({}, {}, False),
    ],
)
def test_with_a_draft_model_ollama_s_tokens_are_not_its_steps(engine, tmp_path, shown, options, drafted):
    engine.pages["/api/show"] = json.dumps(json.loads(engine.pages["/api/show"]) | shown).encode()
    call = ollama_call(engine, tmp_path, "smol", options=options)
    assert (bool(call.get("drafted")), call.get("decode_steps") is None) == (drafted, drafted)
    assert call["weight_bytes"]


@pytest.mark.parametrize(
    ("model", "mark"),
    [("gpt-oss:120b-cloud", {}), ("glm-4.6:cloud", {}), ("copy", {"remote_host": "https://ollama.com:443"})],
)
def test_a_cloud_model_is_hosted_and_is_asked_nothing(engine, tmp_path, model, mark):
    engine.answers.append(Answer(json.dumps(json.loads(recorded("ollama-chat.json")) | mark).encode()))
    call = ollama_call(engine, tmp_path, model)
    assert call["is_hosted"] and not call.get("weight_bytes")
    assert not {"/api/show", "/api/ps"} & set(engine.looked_up)


@pytest.mark.parametrize("model", ["word-cloud", "word-cloud:7b", "cloud", "host:5000/a-cloud"])
def test_only_a_tag_makes_a_model_a_cloud_one(model):
    assert not engines.is_hosted(model)


def test_a_lora_adapter_has_its_base_model_s_facts(engine, folder):
    base = {"id": "smol", "owned_by": "vllm", "root": str(folder), "max_model_len": 4096, "parent": None}
    engine.pages = {"/v1/models": page(base, {**base, "id": "sql", "root": "/lora", "parent": "smol"})}
    facts = engines.named("vllm").look_up(Metadata(engine.url, Path, ("vllm", "serve")), "sql")
    assert (facts.step_bytes, facts.context_tokens) == (1000, 4096)


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_sglang_s_layout_role_and_drafts_are_on_its_command_line(engine, role):
    engine.pages = {"/v1/models": page({"id": "m"})}
    command = f"sglang serve --tp 2 --disaggregation-mode {role} --speculative-algorithm EAGLE3"
    server = engines.named("sglang")
    facts = server.look_up(Metadata(engine.url, Path, tuple(command.split())), "m")
    assert (server.layout(facts, 2).tensor, server.receives_kv(facts)) == (2, role == "decode")
    assert server.drafts(facts.settings)


@pytest.mark.parametrize(
    "series",
    [
        {'priority=""': 12, 'priority="0"': 9, 'priority="5"': 3},
        {'tp_rank="0"': 12, 'tp_rank="1"': 12},
        {'dp_rank="0",tp_rank="0"': 7, 'dp_rank="1",tp_rank="1"': 5},
    ],
    ids=["by priority", "by every rank", "by replica"],
)
def test_sglang_s_series_count_each_sequence_once(series):
    lines = (f"sglang:num_running_reqs{{{labels}}} {value}\n" for labels, value in series.items())
    assert parse_load("".join(lines)).running == 12


@pytest.mark.parametrize(
    ("owner", "name"), [("tensorrt_llm",) * 2, ("vllm",) * 2, ("me", engines.UNKNOWN.name)]
)
def test_a_version_page_does_not_make_a_server_vllm(engine, owner, name):
    engine.pages = {"/version": b'{"version": "1.2.0"}', "/v1/models": page({"id": "m", "owned_by": owner})}
    assert engines.answering(Metadata(engine.url)).name == name


@pytest.mark.parametrize(("per_step", "steps"), [(None, 99), (1.0, 99), (2.5, 39)])
def test_tensorrt_llm_is_known_by_its_reply_which_gives_its_steps(per_step, steps):
    reply = json.loads(whole(9, 100, timings={}))
    reply["choices"][0]["avg_decoded_tokens_per_iter"] = per_step
    frames = [{"choices": [{"delta": {"content": "a"}}]}] * 40 + [reply]
    call = Client().call(b"".join(b"data: %s\n\n" % json.dumps(one).encode() for one in frames), 2, 0.1).call
    assert call.engine == "tensorrt_llm"
    assert per_step is None or call.decode_steps == steps


@pytest.mark.parametrize("start", ["python /bin/trtllm-serve", "trtllm-serve serve"])
def test_tensorrt_llm_s_model_and_settings_are_on_its_command_line(engine, folder, start):
    command = tuple(f"{start} {folder} --max_batch_size 8 --tp_size 2".split())
    server = engines.of_command(command)
    facts = server.look_up(Metadata(engine.url, Path, command), "m")
    assert (facts.step_bytes, facts.slots, engine.looked_up) == (1000, 8, [])
    assert server.change("slots", 16, facts).name == "--max_batch_size"


def lm_studio_result(*kinds, **stats):
    output = [{"type": kind, "content": "text"} for kind in kinds]
    return {"model_instance_id": "m", "output": output, "stats": STATS | stats}


def stages_s(analysed):
    return {phase: round((end - start) / 1e9, 2) for phase, start, end, *_ in analysed.layout.stages}


def test_lm_studio_s_native_reply_gives_its_stages():
    reply = json.dumps(lm_studio_result("message", model_load_time_seconds=3)).encode()
    found = Client().call(reply, 4.5, asked={"input": "Hi"}, path=LM_STUDIO)
    assert (found.call.engine, found.call.input_tokens, found.call.decode_steps) == ("lm_studio", 329, 40)
    assert stages_s(found) == {"model_load": 3, "prefill": 0.5, "decode": 1}


def test_lm_studio_s_own_tool_calls_are_not_taken_for_a_queue():
    reply = json.dumps(lm_studio_result("tool_call", "message")).encode()
    assert "engine_queue" not in stages_s(Client().call(reply, 9, asked={"input": "Hi"}, path=LM_STUDIO))


def test_lm_studio_s_stream_is_a_model_call_whose_reasoning_is_no_answer(engine, tmp_path):
    frames = [
        {"type": "chat.start", "model_instance_id": "m"},
        *[{"type": "reasoning.delta", "content": "So"}] * 10,
        {"type": "reasoning.end"},
        {"type": "message.delta", "content": "Hello"},
        {"type": "message.end"},
        {"type": "chat.end", "result": lm_studio_result("reasoning")},
    ]
    body = "".join(f"event: {one['type']}\ndata: {json.dumps(one)}\n\n" for one in frames).encode()
    engine.answers.append(Answer(body))
    traced = Traced(tmp_path / "journal")
    http(engine.url + LM_STUDIO, {"model": "m", "input": "Hi", "stream": True})
    (span,) = calls(entry := traced.one())
    assert (span["call"]["engine"], span["call"]["output_tokens"]) == ("lm_studio", 41)
    assert entry["outcome"] == "accepted"
    followed = Frames(ROUTES[LM_STUDIO], "text/event-stream")
    for at_ns, piece in enumerate(body.split(b"\n\n")):
        followed.feed(piece + b"\n\n", at_ns)
    followed.finish()
    assert (followed.first_token_ns, followed.first_text_ns, followed.last_token_ns) == (1, 12, 12)


def test_another_service_on_lm_studio_s_path_is_no_model_call_and_no_failure(engine, tmp_path):
    engine.answers.append(Answer(b'{"answer": "Hello"}'))
    traced = Traced(tmp_path / "journal")
    with meshtrace.request():
        http(engine.url + LM_STUDIO, {"model": "m", "input": "Hi"})
    assert calls(entry := traced.one()) == []
    assert {span.get("outcome", "accepted") for span in entry["spans"]} == {"accepted"}


_MODEL_RUNNER = """
import subprocess, sys
from tests.support.canned_engine import CannedEngine
port, program, model = sys.argv[1:]
children = [
    subprocess.Popen([sys.executable, program, "--model", path, *more], stdin=-1, stdout=-1)
    for path, more in (("embedder.gguf", ["--embeddings"]), (model, []))
]
for child in children:
    child.stdout.readline()
server = CannedEngine(int(port))
server.pages = {"/engines/status": b"{}"}
server.serve_forever()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_docker_model_runner_s_hardware_and_model_are_its_child_s(tmp_path):
    (tmp_path / "model-runner").write_text(_MODEL_RUNNER)
    (tmp_path / "llama-server").write_text("import sys; print(flush=True); sys.stdin.read()")
    model = write_gguf(tmp_path / "m.gguf", {"general.architecture": "a"}, {"blk.0.w": ((500,), 1)})
    port = free_port()
    command = [sys.executable, tmp_path / "model-runner", port, tmp_path / "llama-server", model]
    url = f"http://127.0.0.1:{port}/engines"
    with serving(command, f"{url}/status", {"PYTHONPATH": str(ROOT)}):
        traced = Traced(tmp_path / "journal")
        http(f"{url}/v1/chat/completions", {"model": "ai/smollm2", "messages": MESSAGES})
        call = calls(traced.one())[0]["call"]
    assert (call["engine"], call["weight_bytes"]) == ("llama.cpp", 1000)
