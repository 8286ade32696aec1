import re

import pytest

from tests.support import real_engines
from tests.support.journals import write
from tests.support.real_engines import http
from tests.support.scrapes import Page

ESSAY = {
    "name": "essay",
    "prompt": "Write a long guide to saving for retirement, in ten detailed numbered steps.",
}


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("context", [1024, 4096, 8192])
def test_the_kv_figure_is_what_llama_server_allocates(as_json, tmp_path, context, cache_type):
    cache = ("-c", context, "-ctk", cache_type, "-ctv", cache_type, "-fa", "on")
    with real_engines.llama_server(*cache, "--verbose", "--log-file", tmp_path / "log"):
        memory = as_json("plan", real_engines.gguf("Q8_0"), "--context", context, "--cache-type", cache_type)[
            "memory"
        ]
    allocated_mib = float(
        re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", (tmp_path / "log").read_text(errors="replace"))[
            -1
        ]
    )
    assert memory["kv_per_sequence"]["value"] / 2**20 == pytest.approx(allocated_mib, rel=0.02)
    assert memory["observed"]["context_tokens"] == context


@pytest.mark.parametrize("name", ["ollama", "llama"])
def test_a_reduced_matrix_moves_from_decode_to_prefill_to_queue(request, as_json, tmp_path, name):
    server = request.getfixturevalue(name)
    matrix = ("--input-tokens", "80,256", "--output-tokens", "4,64", "--concurrency", "1,4", "--requests", 2)
    results = as_json(
        "bench",
        "--url",
        server.url,
        "--tasks",
        write(tmp_path / "tasks", [ESSAY]),
        *matrix,
        "--output",
        tmp_path / "out",
    )
    phases = {
        (cell["input_tokens"], cell["output_tokens"], cell["load"]): cell["verdict"]["phase"]
        for cell in results["cells"]
    }
    # Between these two corners, which of the two is longer depends on the machine.
    assert (phases[80, 64, "1 at once"], phases[256, 4, "1 at once"]) == ("decode", "prefill")
    assert [phase for (*_, load), phase in phases.items() if load == "4 at once"] == ["engine_queue"] * 4
    for cell in results["cells"]:
        assert cell["accepted"] == cell["attempted"]
        assert cell["counted_input_tokens"] == pytest.approx(cell["input_tokens"], rel=0.1)
    assert results["settings"]["digest"].startswith("sha256:")
    assert results["first_request"]["cold"] == (name == "ollama")


def test_tokens_a_second_agree_with_llama_server_s_own_counters(as_json, llama, tmp_path):
    def counters():
        page = Page(http(f"{llama.url}/metrics").decode())
        return [page.value(f"llamacpp:tokens_predicted_{name}") for name in ("total", "seconds_total")]

    before = counters()
    matrix = ("--input-tokens", 64, "--output-tokens", 64, "--concurrency", 1, "--requests", 16)
    results = as_json(
        "bench",
        "--url",
        llama.url,
        "--tasks",
        write(tmp_path / "tasks", [ESSAY]),
        *matrix,
        "--output",
        tmp_path / "out",
    )
    tokens, seconds = (now - then for now, then in zip(counters(), before, strict=True))
    print(f"bench {results['cells'][0]['decode_tokens_per_s']:.1f}, the engine {tokens / seconds:.1f}")
    assert results["cells"][0]["decode_tokens_per_s"] == pytest.approx(tokens / seconds, rel=0.05)


def test_a_prompt_beyond_the_context_makes_an_invalid_cell(as_json, llama, tmp_path):
    matrix = ("--input-tokens", "8k", "--output-tokens", 8, "--concurrency", 1, "--requests", 2)
    (cell,) = as_json("bench", "--url", llama.url, *matrix, "--output", tmp_path / "out")["cells"]
    assert "longer than its context" in cell["invalid"]
