"""The boundary of a PyTorch program: its inputs and weights, its outputs, and what it writes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from graphweld import ops
from graphweld.errors import GraphError, InputError, ReadError, UnsupportedError
from graphweld.formats.aten.attributes import LATER, Attributes, Forms, Variable, widened
from graphweld.formats.aten.scalars import Number, convert, python_dtype
from graphweld.formats.aten.tensors import Complex, Storage, Tensor, reading
from graphweld.formats.reading import Assembly, Request
from graphweld.ir import Array, DType, Expr, Graph, TensorType, Value
from graphweld.ir.types import F64, I64

_DEVICE = re.compile(
    r"""(?:\]|device[=:] ?|type=['"]|value="|\[ )(cuda|CUDA|xpu|mps|hpu|npu|xla|mtia|meta)(?![a-z_])"""
)
_MOST_LISTED = 20


class Contradicted(UnsupportedError):
    """The program changes what it was read as keeping. `read_program` then reads it with these `forms`."""

    def __init__(self, forms: Forms) -> None:
        super().__init__(f"the program writes to the constants {_some(list(forms))}", remedy="Pass them as inputs.")
        self.forms = forms


class Program(Assembly):
    """One call. Given the program of the `later` calls, it is the first, whose attributes are as they were saved."""

    def __init__(self, request: Request, forms: Forms | None = None, later: Program | None = None) -> None:
        super().__init__(request)
        self.forms, self._later, self.is_first_call = forms or {}, later, later is not None
        self.attributes = Attributes(self)
        self._state: dict[str, Array | None] = {}
        self._paths: dict[str, str] = {}  # the weight or attribute that each state stands for
        self._held: list[tuple[str, Tensor, Value]] = []  # all that outlives the call, with its content at the start
        self._arrays: dict[str, Array] = {}
        self._arguments: dict[str, Storage] = {}
        self._weights: dict[str, Tensor] = {}
        self._names: dict[Tensor | Number, str] = {}

    def choose_graph(self, titles: Sequence[str], lines: Sequence[int]) -> int:
        """Which of a text's graphs to read. One goes by its number, or by a word in its title: the lines above it."""
        wanted = self.request.function
        listed = [f"{at} (line {line}{_caption(title)})" for at, (title, line) in enumerate(zip(titles, lines))]
        if wanted is None:
            if others := _some(listed[1:]):
                self.note(f"the source has {len(titles)} graphs; the first was read, and function= picks from {others}")
            return 0
        for number, title in enumerate(titles):
            if wanted == str(number) or (not wanted.isdigit() and wanted in re.findall(r"[\w.]+", title)):
                return number
        remedy = f"Give a word that is printed just above a graph, or its number: {_some(listed)}."
        raise InputError(f"the source has no graph {wanted!r}", remedy=remedy)

    def ignore_devices(self, text: str) -> None:
        if devices := sorted({name.lower() for name in _DEVICE.findall(text)}):
            self.note(f"the source places tensors on {' and '.join(devices)}; device marks are ignored")

    def drop_input(self, name: str) -> None:
        self.note(f"the input {name} has no shape and nothing uses it, so it was dropped")

    def argument(self, name: str, type: TensorType) -> Tensor:
        tensor = Tensor(self.input(name, type))
        self._arguments[name] = tensor.storage
        return tensor

    def weight(
        self, name: str, shape: Sequence[Any] | None = None, dtype: DType | None = None, array: Array | None = None
    ) -> Tensor:
        """A named constant or state, missing unless its `array` is given. Asking again gives the same tensor."""
        if name not in self._weights:
            form = self.forms.get(name)
            type = self.type_of(name, shape, dtype) if array is None else TensorType(array.shape, array.dtype)
            if isinstance(form, Variable) and form.type == (type or TensorType(())):
                value = self._declare(name, name, form.type, array)
            else:
                value = self.absent_constant(name, shape, dtype) if array is None else ops.constant(array, name=name)
            self._weights[name] = self._hold(name, value)
            self._arrays |= {} if array is None else {name: array}
        return self._weights[name]

    def literal(self, name: str, array: Array) -> Tensor:
        """A number that is printed as a tensor. It is no weight, unless the program writes to it."""
        if name in self.forms:
            return self.weight(name, array=array)
        tensor = Tensor(value := ops.constant(array), wrapped=array.dtype in (I64, F64))
        self._held.append((name, tensor, value))
        return tensor

    def later_state(self, path: str, type: TensorType) -> Tensor:
        """An attribute that the first call gives this type."""
        shape: Any = type.shape
        zeros = np.broadcast_to(np.zeros((), type.dtype), shape)
        return self._hold(path, self._declare(LATER + path, path, type, zeros))

    def _declare(self, name: str, path: str, type: TensorType, initial: Array | None) -> Value:
        self._state[name], self._paths[name] = initial, path
        return self.input(name, type)

    def _hold(self, name: str, value: Value) -> Tensor:
        tensor = Tensor(value)
        tensor.storage.born = -1  # it was there all along, even if a loop mentions it first
        self._held.append((name, tensor, value))
        return tensor

    def name(self, name: str, result: Any) -> None:
        """Records the source's name for a top-level result."""
        if isinstance(result, Tensor | Number):
            self._names[result] = name
            if self.request.outputs and name in self.request.outputs:
                self.named.setdefault(name, result.value)

    @contextmanager
    def assuming_scalars(self, weights: Iterable[str]) -> Iterator[None]:
        """Blames a misfit inside on those of `weights` that nothing gives a shape."""
        try:
            yield
        except (GraphError, ReadError) as error:
            shapeless = [name for name in dict.fromkeys(weights) if self.type_of(name) is None]
            if any(name in self._weights for name in shapeless):
                error.remedy = (
                    f"The source gives no shape for {', '.join(shapeless)}, so they were taken as scalars. "
                    f"Give their values with --weights, or their shapes, as in --shape {shapeless[0]}=2x3."
                )
            raise

    def returning(self, results: Sequence[tuple[str | None, Any]]) -> Graph:
        """The finished graph. Lists, tuples and dictionaries among the results are flattened, and None is dropped."""
        outputs: list[tuple[str | None, Value]] = []
        pending = list(results)[::-1]
        while pending:
            name, result = pending.pop()
            if isinstance(result, list | tuple | dict):
                items = result.values() if isinstance(result, dict) else reading(result)
                pending += [(None, item) for item in items][::-1]
            elif isinstance(result, Tensor | Number):
                outputs.append((name or self._names.get(result), result.value))
            elif isinstance(result, int | float | Expr):
                outputs.append((name, convert(result, python_dtype(result))))
            elif isinstance(result, Complex):
                raise UnsupportedError(f"the graph returns a {result}", remedy="Return its torch.view_as_real().")
            elif result is not None:
                raise ReadError(f"the graph returns {result!r}", remedy="Return tensors or numbers.")
        final = {name: storage.value for name, storage in self._arguments.items()} | self._next_state()
        written = {
            name: value for name, value in final.items() if name in self._state or value is not self.inputs[name]
        }
        graph = replace(self.graph(outputs, written), state=self._state)
        self._refuse_shared_memory(graph)
        return graph

    def _next_state(self) -> dict[str, Value]:
        """What the call leaves in the state, and in the attributes that are inputs."""
        for name, tensor, _ in self._held:
            if any(view.op is not ops.stop_gradient for view in tensor.views):
                problem = f"the model reshapes {name} in place, so that each call would find another shape"
                raise UnsupportedError(problem, remedy="Reshape it out of place.")
        changes: dict[str, Any] = {
            name: tensor for name, tensor, start in self._held if tensor.storage.content is not start
        }
        if varying := [name for name, tensor in changes.items() if not tensor.type.is_static]:
            problem = f"the model writes to {varying[0]}, whose size varies"
            raise UnsupportedError(problem, remedy="Give it a fixed shape, with shapes= or --shape.")
        changes |= self.attributes.changes()
        ends = {name: changes.pop(name) for name in self._arguments if name in changes}
        forms = {n: widened(self.forms.get(n), x, is_first_reading=not self.forms) for n, x in changes.items()}
        if (forms := {**self.forms, **forms}) != self.forms:
            raise Contradicted(forms)
        if later := self._later:  # the first call may write to state without reading it
            for name, initial in later._state.items():
                if name not in self._state:
                    self._declare(name, later._paths[name], later.inputs[name].type, initial)
        ends |= {name: changes[path] for name, path in self._paths.items() if path in changes}
        if self._later and (unset := [path for name, path in self._paths.items() if name != path and name not in ends]):
            problem = f"the attribute {unset[0]} changes its type after the second call has begun"
            raise UnsupportedError(problem, remedy="Keep it in a tensor of one shape, or pass it in and return it.")
        self._refuse_aliases(ends)
        final = {name: self.inputs[name] for name in self._state}
        for name, end in ends.items():
            type, value = self.inputs[name].type, end.value if isinstance(end, Tensor) else None
            if isinstance(end, int | float | Expr | Number) and name in self._state:
                value = convert(end, type.dtype)
            if value is None or (value.rank, value.dtype) != (type.rank, type.dtype):
                raise GraphError(f"{name} is {type}, but ends up as {end!r}", remedy="Give it that shape.")
            final[name] = ops.relabel(value, type.shape)
        return final

    def _refuse_aliases(self, ends: Mapping[str, Any]) -> None:
        """Each state has memory of its own, so the next call's write to one would not reach another."""
        ends = {self._paths.get(name, name): end for name, end in ends.items()}
        holders = {name: tensor for name, tensor, _ in self._held} | ends
        for name, tensor, start in self._held:
            if name in ends and isinstance(ends[name], Tensor) and tensor.storage.content is not start:
                for other, held in holders.items():
                    if other != name and isinstance(held, Tensor) and held.storage is ends[name].storage:
                        raise _shared(name, other)

    def _refuse_shared_memory(self, graph: Graph) -> None:
        if written := [name for name, tensor, start in self._held if tensor.storage.content is not start]:
            uses = graph.body.use_counts()
            used = [name for name, _, start in self._held if uses[start] and name in self._arrays]
            for name, other in itertools.product(written, used):
                if name != other and np.shares_memory(self._arrays.get(name, ()), self._arrays[other]):
                    raise _shared(name, other)


def _shared(name: str, other: str) -> UnsupportedError:
    problem = f"the model writes to {name}, which shares memory with {other}"
    return UnsupportedError(problem, remedy="Give each a tensor of its own, with clone().")


def _caption(title: str) -> str:
    """The heading in a title such as `===== Forward graph 0 =====`, or else the title if it is short."""
    heading = re.search(r"=== ([^=]{1,60}) ===", title)
    caption = heading[1] if heading else title.strip(" :")
    return f": {caption}" if 0 < len(caption) <= 60 else ""


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
