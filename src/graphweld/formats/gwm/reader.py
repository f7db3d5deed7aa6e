"""A `.gwm` as a source like any other. Only its graph is read, so nothing in it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphweld import pages
from graphweld.contents import Buffer
from graphweld.errors import InputError
from graphweld.formats.gwm.archive import Archive
from graphweld.formats.gwm.decoding import decode
from graphweld.formats.gwm.recipes import restored
from graphweld.formats.reading import Assembly, Request
from graphweld.ir import Array, Graph, Node, Value, dims
from graphweld.ir.copying import inline, sized
from graphweld.ir.nodes import with_sizes


def stored_graph(sections: Mapping[str, Array], *, is_from_files: bool) -> Graph:
    graph = decode(sections["graph"].tobytes(), restored(sections, may_use_disk=is_from_files))
    return replace(graph, provenance="files" if is_from_files else "memory")


def read(data: Buffer, request: Request) -> Graph:
    archive = Archive.read(np.frombuffer(data, np.uint8))
    graph = stored_graph(archive.sections, is_from_files=pages.is_aside(archive.sections["graph"]))
    if "weights" in archive.sections:
        pages.release(archive.sections["weights"])
    state = graph.initial_state
    state = {name: array for name, array in (state | archive.state(state)).items() if name not in request.shapes}
    graph = graph.exposed()
    with Assembly(request) as assembly:
        assembly.choose_function(["main"])
        assembly.notes += graph.notes
        if archive.precision != "default":
            assembly.note(f"it was built with precision {archive.precision}, which applies only if given again")
        given = {name: assembly.type_of(name, type.shape, type.dtype) or type for name, type in graph.inputs.items()}
        pairs = [pair for name, type in graph.inputs.items() for pair in zip(type.shape, given[name].shape)]
        changed = [(old, new) for old, new in pairs if old != new]
        sizes = dims.solve(*zip(*changed)) if changed else {}
        if any(with_sizes(old, sizes) != new for old, new in changed):
            raise InputError(f"the shapes {given} do not fit {graph.inputs}", remedy="Make them agree.")
        copy = sized(sizes)

        def visit(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            results = copy(node, inputs)
            if results and (name := node.attrs.get("name") or node.origin.name) and name not in graph.input_names:
                assembly.named[name] = results[0]
            return results

        arguments = [assembly.input(name, with_sizes(type, sizes)) for name, type in graph.inputs.items()]
        results = inline(graph.body, arguments, visit)
        written = dict(zip(graph.written, results[len(graph.output_names) :]))
        return replace(assembly.graph(list(zip(graph.output_names, results)), written), state=state)
