import pytest

from meshtrace.diagnosis.causes import RULES_BY_PHASE


@pytest.mark.parametrize("phase", RULES_BY_PHASE)
def test_no_two_rules_of_a_phase_have_the_same_place_in_the_order(phase):
    places = [rule.order for rule in RULES_BY_PHASE[phase]]
    assert places == sorted(set(places))
