"""Symbolic integers against plain ones. A formula is drawn once and evaluated in both."""

import itertools
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphweld.ir import dims

seeded = settings(max_examples=300, derandomize=True, database=None, deadline=None)

n, d = dims.symbol("n"), dims.symbol("d", low=1)
SYMBOLS = {
    "n": n,
    "d": d,
    "i": dims.symbol("i", high=3),
    "j": dims.symbol("j", high=d - 1),
    "z": dims.symbol("z", None),
}
POINTS = [
    dict(zip("ndijz", values))
    for values in itertools.product((0, 1, 6, 37), (1, 2, 5), (0, 2, 3), (0, 1, 4), (-7, 0, 4))
    if values[3] < values[1]
]

FUNCTIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
SYMBOLIC = FUNCTIONS | {"min": dims.minimum, "max": dims.maximum}
PLAIN = FUNCTIONS | {"min": min, "max": max}

divisors = st.sampled_from([1, 2, 3, 4, 6, 8, -2, "d", ("*", "d", 2), ("+", "n", 1), ("*", "d", "d"), ("+", "d", "i")])
formulas = st.recursive(
    st.sampled_from([*SYMBOLS, *SYMBOLS, -3, 1, 2, 4, 7]),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=6,
)


def evaluate(formula, values, functions):
    if isinstance(formula, tuple):
        return functions[formula[0]](*(evaluate(part, values, functions) for part in formula[1:]))
    return values.get(formula, formula)


def symbolic(formula):
    return evaluate(formula, SYMBOLS, SYMBOLIC)


def plain(formula, point):
    return evaluate(formula, point, PLAIN)


@seeded
@given(formulas)
def test_arithmetic_agrees_with_integers(formula):
    dim = symbolic(formula)
    assert [dims.substitute(dim, point) for point in POINTS[::7]] == [plain(formula, point) for point in POINTS[::7]]


@seeded
@given(formulas)
def test_nothing_false_is_proved(formula):
    dim, values = symbolic(formula), [plain(formula, point) for point in POINTS]
    assert not dims.proves(dim - min(values) - 1)
    assert not dims.proves(max(values) - 1 - dim)


@seeded
@given(formulas, formulas)
def test_substituting_an_expression(formula, replacement):
    dim = dims.substitute(symbolic(formula), {"z": symbolic(replacement)})
    for point in POINTS[::23]:
        assert dims.substitute(dim, point) == plain(formula, point | {"z": plain(replacement, point)})


@seeded
@given(formulas, formulas)
def test_an_upper_bound_is_never_exceeded(left, right):
    formula = ("*", left, right)
    bound = dims.upper_bound(symbolic(formula), {"n": 37, "i": 3, "j": d - 1})
    assert dims.symbols(bound) <= {"d", "z"}
    for point in POINTS[::7]:
        assert plain(formula, point) <= dims.substitute(bound, point)


@seeded
@given(formulas)
def test_a_coefficient_is_the_growth_per_step(formula):
    slope = dims.coefficient(symbolic(formula), "z")
    for point in POINTS[::23] if slope is not None else ():
        assert plain(formula, point | {"z": point["z"] + 1}) - plain(formula, point) == dims.substitute(slope, point)


@seeded
@given(st.sampled_from(POINTS), st.integers(1, 5), st.integers(-3, 3), st.permutations(range(4)))
def test_solve_finds_the_sizes(point, scale, offset, order):
    declared = [scale * n + offset, 2 * d + n * n, 7, n // 2]
    declared = [declared[at] for at in order]
    assert dims.solve(declared, [dims.substitute(dim, point) for dim in declared]) == {k: point[k] for k in "nd"}


i, j = SYMBOLS["i"], SYMBOLS["j"]


@pytest.mark.parametrize(
    ("dim", "simple"),
    [
        (n // 4 * 4 + n % 4, n),
        ((4 * n + i) // 4, n),
        ((4 * n + i) % 4, i),
        ((d * n + j) // d, n),
        ((d * n + j) % d, j),
        (n // 2 // 3, n // 6),
        ((8 * n + i) // 16, n // 2),
        (dims.minimum(n, n + d), n),
        (dims.maximum(i, 3), 3),
        (dims.upper_bound(2 * n * d + 1, {"n": 5}), 10 * d + 1),
        (dims.upper_bound((9 - n) * i, {"n": 5, "i": 3}), 27),
    ],
)
def test_index_arithmetic_simplifies(dim, simple):
    assert dim == simple


@pytest.mark.parametrize(
    "margin", [3 - n % 4, n % d, d - 1 - n % d, n - n // 2, n * d - n, dims.ceil_div(n, 8) * 8 - n]
)
def test_everyday_bounds_are_proved(margin):
    assert dims.proves(margin)


def test_text_and_pickling():
    dim = 2 * n * d - (n + 1) // 2 + 3
    assert str(dim) == "2*d*n + 3 - ((n + 1) // 2)"
    assert pickle.loads(pickle.dumps(dim)) == dim
