"""Symbolic integers, for dimensions and for the index arithmetic inside kernels.

A `Dim` is an `int`, or a polynomial in canonical form over symbols, floor quotients, minima and maxima. There is no
remainder: `x % d` is `x - d * (x // d)`, so splitting an index and joining it again cancels by plain algebra.
`==` is structural. Use `proves` to ask what holds for every value of the symbols.

A model repeats its layers, and so its algebra. Results are remembered, by tokens that tell apart even equal expressions
whose symbols have different bounds.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"


_MOST_REMEMBERED = 200_000
_remembered: dict[Any, Any] = {}


def forget() -> None:
    """Frees the remembered results."""
    _remembered.clear()


def _remember(key: Any, result: T) -> T:
    if len(_remembered) >= _MOST_REMEMBERED:
        forget()
    _remembered[key] = result
    return result


def _remembering(function: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """For a function of two `Dim`s."""

    @functools.wraps(function)
    def remembering(a: Any, b: Any) -> Any:
        if type(b) is Expr:
            key = function, a.token if type(a) is Expr else a, b.token
        elif type(a) is Expr and type(b) is int:
            key = function, a.token, b
        else:
            return function(a, b)
        result = _remembered.get(key)
        return _remember(key, function(a, b)) if result is None else result

    return remembering


class Atom(str):
    """A factor that algebra cannot open. It compares, hashes and sorts as its text."""

    __slots__ = ("order", "symbols", "token")
    order: tuple[int, int, str]  # a proof removes the highest first, since bounds mention other atoms
    symbols: frozenset[str]
    token: object


class Symbol(Atom):
    """An unknown between `low` and `high`, inclusive. None is unbounded."""

    __slots__ = ("high", "low", "name")

    def __new__(cls, name: str, low: int | None, high: Dim | None) -> Symbol:
        return super().__new__(cls, name if name.isidentifier() else repr(name))

    def __init__(self, name: str, low: int | None, high: Dim | None) -> None:
        self.name, self.low, self.high = name, low, high
        self.symbols, self.token = frozenset((name,)), object()
        self.order = (0 if high is None else 2 if isinstance(high, Expr) else 1), 0, str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.low, self.high)


class Call(Atom):
    """`a // b` with b positive, `min(a, b)` or `max(a, b)`."""

    __slots__ = ("a", "b", "function")

    def __new__(cls, function: str, a: Dim, b: Dim) -> Call:
        return super().__new__(
            cls, f"({_grouped(a)} // {_grouped(b)})" if function == "//" else f"{function}({a}, {b})"
        )

    def __init__(self, function: str, a: Dim, b: Dim) -> None:
        self.function, self.a, self.b = function, a, b
        self.symbols, self.token, self.order = symbols(a) | symbols(b), object(), (3, len(self), str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.function, self.a, self.b)


class Expr:
    """A sum of integer multiples of products of atoms, with at least one atom."""

    __slots__ = ("_hash", "_text", "symbols", "terms", "token")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self.token = terms, object()
        self.symbols: frozenset[str] = frozenset().union(*[atom.symbols for atoms in terms for atom in atoms])
        self._hash: int | None = None
        self._text: str | None = None

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Expr and self.terms == other.terms)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)  # a string's hash differs between processes

    @_remembering
    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        if other == 0:
            return self
        total = dict(self.terms)
        for atoms, factor in terms(other).items():
            total[atoms] = total.get(atoms, 0) + factor
        return from_terms(total)

    @_remembering
    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self if other == 1 else from_terms({atoms: n * other for atoms, n in self.terms.items()})
        if not isinstance(other, Expr):
            return NotImplemented
        total: dict[Monomial, int] = {}
        for left, m in self.terms.items():
            for right, n in other.terms.items():
                atoms = tuple(sorted(left + right))
                total[atoms] = total.get(atoms, 0) + m * n
        return from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    @_remembering
    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, (int, Expr)) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        self._text = self._text or self._spelled()
        return self._text

    def _spelled(self) -> str:
        text = ""
        for atoms, factor in sorted(self.terms.items(), key=lambda term: (term[1] < 0, not term[0], term[0])):
            factors = [str(abs(factor))] * (abs(factor) != 1 or not atoms) + [*atoms]
            text += (" - " if factor < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]


def symbol(name: str, low: int | None = 0, high: Dim | None = None) -> Expr:
    """The unknown called `name`. Within one graph, a name must always come with the same bounds."""
    key = Symbol, name, low, high.token if isinstance(high, Expr) else high
    return _remembered.get(key) or _remember(key, _of(Symbol(name, low, high)))


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` consists of, if it is nothing more."""
    match list(terms(dim).items()):
        case [((Symbol() as atom,), 1)]:
            return atom
    return None


