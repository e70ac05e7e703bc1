"""A declaration of one of the runtime's operators is held against its schema and its kernel."""

import pytest

from eopt.commands.rules import check_rules

# Each has its own operator, as one file declares them all.
WRONG = {
    "QuickGelu (x) (alpha float 1.0) :like x": "the default of alpha is 1.702 in the runtime, not 1",
    "Gelu (x) (approximate int 0) :like x": "has no attribute approximate",
    "BiasGelu (x) :like x": "takes at least 2 operands",
    "FusedMatMul (b a)": "in the order a, b",
    "TransposeMatMul (a b) (alpha int 1)": "alpha is of the kind float",
    "MultiHeadAttention (query key value)": "requires the attribute num_heads",
    "FastGelu (x) :result (y DOUBLE (shape x))": "result 0 is declared as double",
    "Inverse (x) :result (y (dtype x) (shape x 0 -1))": "but the runtime gives",
    "MurmurHash3 (x) :result (y UINT32 (shape x)) :result (z INT32)": "has at most 1 results",
}
RIGHT = "Trilu (x) (upper int 1) :like x", "SkipLayerNormalization (x skip gamma) :like x"


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "own.egg"
    path.write_text("\n".join(f"(operator com.microsoft.{text})" for text in (*WRONG, *RIGHT)))
    return {result.name: result.detail for result in check_rules([path]).results if not result.ok}


@pytest.mark.parametrize("text", WRONG)
def test_a_wrong_one_fails(problems, text):
    assert WRONG[text] in problems[f"com.microsoft.{text.split()[0]}"]


def test_a_right_one_does_not(problems):
    assert len(problems) == len(WRONG)
