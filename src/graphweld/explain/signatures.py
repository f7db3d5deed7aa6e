"""Which input or output of one model is which of another."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from graphweld.errors import InputError
from graphweld.ir import Graph, TensorType
from graphweld.ir.types import FLOATS

Types = Mapping[str, TensorType]


@dataclass(frozen=True)
class Correspondence:
    """From A's names to B's. The new value of an input that a model writes to is the result `&NAME`."""

    inputs: Mapping[str, str]
    results: Mapping[str, str]
    notes: tuple[str, ...] = ()


def result_types(graph: Graph) -> dict[str, TensorType]:
    return graph.outputs | {f"&{name}": graph.inputs[name] for name in graph.written}


def correspond(a: Graph, b: Graph, renames: Mapping[str, str]) -> Correspondence:
    """Pairs by `renames`, then by equal names, then in order. Only B may have results left over."""
    ours, theirs = result_types(a), result_types(b)
    for old, new in renames.items():
        if not ((old in a.inputs and new in b.inputs) or (old in ours and new in theirs)):
            raise _mismatch(f"{old!r} and {new!r} are not an input, or an output, of A and of B", a, b)
    inputs, guessed = _pair(a.inputs, b.inputs, renames)
    if not len(a.inputs) == len(inputs) == len(set(inputs.values())) == len(b.inputs):
        raise _mismatch("the inputs of the two models do not correspond", a, b)
    for old, new in inputs.items():
        if not _fits(a.inputs[old], b.inputs[new]):
            raise _mismatch(f"the input {old!r} of A and {new!r} of B differ in shape", a, b)
    results, more = _pair(ours, theirs, {f"&{old}": f"&{new}" for old, new in inputs.items()} | dict(renames))
    if lone := [name for name in ours if name not in results]:
        raise _mismatch(f"nothing in B corresponds to the output {lone[0]!r} of A", a, b)
    notes = [
        f"paired in order: {', '.join(f'{old}={new}' for old, new in pairs)}" for pairs in (guessed, more) if pairs
    ]
    notes += [f"the output {name!r} of B is not compared" for name in theirs if name not in results.values()]
    return Correspondence(inputs, results, tuple(notes))


def _pair(a: Types, b: Types, renames: Mapping[str, str]) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """The pairs, and those of them that are a guess."""
    pairs = {old: new for old, new in renames.items() if old in a and new in b}
    pairs |= {name: name for name in a if name in b and name not in pairs and name not in pairs.values()}
    lone, others = [name for name in a if name not in pairs], [name for name in b if name not in pairs.values()]
    guessed = []
    for old in lone if len(lone) == len(others) else ():
        alike = (
            new for new in others if _fits(a[old], b[new]) and (a[old].dtype in FLOATS) == (b[new].dtype in FLOATS)
        )
        if (new := next(alike, None)) is not None:
            others.remove(new)
            guessed.append((old, new))
    pairs |= dict(guessed)
    return {name: pairs[name] for name in a if name in pairs}, guessed


def _fits(a: TensorType, b: TensorType) -> bool:
    """Core ML has no scalars, so one element fits one element in any rank."""
    if a.size == 1 == b.size:
        return True
    fixed = [(m, n) for m, n in zip(a.shape, b.shape) if isinstance(m, int) and isinstance(n, int)]
    return a.rank == b.rank and all(m == n for m, n in fixed)


def _mismatch(problem: str, a: Graph, b: Graph) -> InputError:
    rows: list[tuple[str, ...]] = [("", "A", "B")]
    for label, sides in (("inputs", (a.inputs, b.inputs)), ("outputs", (result_types(a), result_types(b)))):
        columns = ([f"{name!r}: {type}" for name, type in side.items()] for side in sides)
        rows += itertools.zip_longest([label], *columns, fillvalue="")
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    remedy = "Pair names with --map NAME_IN_A=NAME_IN_B. Fix an input that only one has with --weights or --weights-b."
    return InputError(f"{problem}\n{table}", remedy=remedy)
