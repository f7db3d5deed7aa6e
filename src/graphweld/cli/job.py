"""From the shared options to a graph, its inputs and a compiled model, saying what was assumed on the way."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import graphweld as gw
from graphweld import terminal
from graphweld.atomic import replacing
from graphweld.cli.options import Destination, Machine, Source, parse_attributes, parse_shapes, parse_sizes
from graphweld.errors import InputError, Origin
from graphweld.formats.reading import Example
from graphweld.formats.weights import read_arrays
from graphweld.ir import Array, Graph, TensorType, dims
from graphweld.ir.arguments import match_arguments
from graphweld.ir.graph import STAND_INS, conform
from graphweld.ir.types import DTYPES, F32, F64
from graphweld.synthetic import random_inputs

_LISTED = 12  # on standard error; --json lists everything


class Job:
    """One command's work on one model. `report` collects the fields of `--json`."""

    def __init__(
        self,
        source: Source,
        machine: Machine,
        destination: Destination,
        *,
        all_notes: bool = False,
        given: Mapping[str, Array] | None = None,
    ) -> None:
        destination.refuse_if_unusable(source)
        self.source, self.machine, self.destination = source, machine, destination
        stored = read_arrays(source.inputs) if source.inputs else {}
        self.given = {**stored, **(given or {})}
        started = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=gw.StandInWarning):  # it comes below, as the others do
            self.graph = self._load()
        self.report: dict[str, Any] = {
            "version": gw.__version__,
            "source": source.model,
            "notes": list(self.graph.notes),
            "warnings": [],
            "stand_ins": {"seed": source.seed, "constants": [], "inputs": []},
            "seconds": {"load": time.perf_counter() - started},
        }
        notes = self.graph.notes if all_notes else self.graph.notes[:_LISTED]
        for note in notes:
            terminal.tell("note", note)
        if more := len(self.graph.notes) - len(notes):
            terminal.tell("note", f"and {more} more, which `graphweld show` and --json list")
        if STAND_INS in self.graph.notes:
            self.warn(f"{source.model}: {STAND_INS}")
        self.given = self._matched(self._named(stored) | dict(given or {}))

    def _load(self) -> Graph:
        """The given arrays supply the types that the source omits. NumPy's float64 is seldom meant, so may give way."""
        source = self.source
        if source.model == "-" and sys.stdin.isatty():
            terminal.tell("waiting", "paste the model, then press Ctrl-D")
        options: dict[str, Any] = {
            "weights": source.weights,
            "dialect": source.dialect,
            "function": source.function,
            "trust": source.trust,
            "attributes": parse_attributes(source.attribute or ()),
            "outputs": source.output or None,
            "sizes": parse_sizes(source.size or ()),
        }
        shapes, text = parse_shapes(source.shape or ()), sys.stdin.buffer.read() if source.model == "-" else None
        examples = {name: Example(x.shape, x.dtype.newbyteorder("=")) for name, x in self.given.items()}
        examples = {name: example for name, example in examples.items() if example.dtype in DTYPES}

        def load(examples: Mapping[str, Example]) -> Graph:
            options["shapes"] = {**examples, **shapes}
            return gw.load(source.model, **options) if text is None else gw.loads(text, **options)

        try:
            return load(examples)
        except gw.Error:
            if not (narrowed := {name: x._replace(dtype=F32) for name, x in examples.items() if x.dtype == F64}):
                raise
            return load(examples | narrowed)

    def _named(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Arrays that were saved without names, as the inputs in order."""
        names, path = list(self.graph.inputs), self.source.inputs
        has_no_names = list(arrays) == [f"arr_{at}" for at in range(len(arrays))]  # as np.savez names them
        if arrays.keys() <= set(names) or not (has_no_names or (path and path.suffix.lower() == ".npy")):
            return arrays
        if len(arrays) != len(names):
            problem = f"the file has {len(arrays)} unnamed array(s), and the model takes {_briefly(self.graph.inputs)}"
            raise InputError(problem, where=Origin(str(path)), remedy="Save one for each input, or save them by name.")
        return dict(zip(names, arrays.values()))

    def _matched(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """The arrays that the model takes, in its dtypes. Others are left out, unless they look like mistakes."""
        graph, weights = self.graph, self.graph.weight_types
        where = Origin(str(self.source.inputs) if self.source.inputs else None)
        types = graph.inputs | {name: weights[name] for name in graph.state if name in weights}
        if extra := [name for name in arrays if name not in types]:
            if constants := [name for name in extra if name in weights or name in graph.missing]:
                raise InputError(
                    f"{constants} are constants, not inputs", where=where, remedy="Give them with --weights."
                )
            if absent := {name: type for name, type in graph.inputs.items() if name not in arrays}:
                problem = f"the model has no input {extra}, and no value is given for {_briefly(absent)}"
                raise InputError(problem, where=where, remedy="Save each array under its input's name.")
            self.warn(f"the model has no input {extra}, so those arrays are left out")
        matched = {name: conform(name, array, types) for name, array in arrays.items() if name in types}
        for name, array in matched.items():
            if array.dtype.name != arrays[name].dtype.name:
                self.note(f"{name} is converted from {arrays[name].dtype.name} to {array.dtype}")
        return matched

    def note(self, message: str) -> None:
        self.report["notes"].append(message)
        terminal.tell("note", message)

    def warn(self, message: str) -> None:
        self.report["warnings"].append(message)
        terminal.tell("warning", message)

    def use_stand_ins(self) -> None:
        """Gives the missing constants values."""
        if missing := self.graph.missing:
            self._list_stand_ins("constants", missing)
            complete = self.graph.adopt(gw.stand_ins(self.graph, self.source.seed))
            self.graph = replace(complete, provenance="files" if self.graph.is_from_files else "memory")

    def expose_state(self) -> None:
        """Completes the graph, and makes its state further inputs, so that a command sees what a call writes there."""
        if self.source.random:
            self.use_stand_ins()
        self.graph.require_complete()
        self.given = self.graph.initial_state | self.given
        self.graph = self.graph.exposed()

    def complete(self, sizes: Mapping[str, int] | None = None) -> dict[str, Array]:
        """Makes the graph ready to run, and returns its inputs in order. Stand-ins take the variable `sizes`."""
        self.expose_state()
        wanted, arrays = self.graph.inputs, dict(self.given)
        if absent := {name: type for name, type in wanted.items() if name not in arrays}:
            if not self.source.random:
                remedy = "Give the values with --inputs FILE.npz, or use stand-ins: --random."
                where = Origin(None if self.source.model == "-" else self.source.model)
                raise InputError(f"no value is given for {_briefly(absent)}", where=where, remedy=remedy)
            pairs = [pair for name in arrays.keys() & wanted for pair in zip(wanted[name].shape, arrays[name].shape)]
            sizes = {**(sizes or {}), **(dims.solve(*zip(*pairs)) if pairs else {})}
            drawn = random_inputs(self.graph, self.source.seed, sizes)
            arrays = drawn | arrays
            self._list_stand_ins("inputs", {name: TensorType(drawn[name].shape, drawn[name].dtype) for name in absent})
        ordered, _ = match_arguments(wanted, (), [arrays])
        return {name: array.astype(type.dtype, order="C") for (name, type), array in zip(wanted.items(), ordered)}

    def _list_stand_ins(self, kind: str, types: Mapping[str, TensorType]) -> None:
        self.report["stand_ins"][kind] = [describe(name, type.shape, type.dtype) for name, type in types.items()]
        terminal.tell(f"random {kind}", _briefly(types))

    def compile(self, graph: Graph) -> gw.Model:
        machine = self.machine
        return gw.compile(graph, machine.threads, machine.precision.value, machine.target)

    def build(self) -> gw.Model:
        """Compiles the job's graph, and reports on it."""
        started = time.perf_counter()
        model = self.compile(self.graph)
        self.report["seconds"]["compile"] = time.perf_counter() - started
        self.report["compiled"] = {
            "threads": model.threads,
            "precision": self.machine.precision.value,
            "target": self.machine.target,
            **{field: _plain(figure) for field, figure in vars(model.stats).items()},
        }
        return model

    def finish(self, text: str, *, to_file: bool = True) -> None:
        """Delivers the report, as JSON or as `text`."""
        text = terminal.to_json(self.report) if self.destination.json else text
        if to_file and self.destination.file:
            with replacing(self.destination.file) as file:
                file.write(f"{text}\n".encode(errors="backslashreplace"))
        else:
            terminal.write(text)


def describe(name: str, shape: Sequence[Any], dtype: Any) -> dict[str, Any]:
    return {"name": name, "shape": list(map(_plain, shape)), "dtype": str(dtype)}


def _plain(size: Any) -> int | str:
    return size if isinstance(size, int) else str(size)


def _briefly(types: Mapping[str, TensorType]) -> str:
    shown = ", ".join(f"{name}: {type}" for name, type in list(types.items())[:_LISTED])
    return shown if len(types) <= _LISTED else f"{shown} and {len(types) - _LISTED} more"
