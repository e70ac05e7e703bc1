"""ONNX's node tests, with inputs as given and again as constants.

python tests/support/conformance.py [PATTERN]
"""

from __future__ import annotations

import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
from case_checks import loads_at_defaults, session
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

import eopt
from eopt.executor.evaluator import _from_runtime, _to_runtime
from eopt.ir.errors import ModelError
from eopt.ir.onnx.load import MIN_OPSET

FAILED = "FAILED"


def node_tests() -> list[TestCase]:
    with warnings.catch_warnings(action="ignore"):  # the cases overflow on purpose
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def variants(case: TestCase) -> Iterator[tuple[str, onnx.ModelProto, dict]]:
    names = [value.name for value in case.model.graph.input]
    feeds = dict(zip(names, _plain(list(case.data_sets[0][0])), strict=False))
    yield "as given", case.model, feeds
    stored = {name: value for name, value in feeds.items() if isinstance(value, np.ndarray)}
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in stored.items())
    if model.ir_version >= 4:
        del model.graph.input[:]
        model.graph.input.extend(value for value in case.model.graph.input if value.name not in stored)
    yield "as constants", model, {name: value for name, value in feeds.items() if name not in stored}


def results(model: onnx.ModelProto, feeds: dict) -> list:
    ends = (*model.graph.input, *model.graph.output)
    if any(value.type.tensor_type.elem_type >= TensorProto.BFLOAT16 for value in ends):  # beyond NumPy
        values = {name: _to_runtime(np.asarray(value, order="C")) for name, value in feeds.items()}
        return [_from_runtime(value) for value in session(model).run_with_ort_values(None, values)]
    return session(model).run(None, feeds)


def _compare(got, wanted, case: TestCase) -> None:
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            _compare(*pair, case)
    elif wanted is None:
        assert got is None
    else:
        assert got.shape == wanted.shape
        if wanted.dtype.kind in "OUSiub":
            np.testing.assert_array_equal(got, wanted)
        else:
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), case.rtol, case.atol)


def passes(case: TestCase, model: onnx.ModelProto, feeds: dict) -> bool:
    try:
        _compare(results(model, feeds), _plain(list(case.data_sets[0][1])), case)
    except Exception:  # the runtime's errors share no narrower base
        return False
    return True


def check(case: TestCase, model: onnx.ModelProto, feeds: dict) -> str:
    """Raises if eopt is at fault, and otherwise says how far the case got."""
    try:
        optimized = eopt.optimize(model)
    except ModelError:
        if any(entry.domain == "" and entry.version < MIN_OPSET for entry in model.opset_import):
            return "refused for its opset"
        raise
    onnx.checker.check_model(optimized)
    if not passes(case, model, feeds):
        return "optimized, but the runtime fails the original"
    _compare(results(optimized, feeds), _plain(list(case.data_sets[0][1])), case)
    assert loads_at_defaults(optimized) or not loads_at_defaults(model), "fails to load at default settings"
    return "passed"


def outcomes(cases: list[TestCase]) -> Iterator[tuple[str, str]]:
    for case in cases:
        for form, model, feeds in variants(case):
            try:
                with warnings.catch_warnings(action="ignore"):
                    outcome = check(case, model, feeds)
            except Exception as problem:
                outcome = f"{FAILED} {case.name}: {problem!r:.300}"
            yield form, outcome


def main(pattern: str = "") -> int:
    counts = Counter(outcomes([case for case in node_tests() if re.search(pattern, case.name)]))
    for (form, outcome), count in sorted(counts.items()):
        print(f"{count:5}  {form}: {outcome}")
    return any(outcome.startswith(FAILED) for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
