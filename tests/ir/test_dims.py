"""Symbolic sizes agree with integer arithmetic, and equal sizes get equal expressions."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from eopt.ir.shapes import dims

a, b = dims.symbol("a", 5), dims.symbol("b", 7)
positive = dims.from_atom(dims.Symbol("p", 3, least=2))

# Each operation on dims, and the same on numbers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.floordiv, operator.floordiv),
    (dims.ceildiv, lambda left, right: (left + right - 1) // right),
]

trees = st.recursive(
    st.sampled_from([a, b, positive]) | st.integers(-4, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)
sizes = st.fixed_dictionaries({"a": st.integers(0, 12), "b": st.integers(0, 3), "p": st.integers(2, 9)})
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def build(tree, at):
    """The dim and its value, leaving out any division by zero."""
    if not isinstance(tree, tuple):
        return tree, dims.evaluate(tree, at)
    (symbolic, numeric), (left, x), (right, y) = tree[0], build(tree[1], at), build(tree[2], at)
    if y == 0 and symbolic in (dims.floordiv, dims.ceildiv):
        return left, x
    return symbolic(left, right), numeric(x, y)


@seeded
@given(trees, sizes)
def test_simplifying_keeps_the_value_and_bounds_hold(tree, at):
    dim, value = build(tree, at)
    assert dims.evaluate(dim, at) == value
    assert dims.substitute(dim, at) == value
    assert dims.lower_bound(dim) <= value
    assert dims.estimate(dim) == dims.evaluate(dim, {})


@seeded
@given(trees, trees, sizes)
def test_claims_about_two_dims_hold(first, second, at):
    (left, x), (right, y) = build(first, at), build(second, at)
    assert x <= y or not dims.at_most(left, right)
    if right != 0:
        assert dims.divide(left * right, right) == left
        assert dims.divide(left, dims.common_factor(left, right)) is not None
    if min(x, y) >= 0 and (x == y or 1 in (x, y)):
        assert dims.evaluate(dims.broadcast(left, right), at) == (y if x == 1 else x)


def test_equal_sizes_are_equal_expressions():
    assert a - dims.maximum(a - 8, 0) == dims.minimum(8, a)
    assert dims.minimum(2 * a + b, 16 + b) == 2 * dims.minimum(a, 8) + b
    assert dims.ceildiv(dims.ceildiv(a, 2), 4) == dims.ceildiv(a, 8)
    assert dims.floordiv(4 * a + 3, 8) == dims.floordiv(a, 2)
    assert dims.broadcast(dims.broadcast(a, b), a) == dims.broadcast(b, a)
    assert dims.broadcast(a, dims.minimum(a, 512)) == dims.broadcast(a, dims.maximum(a, 1)) == a


def test_bounds_see_through_divisions_and_products():
    assert dims.at_most(2 * dims.floordiv(a, 2), a)
    assert dims.at_most(a, 3 * dims.ceildiv(a, 3))
    assert dims.lower_bound(positive * positive - positive) == 2
    assert not dims.at_most(a, a * b)


def test_a_name_that_looks_like_an_expression_stays_a_name():
    lookalike = dims.symbol("min(a, b)", 1)
    assert str(lookalike * dims.minimum(a, b)) == "'min(a, b)'*min(a, b)"
    assert lookalike + dims.minimum(a, b) == dims.minimum(a, b) + lookalike
