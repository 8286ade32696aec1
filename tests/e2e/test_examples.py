import re
import signal

import pytest

from meshtrace.cli import terminal
from meshtrace.cli.demo import model_file, models, own_engine
from tests.support import real_engines
from tests.support.real_engines import free_port, http, serving
from tests.support.scrapes import scrape, until
from tests.support.traced import ROOT, calls, read_journal, tree

FOUR_PHASES = ["prefill", "decode", "tool", "admission"]


def check_the_demo(output):
    *loads, fault, fix = re.split(r"^.* ─{5,}$", output, flags=re.MULTILINE)[1:]
    assert [re.findall(r"bound by (\w+)", load)[0] for load in loads] == FOUR_PHASES
    assert re.search(r"1\. Move the time or id", fault) and "prefix_cache_miss" not in fix
    assert re.search(r"Measured: .* before the fix, and .* after it.\nIt saved", fix)


def test_the_demo_on_its_own_engine_with_the_model_that_it_converts(shell, tmp_path):
    model_file.convert(real_engines.model_folder(), file := tmp_path / "smol.gguf")
    check_the_demo(shell("meshtrace", "demo", "--model", file).stdout)
    with own_engine.started(str(file), terminal.console()) as url:
        ask = models.at(url, None, terminal.console())
        assert "Paris" in ask("Be brief.", "What is the capital of France?", 12)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_when_installed_outside_the_checkout(shell, ollama, tmp_path, source):
    if source == "wheel":
        shell("python", "-m", "build", "--installer", "uv", "--outdir", tmp_path)
    wanted = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    shell("uv", "venv", tmp_path / "env")
    shell("uv", "pip", "install", "--python", tmp_path / "env", wanted)
    demo = (tmp_path / "env/bin/meshtrace", "demo", "--engine", ollama.url)
    if source == "wheel":
        check_the_demo(shell(*demo, cwd=tmp_path).stdout)
    else:
        assert "Using smol" in shell(*demo, "--check", cwd=tmp_path).stdout


def test_doctor_finds_the_engines(shell, ollama, llama):
    http(f"{ollama.url}/api/chat", {"model": "smol", "messages": []})
    output = shell("meshtrace", "doctor").stdout
    assert ollama.url in output and llama.url in output
    assert "269 MB per token" in output and "143 MB per token" in output


def test_plain_ollama(shell, ollama):
    done = shell(
        "meshtrace", "run", "--", "python", "examples/plain_ollama.py", "smol", OLLAMA_HOST=ollama.url
    )
    assert done.stdout.strip() and re.match(r"chat smol  \S+ s  bound by \w+", done.stderr)


def test_langgraph(shell, ollama, tmp_path):
    command = (
        "meshtrace",
        "run",
        "--journal",
        tmp_path / "j",
        "--",
        "python",
        "examples/langgraph_agent.py",
        "smol",
    )
    shell(*command, OLLAMA_HOST=ollama.url)
    (entry,) = read_journal(tmp_path / "j")
    assert tree(entry) == [("project", "advisor"), ("chat smol", "advisor")]


def test_transformers(shell, tmp_path):
    shell(
        "python",
        "examples/transformers_model.py",
        real_engines.model_folder(),
        MESHTRACE_JOURNAL=tmp_path / "j",
    )
    cold, warm = read_journal(tmp_path / "j")
    assert ("from_pretrained", "model_load") in tree(cold)
    assert (
        calls(warm)[0]["call"].items()
        >= {"engine": "transformers", "model": "smol", "output_tokens": 32}.items()
    )
    evidence = {one["name"]: one["value"] for one in warm["diagnosis"]["evidence"]}
    assert evidence["bytes_per_step"] == pytest.approx(134.5e6 * 4, rel=0.02)


def test_a_hub_download_in_a_request(shell, tmp_path):
    source = "import meshtrace, huggingface_hub as hub\nwith meshtrace.request(): hub.hf_hub_download"
    source += f"({real_engines.HUB_MODEL!r}, 'tokenizer.json', cache_dir={str(tmp_path)!r})"
    shell("meshtrace", "run", "--journal", tmp_path / "j", "--", "python", "-c", source)
    (entry,) = read_journal(tmp_path / "j")
    assert [span["size_bytes"] > 1e6 for span in entry["spans"] if span["kind"] == "download"] == [True]


def test_the_fastapi_service(ollama, tmp_path):
    port, metrics_port = free_port(), free_port()
    command = ["meshtrace", "run", "--prometheus-port", metrics_port, "--journal", tmp_path / "j", "--"]
    command += ["uvicorn", "examples.fastapi_service:app", "--port", port]
    env = {"OLLAMA_HOST": ollama.url, "MODEL": "smol"}
    with serving(command, f"http://127.0.0.1:{port}/health", env, cwd=ROOT) as process:
        assert http(f"http://127.0.0.1:{port}/ask/inflation")
        until(lambda: scrape(metrics_port).value("meshtrace_requests_total", agent="/ask/{topic}") == 1)
        http(f"http://127.0.0.1:{port}/ask/tax")
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    entries = read_journal(tmp_path / "j")
    assert [(entry["name"], len(calls(entry))) for entry in entries] == [("/ask/{topic}", 1)] * 2
    assert entries[1]["first_useful_s"] < entries[1]["duration_s"] / 2


def test_the_rag_service_with_no_marker_leaves_little_time_unnamed(tmp_path):
    port, store_port = free_port(), free_port()
    store = f"127.0.0.1:{store_port}"
    command = ["meshtrace", "run", "--console", "--journal", tmp_path / "j", "--"]
    command += ["uvicorn", "examples.rag_service:app", "--port", port]
    with (
        real_engines.llama_server_with_tools() as chat,
        real_engines.llama_server("--embeddings", "--pooling", "mean") as embedder,
        serving(["python", "examples/vector_store.py", store_port], f"http://{store}", cwd=ROOT),
    ):
        env = {"ENGINE_URL": f"{chat.url}/v1", "EMBEDDING_URL": f"{embedder.url}/v1"}
        env |= {"MODEL": "smol", "STORE_URL": f"http://{store}"}
        with serving(command, f"http://127.0.0.1:{port}/docs", env, cwd=ROOT) as process:
            for topic in ("retirement", "a+house", "school"):
                http(f"http://127.0.0.1:{port}/ask?question=How+much+should+I+save+for+{topic}")
            process.terminate()
            process.wait()
    entries = read_journal(tmp_path / "j")
    assert len(entries) == 3
    for entry in entries[1:]:
        assert [name for name, _ in tree(entry)] == [
            "embeddings all-minilm",
            *[store] * 3,
            "chat smol",
            "interest_rate",
            "chat smol",
        ]
        parts = entry["diagnosis"]["breakdown"]
        unnamed = (one for one in parts if one["phase"] == "other" and one["cause"] != "slow_dependency")
        assert sum(one["seconds"] for one in unnamed) < 0.1 * entry["duration_s"]
