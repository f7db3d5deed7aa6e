"""Building small graphs, and finding the shared material."""

from pathlib import Path

import numpy as np
import pytest

from graphweld.ir import Builder, Graph, Op, TensorType, Value, verify

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared(relative):
    """A path in the shared folder. Skips the test where that is absent."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"{relative} is not in a folder named shared beside the checkout")
    return path


def finish(builder, results):
    results = [results] if isinstance(results, Value) else list(results)
    inputs = tuple(f"x{at}" for at in range(len(builder.params)))
    graph = Graph(builder.finish(results), inputs, tuple(f"y{at}" for at in range(len(results))))
    verify(graph)
    return graph


def trace(function, *examples):
    """The graph of `function`, for inputs like these arrays or of these types."""
    with Builder() as builder:
        return finish(builder, function(*(builder.parameter(TensorType(x.shape, x.dtype)) for x in examples)))


def writing(graph, *names):
    """The graph with its last outputs written to these inputs instead."""
    return Graph(graph.body, graph.input_names, graph.output_names[: -len(names)], names)


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def all_samples():
    """Every operation's samples, as pytest parameters (op, sample)."""
    import graphweld.ops  # noqa: F401

    return [
        pytest.param(op, sample, id=f"{name}-{at}")
        for name, op in Op.by_name.items()
        for at, sample in enumerate(op.samples())
    ]


def sample_graph(op, sample, seed=0):
    """The graph of one sample, and arrays for its inputs."""
    rng, arrays = np.random.default_rng(seed), []
    with Builder() as builder:

        def realise(operand):
            arrays.append(operand.draw(rng))
            return builder.parameter(TensorType(operand.shape, operand.dtype))

        return finish(builder, sample.apply(op, realise)), arrays


def assert_close(actual, expected, tolerance=1e-5):
    """Equal shapes and dtypes; floats within `tolerance` of the largest finite value, and the rest exactly."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = max(tolerance, 1e-2) if expected.itemsize == 2 else tolerance
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
