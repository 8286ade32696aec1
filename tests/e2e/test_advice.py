"""The first action's setting is applied blindly to a real engine. Nothing is timed."""

import pytest

import meshtrace
from benchmarks.advice import servers, workloads


def ask(engine, launch, workload):
    with servers.started(engine, launch) as client:
        works = workload(client)
        for _ in range(2):  # The first may load the model.
            work = next(works)
            with meshtrace.request(workloads.AGENT) as request:
                work()
            diagnosis = request.diagnosis
        return diagnosis


@pytest.mark.parametrize(
    ("engine", "name", "value", "workload"),
    [
        ("ollama", "OLLAMA_MAX_LOADED_MODELS", "1", workloads.retrieval),
        ("ollama", "keep_alive", "0", workloads.few_words),
    ],
)
def test_the_proposed_setting_ends_the_loads(engine, name, value, workload):
    meshtrace.init(console=False)
    wrong = servers.healthy(engine).with_setting(name, value)
    change = ask(engine, wrong, workload).actions[0].setting
    assert (change.name, change.current) == (name, value)
    assert "model_load" not in {part.phase for part in ask(engine, wrong.changed(change), workload).breakdown}
