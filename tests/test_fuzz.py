import fuzz
import pytest


@pytest.mark.parametrize("seed", range(300))
def test_a_random_graph_keeps_its_results(seed):
    fuzz.check(seed)
