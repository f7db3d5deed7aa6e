"""The boundary of a PyTorch program: its inputs and weights, its outputs, and what it writes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphweld import ops
from graphweld.errors import GraphError, InputError, ReadError
from graphweld.formats.aten.scalars import Number, convert, python_dtype
from graphweld.formats.aten.tensors import Storage, Tensor, reading
from graphweld.formats.reading import Assembly, Request
from graphweld.ir import Array, DType, Expr, Graph, TensorType, Value

_DEVICE = re.compile(
    r"""(?:\]|device[=:] ?|type=['"]|value="|\[ )(cuda|CUDA|xpu|mps|hpu|npu|xla|mtia|meta)(?![a-z_])"""
)
_MOST_LISTED = 20


class Program(Assembly):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._arguments: dict[str, Storage] = {}
        self._holders: dict[str, Callable[[], Any]] = {}
        self._weights: dict[str, tuple[Tensor, Value]] = {}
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

    def rebind(self, name: str, holder: Callable[[], Any]) -> None:
        """Makes an input end up as the tensor that `holder` gives once the program has run."""
        self._holders[name] = holder

    def weight(
        self, name: str, shape: Sequence[Any] | None = None, dtype: DType | None = None, array: Array | None = None
    ) -> Tensor:
        """A named constant, which is missing unless its `array` is given. Asking again gives the same tensor."""
        if name not in self._weights:
            value = self.absent_constant(name, shape, dtype) if array is None else ops.constant(array, name=name)
            self._weights[name] = Tensor(value), value
            self._weights[name][0].storage.born = -1  # it was there all along, even if a loop mentions it first
        return self._weights[name][0]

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
            elif result is not None:
                raise ReadError(f"the graph returns {result!r}", remedy="Return tensors or numbers.")
        for name, (tensor, initial) in self._weights.items():
            if tensor.storage.content is not initial:
                self.note(f"the source writes to the constant {name}; every call starts again from its given value")
        final = {name: storage.value for name, storage in self._arguments.items()}
        for name, holder in self._holders.items():
            held, type = holder(), self.inputs[name].type
            if not isinstance(held, Tensor) or (len(held.shape), held.dtype) != (type.rank, type.dtype):
                raise GraphError(f"{name} is {type}, but ends up as {held!r}", remedy="Give it that shape.")
            final[name] = ops.relabel(held.value, type.shape)
        return self.graph(outputs, {name: value for name, value in final.items() if value is not self.inputs[name]})


def _caption(title: str) -> str:
    """The heading in a title such as `===== Forward graph 0 =====`, or else the title if it is short."""
    heading = re.search(r"=== ([^=]{1,60}) ===", title)
    caption = heading[1] if heading else title.strip(" :")
    return f": {caption}" if 0 < len(caption) <= 60 else ""


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
