import pytest

from meshtrace.performance.baselines import Observations


def learnt(*points, into=None):
    observations = into or Observations()
    for context_tokens, seconds in points:
        observations.add(context_tokens, seconds, observations.usual())
    return observations


def test_the_step_grows_with_the_context_and_one_odd_call_moves_nothing():
    calls = [(tokens, 0.02 + 1e-5 * tokens) for tokens in (100, 600, 2500)] * 4
    usual = learnt((100, 0.029), *calls).usual()
    assert usual.at(1500) == pytest.approx(0.035, rel=0.02)


def test_calls_of_one_length_give_no_slope():
    assert learnt((100, 0.02), (130, 0.024), (110, 0.021)).usual().seconds_per_context_token == 0


def test_it_is_bounded():
    assert len(learnt(*((7 * call, 0.02) for call in range(1000))).points) < 70


def test_a_regression_becomes_usual_only_after_many_calls():
    observations = learnt(*[(100, 0.02)] * 9, *[(100, 0.05)] * 50)
    assert observations.usual().seconds == 0.02
    assert learnt(*[(100, 0.05)] * 60, into=observations).usual().seconds == 0.05
