"""Version 1 is a promise. If a test here fails, translate the old form in the decoder; do not change the files."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import graphweld as gw
from graphweld import ops
from graphweld.formats.gwm.operations import OPERATIONS, WIDENING, Choice, Nullable
from graphweld.ir import Op
from graphweld.ops.windows import Window
from tests.graphs import assert_close

HERE = Path(__file__).parent


def spelled(kind):
    if isinstance(kind, Nullable):
        return f"{kind.kind}?"
    return "/".join(kind.words) if isinstance(kind, Choice) else kind


def test_the_table_is_the_documented_one():
    documented = {}
    text = (HERE.parents[2] / "docs/gwm.md").read_text().split("## Operations")[1]
    for names, operands, attributes in re.findall(r"^\| (`.*?`) \|(.*?)\|(.*?)\|", text, re.MULTILINE):
        documented |= dict.fromkeys(re.findall(r"\w+", names), (tuple(operands.split()), attributes.strip()))
    assert documented == {
        name: (operands, ", ".join(f"{key}: {spelled(kind)}" for key, kind in attributes.items()))
        for name, (operands, attributes) in OPERATIONS.items()
    }


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_still_has_its_stored_attributes(name):
    op = Op.by_name[name.removeprefix(WIDENING)]
    parameters = inspect.signature(op.function if isinstance(op, ops.Composite) else op.infer).parameters.values()
    attributes = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    if op in (ops.conv, ops.pool):
        attributes |= set(Window._fields[op is ops.conv :])
    if name in ("matmul", "conv"):
        attributes.remove("accumulator")
    assert attributes == OPERATIONS[name].attributes.keys()


def test_every_primitive_can_be_stored():
    primitives = {op.name for op in vars(ops).values() if isinstance(op, Op) and not isinstance(op, ops.Composite)}
    assert primitives - OPERATIONS.keys() == {"missing"}


def test_every_operation_means_what_it_meant_in_version_1():
    """The file applies each to constants, and holds the results that the first release's interpreter gave."""
    graph = gw.load(HERE / "operations1.gwm")
    assert len({node.op for node in graph.body.walk()}) == 75
    outputs = dict(zip(graph.outputs, gw.interpret(graph)))
    for name in list(outputs)[: len(outputs) // 2]:
        assert_close(outputs[name], outputs[f"expected {name}"])


def test_a_version_1_file_opens():
    model = gw.load_model(HERE / "version1.gwm", threads=1)
    x, total = np.float32([[1, 2, 3], [-4, 0, 2], [0.5, 1, 8]]), np.float32([10, 20])
    y = np.maximum(x @ np.float32([[-0.5, -0.25, 0], [0.25, 0.5, 0.75]]).T + np.float32([1, -1]), 0)
    expected = total + y.cumsum(axis=0)
    shares, sums = model({"x": x, "total": total})
    assert_close(shares, np.exp(y) / np.exp(y).sum(axis=1, keepdims=True))
    assert_close(sums, expected)
    assert_close(total, expected[-1])
