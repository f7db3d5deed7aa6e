"""The attributes that a module assigns to while it is exported, which `torch.export` would put back and forget."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from graphweld.errors import UnsupportedError
from graphweld.formats.aten import Number, Program, Tensor, live
from graphweld.formats.aten.program import Contradicted
from graphweld.ir import Expr

# What every module has, and the list in which a recurrent layer caches its own parameters.
_BOOKKEEPING = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}
_TRACED = (torch.Tensor, *live.SYMBOLIC)


class _Place(NamedTuple):
    """An attribute. Its value is the ellipsis while it does not exist."""

    owner: Any
    name: str

    @property
    def _table(self) -> dict[str, Any]:
        own = vars(self.owner)
        return next((own[kind] for kind in ("_buffers", "_parameters") if self.name in own.get(kind, ())), own)

    def get(self) -> Any:
        return self._table.get(self.name, ...)

    def put(self, value: Any) -> None:
        if value is ...:
            self._table.pop(self.name, None)
        else:
            self._table[self.name] = value


class Assignments:
    """Traces a module with the attributes that it both changes and reads as further inputs and outputs."""

    def __init__(self, module: nn.Module, trace: Callable[[AbstractContextManager[None]], ExportedProgram]) -> None:
        self._module, self._trace = module, trace
        self._changed: dict[str, _Place] = {}
        self._carried: dict[str, _Place] = {}
        self._plain: ExportedProgram | None = None  # the trace of a module that carries nothing
        self._starts: dict[str, Any] = {}
        self._ends: dict[str, Any] = {}
        self._replaced: dict[str, Any] = {}  # what gave way to the starts
        self._before: dict[str, tuple[Any, Any]] = {}  # during a call: each attribute, and its items then
        self.inputs: dict[str, Tensor] = {}  # by the names of the buffers that stand for them

    def trace(self, program: Program) -> ExportedProgram:
        """Raises `Contradicted` if the trace shows that there is more to watch."""
        if self._plain:
            return self._plain
        self.inputs, self._ends, known = {}, {}, (len(self._changed), len(self._carried))
        try:
            exported = self._trace(self._watching(program))
        finally:  # a trace may fail for want of what it has just shown
            if known != (len(self._changed), len(self._carried)):
                raise Contradicted({})
        self._plain = None if self._carried else exported
        return exported

    def finish(self, program: Program, results: Sequence[Any]) -> Sequence[Any]:
        """Makes the assignments, which end the results, and returns the module's own."""
        leaves, structure = tree_flatten(self._ends)
        count = len(results) - sum(isinstance(leaf, _TRACED) for leaf in leaves)
        traced = iter(results[count:])
        leaves = [next(traced) if isinstance(leaf, _TRACED) else leaf for leaf in leaves]
        for path, value in tree_unflatten(leaves, structure).items():
            program.attributes.set(path, lambda: ..., value)
        return results[:count]

    @contextmanager
    def _watching(self, program: Program) -> Iterator[None]:
        with ExitStack() as undo:
            self._starts = {path: self._start(program, path, undo) for path in self._carried}
            undo.enter_context(self._module.register_forward_pre_hook(lambda *_: self._begin(), prepend=True))
            undo.enter_context(self._module.register_forward_hook(lambda _, __, output: self._end(output)))
            for path, place in self._changed.items():
                undo.callback(place.put, place.get())
                self._watch(path, place, undo)
            yield

    def _start(self, program: Program, path: str, undo: ExitStack) -> Any:
        """The attribute as the call finds it, with each tensor as a function that fetches its buffer once traced."""

        def stand_in(item: Any) -> Any:
            if isinstance(item, Number | Expr):
                remedy = "Keep it in a tensor, with register_buffer."
                raise UnsupportedError(f"every call changes the Python number {path}", remedy=remedy)
            if not isinstance(item, Tensor):
                return item
            self.inputs[name := f"_carried_{len(self.inputs)}"] = item
            example = torch.zeros(item.shape, dtype=getattr(torch, item.dtype.name))
            self._module.register_buffer(name, example, persistent=False)
            undo.callback(delattr, self._module, name)
            return partial(self._module.get_buffer, name)

        return tree_map(
            stand_in, program.attributes.get(path, lambda: _saved(program, path, self._carried[path].get()))
        )

    def _watch(self, path: str, place: _Place, undo: ExitStack) -> None:
        """An attribute that is assigned before it is read, such as a normalised weight, carries nothing."""
        if not isinstance(place.owner, nn.Module):
            self._carried[path] = place
            return
        kind: Any = type(place.owner)

        def look_up(owner: Any, name: str) -> Any:
            if name == place.name and path in self._before and place.get() is self._before[path][0]:
                self._carried[path] = place
            return kind.__getattribute__(owner, name)

        place.owner.__class__ = type(kind.__name__, (kind,), {"__getattribute__": look_up})
        undo.callback(setattr, place.owner, "__class__", kind)

    def _begin(self) -> None:
        self._replaced = {path: self._carried[path].get() for path in self._starts}
        for path, start in self._starts.items():
            self._carried[path].put(tree_map(lambda x: x() if isinstance(x, partial) else x, start))
        places = dict(_places(self._module)) | self._changed
        self._before = {path: (place.get(), tree_flatten(place.get())) for path, place in places.items()}

    def _end(self, output: Any) -> Any:
        before, self._before = self._before, {}
        self._ends = tree_map(lambda item: item, {path: self._carried[path].get() for path in self._starts})  # a copy
        for path, place in (dict(_places(self._module)) | self._changed).items():
            held, (leaves, structure) = before.get(path, (..., tree_flatten(...)))
            now, shape = tree_flatten(place.get())
            if shape != structure or not all(map(_is_same, leaves, now)):
                self._changed[path] = place
                _take_back(place, _refilled(held, tree_unflatten(leaves, structure)))
        for path, value in self._replaced.items():
            self._carried[path].put(value)
        ends = [leaf for leaf in tree_leaves(self._ends) if isinstance(leaf, _TRACED)]
        return (output, ends) if ends else output


