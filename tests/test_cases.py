import pytest
from case_checks import CASES, COSTS, check

import eopt


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_optimized_case_equals_the_original(case, cost):
    check(case.read_text(encoding="utf-8"), eopt.optimize, cost)
