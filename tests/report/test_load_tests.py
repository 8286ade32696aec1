"""The layouts are those of llmperf 2, of vLLM 0.32's benchmarks/serve.py, and of GuideLLM 0.3 and 0.8."""

import json

import pytest

LLMPERF = [
    {
        "error_code": code,
        "error_msg": "",
        "inter_token_latency_s": 0.03,
        "ttft_s": first_s,
        "end_to_end_latency_s": latency_s,
        "number_output_tokens": tokens,
        "number_input_tokens": 550,
    }
    for code, first_s, latency_s, tokens in [(None, 0.5, 2, 100), (429, 0, 0, 1), (None, 0.5, 4, 100)]
]
VLLM_SUMMARY = {
    "model_id": "smol",
    "request_rate": "inf",
    "max_concurrency": 8,
    "duration": 6.1,
    "completed": 2,
    "request_throughput": 0.3,
    "total_input_tokens": 1100,
}
VLLM_DETAILS = {
    "input_lens": [550] * 3,
    "output_lens": [100, 0, 100],
    "ttfts": [0.5, 0, 0.5],
    "itls": [[1, 0.5], [], [3, 0.5]],
    "errors": ["", "", ""],  # A server need not give a reason with its status.
}
GUIDELLM_REQUESTS = {
    "successful": [
        {
            "request_latency": latency_s,
            "time_to_first_token_ms": 500,
            "prompt_tokens": 550,
            "output_tokens": 100,
        }
        for latency_s in (2, 4)
    ],
    "errored": [{"request_latency": None, "time_to_first_token_ms": None, "prompt_tokens": 550}],
    "incomplete": [],
    "total": None,
}
STRATEGY = {"strategy": {"type_": "concurrent", "streams": 8}}
TOTALS = {"request_totals": {"successful": 2, "errored": 1, "incomplete": 0, "total": 3}}
GUIDELLM = {"config": STRATEGY, "metrics": TOTALS, "requests": GUIDELLM_REQUESTS}


@pytest.fixture
def saved(tmp_path):
    def save(result):
        (tmp_path / "result.json").write_text(json.dumps(result, indent=4))
        return tmp_path / "result.json"

    return save


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("llmperf", LLMPERF),
        ("vllm bench, 8 at once", VLLM_SUMMARY | VLLM_DETAILS | {"latencies": [2, 0, 4]}),
        ("vllm bench, 8 at once", VLLM_SUMMARY | VLLM_DETAILS),
        ("guidellm concurrent, 8 at once", {"benchmarks": [GUIDELLM]}),
        (
            "guidellm concurrent, 8 at once",
            {"benchmarks": [{"args": STRATEGY, **TOTALS, "requests": GUIDELLM_REQUESTS}]},
        ),
    ],
    ids=["llmperf", "vLLM", "older vLLM", "GuideLLM", "older GuideLLM"],
)
def test_a_load_test_gives_its_outcomes_latencies_and_tokens_with_no_option(
    as_json, saved, tmp_path, name, result
):
    (agent,) = as_json("report", saved(result), "--html", tmp_path / "page", "--what-if", "no queue")[
        "agents"
    ]
    assert (agent["name"], {key: one["count"] for key, one in agent["outcomes"].items()}) == (
        name,
        {"accepted": 2, "error": 1},
    )
    assert agent["latency_s"]["all_attempts"].items() >= {"n": 2, "p50": 2, "max": 4}.items()
    assert agent["latency_s"]["first_useful"].items() >= {"n": 2, "p50": 0.5}.items()
    assert (agent["tokens"]["input"], agent["tokens"]["output"], agent["typical"]) == (1100, 200, None)


def test_each_load_of_a_sweep_is_an_agent_and_a_request_that_its_end_cut_off_has_no_latency(as_json, saved):
    requests = GUIDELLM_REQUESTS | {"incomplete": [{"request_latency": 0.1}]}
    steady = GUIDELLM | {"config": {"strategy": {"type_": "constant", "rate": 2.5}}, "requests": requests}
    agents = {
        one["name"]: one for one in as_json("report", saved({"benchmarks": [GUIDELLM, steady]}))["agents"]
    }
    agent = agents["guidellm constant, 2.5/s"]
    assert (
        len(agents),
        agent["outcomes"]["cancelled"]["count"],
        agent["latency_s"]["all_attempts"]["n"],
    ) == (2, 1, 2)


def test_vllm_s_latencies_are_enough_where_no_failure_can_hide_among_them(as_json, saved):
    (agent,) = as_json("report", saved(VLLM_SUMMARY | {"latencies": [2, 0, 4]}))["agents"]
    assert (agent["attempts"], agent["latency_s"]["accepted"]["n"]) == (3, 2)


@pytest.mark.parametrize(
    ("result", "advice"),
    [
        (VLLM_SUMMARY, "--save-detailed"),
        (VLLM_SUMMARY | {"latencies": [2, 0.1, 4]}, "--save-detailed"),
        (
            {"results_num_completed_requests": 2, "results_end_to_end_latency_s_mean": 3},
            "_individual_responses",
        ),
        ({"benchmarks": [GUIDELLM | {"requests": GUIDELLM_REQUESTS | {"errored": []}}]}, "no sampling"),
        ([LLMPERF[1], LLMPERF[0] | {"end_to_end_latency_s": "2"}], "not a number"),
    ],
    ids=["vLLM", "vLLM with a hidden failure", "llmperf", "GuideLLM", "successes that cannot be read"],
)
def test_a_file_that_lacks_some_of_its_requests_is_refused_with_the_reason(command, saved, result, advice):
    assert advice in command("report", saved(result), status=2)
