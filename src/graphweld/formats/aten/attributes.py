"""A module's attributes, which one call may change for the next.

Each has a form, which is what every call after the first can count on: a constant, or just a type. Forms are found by
reading the program again until no call contradicts them. Items of containers go by paths, such as `hidden.0`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.errors import UnsupportedError
from graphweld.formats.aten.scalars import Number, python_dtype
from graphweld.formats.aten.tensors import Cell, Tensor, changing, is_tentative, reading
from graphweld.ir import Expr, TensorType

if TYPE_CHECKING:
    from graphweld.formats.aten.program import Program

LATER = "later/"  # begins the name of state that had another type in the first call
STARTED = f"{LATER}started"  # the state that tells the first call from the others


@dataclass(frozen=True)
class Variable:
    """The form of state."""

    type: TensorType
    is_tensor: bool = True

    def __str__(self) -> str:
        return str(self.type)


@dataclass(frozen=True)
class _Constant:
    value: Any
    kind: type  # since 1 == True

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class _Container:
    kind: type
    keys: tuple[Any, ...]

    def __str__(self) -> str:
        return f"a {self.kind.__name__} of {len(self.keys)}"


@dataclass(frozen=True)
class _Unknown:
    """No form at all, which only matters to a program that reads the attribute."""

    history: str


Form = Variable | _Constant | _Container | _Unknown
Forms = Mapping[str, Form]


class Attributes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._cells: dict[str, Cell] = {}
        self._starts: dict[str, Any] = {}
        self.differ_from_saved = False  # whether this reading is untrue of the first call

    def get(self, path: str, saved: Callable[[], Any]) -> Any:
        if path not in self._cells:
            self._cells[path] = Cell([self._start(path, saved())])
            self._starts |= _items(path, self._cells[path][0])
        return self._cells[path][0]

    def set(self, path: str, saved: Callable[[], Any], value: Any) -> None:
        request = self._program.request
        if is_tentative() or path in request.shapes or path in request.weights:
            self.get(path, saved)
        changing(self._cells.setdefault(path, Cell([value])))[0] = value

    def changes(self) -> dict[str, Any]:
        """What the call leaves in each place that it assigned to."""
        ends = {name: item for path, (value,) in self._cells.items() for name, item in _items(path, value)}
        return {name: item for name, item in ends.items() if not _is_same(item, self._starts.get(name, ...))}

    def _start(self, path: str, saved: Any) -> Any:
        """The value as a call begins. `saved` is the ellipsis if the saved module has nothing there."""
        program, own = self._program, form_of(saved)
        form = program.forms.get(path, own)
        if isinstance(form, _Unknown):
            raise UnsupportedError(
                f"the attribute {path} cannot be carried from call to call, since it {form.history}",
                remedy="Fix the sizes with shapes=, keep it in a tensor of one shape, or pass it in and return it.",
            )
        if isinstance(saved, int | float) and form == _variable(own):
            return Number(program.weight(path, array=np.array(saved, python_dtype(saved))).value)
        form = own if program.is_first_call else form
        self.differ_from_saved |= form != own
        if isinstance(form, _Container):
            known = dict(_members(saved)) if isinstance(own, _Container) else {}
            items = {key: self._start(f"{path}.{key}", known.get(key, ...)) for key in form.keys}
            return items if form.kind is dict else form.kind(items.values())
        if form == own or isinstance(form, _Constant):
            return form.value if isinstance(form, _Constant) else saved
        assert isinstance(form, Variable)
        value = program.later_state(path, form.type)
        return value if form.is_tensor else Number(value.value)


def form_of(item: Any) -> Form:
    if isinstance(item, Tensor):
        return Variable(item.type)
    if isinstance(item, Number | Expr):
        return Variable(TensorType((), python_dtype(item)), is_tensor=False)
    if isinstance(item, list | tuple | dict) and type(item) in (list, tuple, dict):
        return _Container(type(item), tuple(key for key, _ in _members(item)))
    return item if isinstance(item, _Container) else _Constant(item, type(item))


def widened(known: Form | None, item: Any, *, is_first_reading: bool) -> Form:
    """The form that allows for `item` too. Only what the first call does may be taken for a constant."""
    form = form_of(item)
    if isinstance(known, _Unknown):
        return known
    if isinstance(form, Variable) and not form.type.is_static:
        return _Unknown(f"becomes {form}, whose size varies")
    if form == known or is_first_reading:
        return form
    if isinstance(general := _variable(form), Variable) and (known is None or _variable(known) == general):
        return general
    return _Unknown(f"goes on changing, from {known or 'its saved value'} to {form}")


def _variable(form: Form) -> Form:
    if isinstance(form, _Constant) and isinstance(form.value, int | float):
        return Variable(TensorType((), python_dtype(form.value)), is_tensor=False)
    return form


def _members(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(reading(container))


def _items(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A container's form stands for it, since it may be changed in place."""
    form = form_of(value)
    yield path, form if isinstance(form, _Container) else value
    for key, item in _members(value) if isinstance(form, _Container) else ():
        yield from _items(f"{path}.{key}", item)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (not isinstance(form := form_of(a), Variable) and form == form_of(b))
