"""Small ONNX models from text, and ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnxruntime

import graphweld as gw
from tests.graphs import assert_close, normal


def model_of(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "own" : 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def node_of(operation, inputs, outputs=1, opset=18, **attributes):
    """A model of one node and its arguments. An input is an array, None, or a weight in a list of one."""
    domain, _, name = operation.rpartition(".")
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    results = (
        [f"y{at}" if at in outputs else "" for at in range(max(outputs) + 1)] if isinstance(outputs, set) else None
    )
    results = results or [f"y{at}" for at in range(outputs)]
    given = {name: x for name, x in zip(names, inputs) if isinstance(x, np.ndarray)}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, names, results, domain=domain, **attributes)],
        "one",
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [onnx.numpy_helper.from_array(x[0], name) for name, x in zip(names, inputs) if isinstance(x, list)],
    )
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets), list(given.values())


def read(model, **options):
    return gw.loads(model.SerializeToString(), **options)


def peer(model):
    """ONNX Runtime's unoptimised run of a model or a file, as a function of the inputs in order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return lambda *arrays: session.run(None, {it.name: x for it, x in zip(session.get_inputs(), arrays, strict=True)})


def assert_agrees(model, *calls, tolerance=1e-5, **options):
    """One compilation of the model gives what ONNX Runtime gives, for each list of inputs."""
    graph = read(model, **options) if isinstance(model, onnx.ModelProto) else gw.load(model, **options)
    ours, theirs = gw.compile(graph, threads=1), peer(model)
    for arrays in calls:
        for actual, expected in zip(ours(*arrays), theirs(*arrays), strict=True):
            assert_close(actual, expected, tolerance)
    return graph


def assert_one_program_agrees(model, *calls, tolerance=1e-4):
    """The graph as it is read, with no way back to its source, gives ONNX Runtime's answers. A tuple is a shape."""
    graph = read(model) if isinstance(model, onnx.ModelProto) else gw.load(model)
    graph = graph.with_body(graph.body)
    compiled, theirs = gw.compile(graph, threads=1), peer(model)
    for call in calls:
        arrays = [normal(*x) + at if isinstance(x, tuple) else np.asarray(x) for at, x in enumerate(call)]
        for ours in (gw.interpret(graph, *arrays), compiled(*arrays)):
            for actual, expected in zip(ours, theirs(*arrays), strict=True):
                assert_close(actual, expected, tolerance)
    return compiled


def assert_node_agrees(operation, inputs, outputs=1, **attributes):
    """The same for one node in the interpreter, which is quick enough for a sweep."""
    model, arrays = node_of(operation, inputs, outputs, **attributes)
    for actual, expected in zip(gw.interpret(read(model), *arrays), peer(model)(*arrays), strict=True):
        assert_close(actual, expected, 1e-4)
