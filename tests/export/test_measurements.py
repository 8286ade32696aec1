from dataclasses import replace

from meshtrace.export import names
from meshtrace.export.attributes import of_request, of_span
from meshtrace.export.measurements import MOST_LABEL_VALUES, Measurements
from meshtrace.records.journal import Line
from meshtrace.records.model import SettingChange
from meshtrace.records.prompts import PromptCache
from meshtrace.records.timeline import ModelCall, Span
from meshtrace.records.verdict import Action, Delay
from tests.support.journals import request

ENGINE = "http://gpu1:8000"
CALL = ModelCall("vllm", "chat", "m", ENGINE, cache=PromptCache(10, 900, 90, "digits"), engine_s=1.5)


def judged(**verdict):
    found = Line(request(("decode", 0, 2), name="chat")).entry().assessment
    return replace(found, diagnosis=replace(found.diagnosis, **verdict))


def setting(proposed):
    change = SettingChange("--threads", "8", str(proposed))
    return Action("threads", "Set them: it has 2 cores", 1, 1, 1, "measured", "setting", change)


def series(points, metric):
    return {labels: value for one, labels, value in points if one is metric}


def test_a_call_counts_for_its_agent_s_engine_time_and_prompt_tokens():
    points = list(Measurements({}).of_use("chat", CALL))
    assert names.ENGINE_TIME.prometheus_name == "meshtrace_engine_seconds_total"
    assert names.PROMPT_TOKENS.prometheus_name == "meshtrace_prompt_tokens_total"
    assert series(points, names.ENGINE_TIME) == {("chat", "gpu1", "8000"): 1.5}
    assert series(points, names.PROMPT_TOKENS) == {
        ("chat", "hit"): 10,
        ("chat", "miss"): 900,
        ("chat", "new"): 90,
    }
    assert series(points, names.MISSED_TOKENS) == {("chat", "digits"): 900}


def test_what_is_not_known_of_a_call_has_no_series():
    assert list(Measurements({}).of_use("chat", replace(CALL, cache=None, engine_s=None))) == []


def test_a_delay_counts_against_the_agent_that_was_ahead_unless_it_is_the_same():
    points = Measurements({}).of_verdict(judged(delays=(Delay("batch", ENGINE, 6), Delay("chat", ENGINE, 1))))
    assert series(points, names.DELAY_CAUSED) == {("batch", "gpu1", "8000"): 6}


def test_the_fix_is_a_label_whose_values_are_bounded_and_stay_useful():
    measurements = Measurements({})
    fixes = [
        labels[2:]
        for proposed in range(1, 2 * MOST_LABEL_VALUES)
        for labels in series(
            measurements.of_verdict(judged(actions=(setting(proposed),))), names.FIX_REQUESTS
        )
    ]
    assert (fixes[1], fixes[-1]) == (("setting", "Set --threads 2 (now 8)"), ("setting", "Change --threads"))
    assert len(set(fixes)) == MOST_LABEL_VALUES + 1
    healthy = judged(actions=(Action("nothing_to_fix", "Nothing to fix"),))
    assert series(measurements.of_verdict(healthy), names.FIX_REQUESTS) == {}


def test_a_fix_s_label_leaves_out_the_reason_and_its_figures():
    action = Action("cache", "Keep it (llama-server: --cache-ram): 93% missed", kind="code")
    ((*_, fix),) = series(Measurements({}).of_verdict(judged(actions=(action,))), names.FIX_REQUESTS)
    assert fix == "Keep it (llama-server: --cache-ram)"


def test_spans_have_the_fix_and_the_cache_as_attributes_that_can_be_searched():
    root = of_request(judged(actions=(setting(2),)), None)
    assert (root["meshtrace.fix.kind"], root["meshtrace.fix.setting.name"]) == ("setting", "--threads")
    assert root["meshtrace.fix.setting.proposed"] == "2"
    _, call = of_span(Span("chat m", "model_call", "other", 0, 1, 0, call=CALL))
    assert (call["meshtrace.cache.miss_tokens"], call["meshtrace.cache.reason"]) == (900, "digits")
