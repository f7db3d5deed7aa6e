"""Every operation's samples, through the interpreter, against an independent implementation."""

import numpy as np
import pytest

from graphweld.interpreter import interpret
from graphweld.ir import Op
from graphweld.ir.types import F64, FLOATS
from tests.graphs import all_samples, assert_close, sample_graph

torch = pytest.importorskip("torch")

from tests.ops.references import REFERENCES  # noqa: E402

# These are not functions of tensor operands. The tests of the interpreter and of graphs cover them.
STRUCTURAL = {"branch", "check", "constant", "define_size", "entropy", "missing", "require", "scan", "while_loop"}


def test_every_operation_has_samples_and_a_reference():
    # A writer may have operations of its own, which exist only while it spells a graph.
    names = {name for name, op in Op.by_name.items() if ".formats." not in type(op).__module__} - STRUCTURAL
    assert [name for name in names if not list(Op.by_name[name].samples())] == []
    assert names == REFERENCES.keys()


@pytest.mark.parametrize(("op", "sample"), all_samples())
def test_sample(op, sample):
    graph, arrays = sample_graph(op, sample)
    tensors = (torch.tensor(array.astype(F64) if array.dtype in FLOATS else array) for array in arrays)
    expected = sample.apply(REFERENCES[op.name], lambda _: next(tensors))
    expected = expected if isinstance(expected, list | tuple) else [expected]
    for actual, reference in zip(interpret(graph, *arrays), expected, strict=True):
        if isinstance(reference, torch.Tensor):
            reference = (reference.double() if reference.is_floating_point() else reference).numpy()
        assert (actual.dtype == np.bool_) == (reference.dtype == np.bool_)
        assert_close(actual, reference.astype(actual.dtype))