def _places(root: nn.Module) -> Iterator[tuple[str, _Place]]:
    """The attributes of all modules, and of the objects in which they keep tensors."""
    for prefix, module in root.named_modules():
        plain = [name for name in vars(module) if name not in _BOOKKEEPING]
        for name in (*plain, *module._buffers, *module._parameters):
            path, place = f"{prefix}.{name}".removeprefix("."), _Place(module, name)
            yield path, place
            held = place.get()
            fields = {} if callable(held) or isinstance(held, torch.Tensor) else getattr(held, "__dict__", {})
            if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(fields)):
                yield from ((f"{path}.{field}", _Place(held, field)) for field in fields)


def _take_back(place: _Place, value: Any) -> None:
    if isinstance(value, torch.Tensor) and place.name in vars(place.owner).get("_buffers", ()):
        setattr(place.owner, place.name, value.clone())  # `torch.export` copies the last one assigned over the old
    place.put(value)


def _refilled(held: Any, copy: Any) -> Any:
    """`held`, with the items of an earlier copy if they may have changed."""
    if isinstance(held, list):
        held[:] = copy
    elif isinstance(held, dict):
        held.clear()
        held.update(copy)
    return held


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _saved(program: Program, path: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return program.weight(path, array=live.array_of(value))
    if type(value) in (list, tuple):
        return type(value)(_saved(program, f"{path}.{at}", item) for at, item in enumerate(value))
    if type(value) is dict:
        return {key: _saved(program, f"{path}.{key}", item) for key, item in value.items()}
    if value is None or value is ... or isinstance(value, int | float | str):
        return value
    problem = f"a call changes {path}, and a {type(value).__name__} cannot be carried to the next"
    raise UnsupportedError(problem, remedy="Keep tensors in buffers, lists, tuples or dicts.")
