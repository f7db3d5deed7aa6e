"""A graph as a Relay module. Weights are the last parameters of `main`, and other constants are in the text."""

from __future__ import annotations

from pathlib import Path

from graphweld import ops
from graphweld.formats import stand_ins
from graphweld.formats.relay import emission  # noqa: F401
from graphweld.formats.relay.builder import RELAY, TermBuilder
from graphweld.formats.relay.functions import result_of
from graphweld.formats.relay.terms import Printer, attribute_text, parameters_text, type_text
from graphweld.formats.writing import Names, Written, legalize, weight_name, weights_beside, writes_as_outputs
from graphweld.formats.writing.files import HEADER_KEY
from graphweld.ir import Graph

# TVM's parser takes these for keywords even after a percent sign.
_KEYWORDS = {
    *("let", "fn", "def", "if", "else", "type", "match", "extern", "free_var"),
    *("ref", "ref_read", "ref_write", "True", "False", "inff", "_"),
}


def write(graph: Graph, path: Path | None) -> Written:
    graph = legalize(writes_as_outputs(graph), RELAY)
    out = TermBuilder(Names(reserved={*_KEYWORDS, HEADER_KEY}))
    sources, outputs = out.names.interface(graph)
    weights = {name: node for node in graph.body.walk() if (name := weight_name(node)) is not None}
    with out.block() as main:
        inputs = [out.parameter(type, sources[name]) for name, type in graph.inputs.items()]
        out.weights = {name: out.parameter(node.output.type, sources[name]) for name, node in weights.items()}
        main.result = result_of(out.run(graph.body, inputs))
    attributes = f"num_input={len(inputs)}", f"output_tensor_names={attribute_text(list(outputs.values()))}"
    parameters = parameters_text([*inputs, *out.weights.values()], *attributes)
    text = Printer(main).module(f"def @main({parameters}) -> {type_text(main.result.type)}")
    arrays = {sources[name]: node.attrs["value"] for name, node in weights.items() if node.op is ops.constant}
    return weights_beside(graph, stand_ins.comment(graph, "//") + text, arrays, path)
