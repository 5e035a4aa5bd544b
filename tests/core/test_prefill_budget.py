import pytest

from tepals.core.prefill_budget import PASS_SECONDS, PrefillBudget


def settled(budget, overhead, tokens_a_second):
    for _ in range(30):
        budget.record(budget.tokens, overhead + budget.tokens / tokens_a_second)
    return budget.tokens


@pytest.mark.parametrize(("tokens_a_second", "tokens"), [(50, 128), (1500, 1500 * (PASS_SECONDS - 0.05)), (1e5, 512)])
def test_a_full_pass_comes_to_last_as_long_as_it_should_within_the_bounds(tokens_a_second, tokens):
    assert settled(PrefillBudget(128, 512), 0.05, tokens_a_second) == pytest.approx(tokens, abs=2)


def test_it_falls_when_the_card_slows_and_small_passes_change_nothing():
    budget = PrefillBudget(128, 512)
    settled(budget, 0, 1e5)
    budget.record(3, 1.0)
    assert budget.tokens == 512
    assert settled(budget, 0, 800) == 200


def test_a_lack_of_memory_takes_it_below_its_least_for_a_while():
    budget = PrefillBudget(128, 128)
    budget.shrink(40)
    assert budget.tokens == 20
    assert [settled(budget, 0, 1000) for _ in range(4)] == [36, 65, 118, 128]
