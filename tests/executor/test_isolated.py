"""Whatever becomes of the process that runs the runtime, its parent goes on."""

import os
import time

import numpy as np
import pytest

from eopt.executor.isolated import ChildLost, IsolatedEvaluator, IsolatedProcess
from eopt.ir.graph import Op


def test_the_parent_outlives_a_crash_and_a_call_that_never_ends():
    with IsolatedProcess() as process:
        with pytest.raises(ChildLost, match="crashed"):
            process.call(10, os._exit, 1)
        with pytest.raises(ChildLost, match="did not end"):
            process.call(0.1, time.sleep, 60)
        with pytest.raises(ValueError, match="invalid literal"):
            process.call(10, int, "x")
        [result] = IsolatedEvaluator(process, {"": 17}).run(Op("Neg"), [np.ones(2, np.float32)], [True])
        assert result.tolist() == [-1, -1]