def symbols(dim: Dim) -> frozenset[str]:
    return dim.symbols if isinstance(dim, Expr) else frozenset()


def terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def from_terms(total: Mapping[Monomial, int]) -> Dim:
    kept, parts = {}, []
    for atoms, factor in total.items():
        if factor:
            kept[atoms] = factor
            parts.append(factor)
            for atom in atoms:
                parts.append(atom.token)  # type: ignore[arg-type]
    if len(parts) == len(kept):
        return kept.get((), 0)
    return _remembered.get(key := tuple(parts)) or _remember(key, Expr(kept))


def _of(atom: Atom) -> Expr:
    return _remembered.get(key := (1, atom.token)) or _remember(key, Expr({(atom,): 1}))


def product(factors: Iterable[Dim]) -> Dim:
    return math.prod(factors)


def dot(left: Iterable[Dim], right: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for a, b in zip(left, right, strict=True):
        result = result + a * b
    return result


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


@_remembering
def minimum(a: Dim, b: Dim) -> Dim:
    return a if proves(b - a) else b if proves(a - b) else _call("min", *sorted((a, b), key=str))


@_remembering
def maximum(a: Dim, b: Dim) -> Dim:
    return a if proves(a - b) else b if proves(b - a) else _call("max", *sorted((a, b), key=str))


_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": lambda a, b: a // b if b != 0 else 0,  # only an empty tensor divides by zero, and it has no index
    "min": minimum,
    "max": maximum,
}


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim` with the named symbols replaced, simplified afresh."""
    if isinstance(dim, int) or dim.symbols.isdisjoint(values):
        return dim
    key = substitute, dim.token, *[getattr(x := values.get(name), "token", x) for name in dim.symbols]
    result = _remembered.get(key)
    return _remember(key, _substituted(dim, values)) if result is None else result


def _substituted(dim: Expr, values: Mapping[str, Dim]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, factor in dim.terms.items():
        for replaced, n in terms(product(_substitute_atom(atom, values) for atom in atoms)).items():
            total[replaced] = total.get(replaced, 0) + n * factor
    return from_terms(total)


def renamed(dim: Dim, names: Mapping[str, Expr]) -> Dim:
    """`substitute` that also reaches into the bounds of the other symbols."""

    def atom_of(atom: Atom) -> Dim:
        if isinstance(atom, Call):
            return _call(atom.function, renamed(atom.a, names), renamed(atom.b, names))
        assert isinstance(atom, Symbol)
        return names.get(atom.name) or symbol(atom.name, atom.low, atom.high and renamed(atom.high, names))

    return dim if isinstance(dim, int) else sum(n * product(map(atom_of, atoms)) for atoms, n in dim.terms.items())


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    """`dim` as a number. A symbol without a value counts as 0."""
    if isinstance(dim, int):
        return dim
    return sum(n * math.prod(_evaluate_atom(atom, values) for atom in atoms) for atoms, n in dim.terms.items())


def _evaluate_atom(atom: Atom, values: Mapping[str, int]) -> Any:
    if isinstance(atom, Symbol):
        return int(values.get(atom.name, 0))
    assert isinstance(atom, Call)
    return _FUNCTIONS[atom.function](evaluate(atom.a, values), evaluate(atom.b, values))


def _substitute_atom(atom: Atom, values: Mapping[str, Dim]) -> Dim:
    if atom.symbols.isdisjoint(values):
        return _of(atom)
    if isinstance(atom, Call):
        return _FUNCTIONS[atom.function](substitute(atom.a, values), substitute(atom.b, values))
    assert isinstance(atom, Symbol)
    return values[atom.name]


def coefficient(dim: Dim, name: str) -> Dim | None:
    """How much `dim` grows with each step of a symbol, or None if it is not linear in it."""
    slope: dict[Monomial, int] = {}
    for atoms, factor in terms(dim).items():
        holders = [atom for atom in atoms if name in atom.symbols]
        if holders:
            if len(holders) > 1 or not isinstance(holders[0], Symbol):
                return None
            slope[tuple(atom for atom in atoms if atom is not holders[0])] = factor
    return from_terms(slope)


def proves(dim: Dim) -> bool:
    """Whether `dim >= 0` for every value of its symbols. False means "not known"."""
    return dim >= 0 if isinstance(dim, int) else _proves(dim, _PROOF_DEPTH)


# Each step of a proof removes one atom. Index expressions have a handful; past this the search is not worth its time.
_PROOF_DEPTH = 12
_ORDER = operator.attrgetter("order")


def _proves(dim: Dim, depth: int) -> bool:
    if isinstance(dim, int):
        return dim >= 0
    result = depth > 0 and _remembered.get(key := (dim.token, depth))
    return _remember(key, _proves_by_cases(dim, depth)) if result is None else result


def _proves_by_cases(dim: Expr, depth: int) -> bool:
    """Replaces one atom by its worst case."""
    atom = max([atom for atoms in dim.terms for atom in atoms], key=_ORDER)
    slope: dict[Monomial, int] = {}
    for atoms, factor in dim.terms.items():
        if atom in atoms:
            at = atoms.index(atom)
            slope[atoms[:at] + atoms[at + 1 :]] = factor
    rate = from_terms(slope)
    rest = from_terms({atoms: factor for atoms, factor in dim.terms.items() if atom not in atoms})
    rising = _proves(rate, depth - 1)
    if not rising and not _proves(-rate, depth - 1):
        return False

    def holds_at(bound: Dim | None) -> bool:
        return bound is not None and _proves(rest + rate * bound, depth - 1)

    if isinstance(atom, Symbol):
        return holds_at(atom.low if rising else atom.high)
    assert isinstance(atom, Call)
    a, b = atom.a, atom.b
    if atom.function != "//":
        return (all if rising == (atom.function == "min") else any)(holds_at(side) for side in (a, b))
    if rising and _proves(a, depth - 1) and holds_at(0):
        return True
    # a - b + 1 <= b * (a // b) <= a, and a sum of integers that exceeds -1 is at least 0.
    return _proves(b * rest + rate * (a - b + 1 if rising else a) + b - 1, depth - 1)


def _call(function: str, a: Dim, b: Dim) -> Expr:
    key = function, getattr(a, "token", a), getattr(b, "token", b)
    return _remembered.get(key) or _remember(key, _of(Call(function, a, b)))


def _grouped(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) or as_symbol(dim) else f"({dim})"


@_remembering
def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        if isinstance(a, int):
            return a // b
        if b in (0, 1):
            return a if b else 0
        if b < 0:
            return -a // -b
    whole, rest = _long_divide(a, b)
    if rest == 0 or (proves(rest) and proves(b - 1 - rest)):
        return whole
    match list(terms(rest - terms(rest).get((), 0)).items()):
        case [((Call(function="//") as inner,), 1)]:
            return whole + (inner.a + terms(rest).get((), 0) * inner.b) // (inner.b * b)
    # (c*x + y) // (c*d) is (x + y // c) // d, which helps when y // c is known.
    for common in _common_factors(rest, b):
        others = _long_divide(b, common)[0]
        if proves(-common) or proves(-others):  # a size rounded up is -4*((-n) // 4), and divisors must stay positive
            common, others = -common, -others
        elif not (proves(common) or proves(others)):
            continue
        coarse, fine = _long_divide(rest, common)
        if fine == 0 or (proves(fine) and proves(common - 1 - fine)):
            return whole + coarse // others
    return whole + _call("//", rest, b)


def _common_factors(a: Dim, b: Dim) -> list[Dim]:
    """The proper factors that `b` shares with some term of `a`, largest first."""
    if len(terms(b)) != 1:
        return []
    ((divisor, scale),) = terms(b).items()
    shared = {
        (tuple(atom for atom in dict.fromkeys(divisor) if atom in atoms), math.gcd(factor, scale))
        for atoms, factor in terms(a).items()
        if atoms
    }
    ranked = sorted(shared - {((), 1), (divisor, scale)}, key=lambda pair: (len(pair[0]), pair[1], pair[0]))
    return [from_terms({atoms: factor}) for atoms, factor in reversed(ranked)]


def _long_divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`whole` and `rest` with `a == whole * b + rest`, taking out the terms that `b`'s leading term divides."""
    leading, scale = max(terms(b).items(), key=lambda term: (len(term[0]), term[0]))
    whole: Dim = 0
    for _ in range(_PROOF_DEPTH):
        part: dict[Monomial, int] = {}
        for atoms, factor in terms(a).items():
            if (factor % scale == 0 or not atoms) and all(atoms.count(x) >= leading.count(x) for x in leading):
                left = list(atoms)
                for atom in leading:
                    left.remove(atom)
                part[tuple(left)] = factor // scale
        step = from_terms(part)
        whole, a = whole + step, a - step * b
        if step == 0 or len(terms(b)) == 1:
            break
    return whole, a


def upper_bound(dim: Dim, limits: Mapping[str, Dim]) -> Dim:
    """A value that the size `dim` never exceeds while each named symbol stays between 0 and its limit."""
    return _interval(dim, limits)[1]


def _interval(dim: Dim, limits: Mapping[str, Dim]) -> tuple[Dim, Dim]:
    if symbols(dim).isdisjoint(limits):
        return dim, dim
    lowest: Dim = 0
    highest: Dim = 0
    for atoms, factor in terms(dim).items():
        low, high = _atom_interval(atoms[0], limits) if atoms else (1, 1)
        for atom in atoms[1:]:
            least, most = _atom_interval(atom, limits)
            if proves(low) and proves(least):
                low, high = low * least, high * most
            else:
                low, high = _span([low * least, low * most, high * least, high * most])
        low, high = (low, high) if factor > 0 else (high, low)
        lowest, highest = lowest + factor * low, highest + factor * high
    return lowest, highest


def _atom_interval(atom: Atom, limits: Mapping[str, Dim]) -> tuple[Dim, Dim]:
    if atom.symbols.isdisjoint(limits):
        return _of(atom), _of(atom)
    if isinstance(atom, Symbol):
        return min(atom.low or 0, 0), limits[atom.name]
    assert isinstance(atom, Call)
    (low, high), (least, most) = _interval(atom.a, limits), _interval(atom.b, limits)
    if atom.function != "//":
        return _FUNCTIONS[atom.function](low, least), _FUNCTIONS[atom.function](high, most)
    least, most = maximum(least, 1), maximum(most, 1)
    return minimum(low // least, low // most), high // least if proves(low) else maximum(high // least, high // most)


def _span(values: Iterable[Dim]) -> tuple[Dim, Dim]:
    distinct = list(dict.fromkeys(values))
    return functools.reduce(minimum, distinct), functools.reduce(maximum, distinct)


def solve(declared: Iterable[Dim], actual: Iterable[Any]) -> dict[str, Any]:
    """The values of the symbols in `declared`, given what those dimensions really are. The caller checks the fit."""
    pairs = [(dim, size) for dim, size in zip(declared, actual, strict=True) if isinstance(dim, Expr)]
    known: dict[str, Any] = {}
    for dim, size in sorted(pairs, key=lambda pair: (len(pair[0].symbols), as_symbol(pair[0]) is None)):
        unknown = dim.symbols - known.keys()
        if len(unknown) == 1:
            (name,) = unknown
            slope = coefficient(dim, name)
            if isinstance(slope, int) and slope:
                known[name] = (size - substitute(dim, {**known, name: 0})) // slope
    return known
