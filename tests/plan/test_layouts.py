import json

import pytest

from meshtrace.cli import main

QWEN_7B = "14.1GB --bits 16 --layers 28 --kv-heads 4 --head-dim 128 --context 400 --device A40"


@pytest.fixture
def plan(capsys):
    def planned(flags):
        assert main(["plan", *QWEN_7B.split(), *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return planned


def step_ms(found):
    return 1e3 / found["speed"]["expected"]["tokens_per_s"]


def test_a_slow_link_costs_a_batch_far_more_than_one_sequence(plan):
    """IsseiHasegawa/vLLM-experiment logged 20.5 ms for 35 sequences on four A40s without peer-to-peer."""
    alone, batch = (
        [step_ms(plan(f"--gpus 4 --sequences {count} --link {link}")) for link in ("nvlink", "host")]
        for count in (1, 35)
    )
    assert alone[1] < 1.05 * alone[0] and batch[1] > 1.35 * batch[0]
    assert batch[1] == pytest.approx(20.5, rel=0.15)


def test_a_pipeline_s_stages_add_memory_and_no_speed(plan):
    staged, one_stage = plan("--gpus 4 --pipeline-parallel 2"), plan("--gpus 2")
    assert step_ms(staged) == step_ms(one_stage)
    assert staged["device"]["gpus"] == 4


def test_data_parallel_ranks_divide_the_sequences(plan):
    ranks, one = plan("--data-parallel 4 --sequences 64"), plan("--sequences 16")
    assert (ranks["memory"], ranks["speed"]) == (one["memory"], one["speed"])


def test_stages_must_divide_the_gpus(capsys):
    assert main(["plan", *QWEN_7B.split(), "--gpus", "4", "--pipeline-parallel", "3"]) == 2
    assert "must divide --gpus" in capsys.readouterr().err
