"""The table refuses an argument that a rule does not name. This checks that no rule names one only to drop it."""

import ast
import inspect

import numpy as np
import pytest

import graphweld as gw
from graphweld.formats.onnx.operations import OPERATIONS
from tests.formats.onnx.peer import node_of, read
from tests.graphs import normal

WITHOUT_EFFECT = {
    "only for 8-bit floats, which are refused": {
        "cast": {"saturate", "round_mode"},
        "cast_like": {"saturate", "round_mode"},
    },
    "only in training, which is refused": {"dropout": {"seed"}},
    "permits what we do not need": {"top_k": {"sorted"}, "linear_attention": {"chunk_size"}},
    "only for type inference": {
        "embed_layer_normalization": {"mask_index_type"},
        "optional": {"type"},
        "sequence_empty": {"dtype"},
    },
}


def test_every_rule_reads_every_argument_that_has_an_effect():
    allowed = {rule: names for rules in WITHOUT_EFFECT.values() for rule, names in rules.items()}
    for rule in {getattr(rule, "func", rule) for rule in OPERATIONS._rules.values()}:
        body = ast.parse(inspect.getsource(rule)).body[0].body
        used = {node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)}
        assert inspect.signature(rule).parameters.keys() - used <= allowed.get(rule.__name__, set()), rule.__name__


@pytest.mark.parametrize(
    ("operation", "inputs", "attributes", "problem"),
    [
        ("Shrink", [normal(5)], {"slope": 1}, "Shrink with slope"),
        ("Shrink", [normal(5), normal(5)], {}, "Shrink with 2 inputs"),
        ("Conv", [normal(1, 1, 5), normal(1, 1, 3)], {"kernel_shape": [2]}, "kernel_shape"),
        ("Dropout", [normal(5)], {"opset": 6, "is_test": 0}, "is_test=0"),
        ("RNN", [normal(2, 1, 3), normal(1, 4, 3), normal(1, 4, 4)], {"hidden_size": 3}, "hidden_size"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(operation, inputs, attributes, problem):
    with pytest.raises(gw.Error, match=problem):
        read(node_of(operation, inputs, **attributes)[0])


def test_a_slope_before_opset_7_goes_with_the_channels():
    model, arrays = node_of("PRelu", [-np.ones((1, 2, 2), np.float32), np.float32([2, 3])], opset=6)
    assert gw.interpret(read(model), *arrays)[0].tolist() == [[[-2, -2], [-3, -3]]]


@pytest.mark.parametrize(
    ("operation", "attributes"),
    [("LayerNormalization", {}), ("RMSNormalization", {}), ("GroupNormalization", {"num_groups": 1})],
)
def test_a_norm_works_in_float64_if_asked(operation, attributes):
    inputs = [np.float32([[-1e30, 1e30]]), np.float32([1, 1]), np.float32([0, 0])][: 2 if "RMS" in operation else 3]
    model, arrays = node_of(operation, inputs, opset=23, stash_type=11, **attributes)
    assert gw.interpret(read(model), *arrays)[0].tolist() == [[-1, 1]]
