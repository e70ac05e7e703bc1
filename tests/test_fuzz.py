import fuzz
import pytest

PINS_INSIDE_AND_AROUND_A_LOOP = 20369


@pytest.mark.parametrize("seed", [*range(300), PINS_INSIDE_AND_AROUND_A_LOOP])
def test_a_random_graph_keeps_its_results(seed):
    fuzz.check(seed)
