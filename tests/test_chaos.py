import pytest

from benchmarks.chaos import FAULTS, Chaos

pytestmark = pytest.mark.slow


def test_nothing_is_wrong_hung_or_failed_through_one_of_each_fault(swarm, llama):
    chaos = Chaos(swarm, llama, seed=0)
    with chaos.busy():
        for fault in FAULTS:
            chaos.strike(fault)
    assert (chaos.errors, chaos.counts["wrong"], chaos.counts["hung"]) == ([], 0, 0) and chaos.counts["training steps"]
    chaos.wait_for_free_pages()
