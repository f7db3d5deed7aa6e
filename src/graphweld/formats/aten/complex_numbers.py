"""Complex tensors, as two real ones. The table calls the row `complex.NAME` when an argument is complex."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.aten import elementwise
from graphweld.formats.aten.scalars import PART_TYPES, convert, promote_to_float, result_type
from graphweld.formats.aten.table import call, row, supports
from graphweld.formats.aten.tensors import Complex, Tensor, reading
from graphweld.formats.common.elementary import FUNCTIONS
from graphweld.ir import Value

# Operations that treat both parts alike, by the positions of the arguments that hold elements.
_VIEWS = """
    alias lift_fresh detach resolve_conj resolve_neg view _unsafe_view view_as flatten unflatten squeeze unsqueeze
    permute transpose swapaxes t numpy_T mT movedim expand expand_as select slice narrow split split_with_sizes chunk
    unbind diagonal unfold
"""
_CONVERSIONS = "to _to_copy zeros empty zeros_like empty_like new_zeros new_empty"
_PARTWISE = {
    (0,): f"""
        reshape reshape_as clone cat concat stack repeat tile repeat_interleave flip roll index index_select gather neg
        sum mean cumsum tril triu zero slice_backward select_backward {_CONVERSIONS}
    """,
    (0, 1): "add sub rsub copy fill slice_scatter select_scatter diagonal_scatter",
    (0, 2): "constant_pad_nd masked_fill index_put",
    (0, 3): "pad scatter scatter_add index_add index_copy",
    (1, 2): "where",
}
_PRODUCTS = "mul matmul mm bmm mv dot outer"


def _part(x: Any, which: str) -> Any:
    if isinstance(x, list | tuple):
        return [_part(item, which) for item in reading(x)]
    if isinstance(x, Complex | complex):
        return getattr(x, which)
    if isinstance(x, Tensor):  # a real tensor is not an alias of the result
        return call("clone" if which == "real" else "zeros_like", [x])
    return x if which == "real" or x is None or isinstance(x, str) else 0


def _is_complex(x: Any) -> bool:
    return any(map(_is_complex, x)) if isinstance(x, list | tuple) else isinstance(x, Complex | complex)


def _partwise(name: str, data: Sequence[int]) -> None:
    @row(f"complex.{name}")
    def apply(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        keys = [key for key in (*data, "value", "other") if key in given]
        dtypes = [x for x in given.values() if isinstance(x, str) and x.startswith("torch.") and _is_dtype(x)]
        if name in _CONVERSIONS.split():
            keys = keys if isinstance(args[0], Tensor | Complex) else []
            if "torch.bool" in dtypes or any(type(x) is int or isinstance(x, Tensor | Complex) for x in args[1:]):
                raise UnsupportedError(f"this form of {name} takes no complex tensor", remedy="Use view_as_real.")

        def part(which: str) -> Any:
            ours = {key: _part(x, which) if key in keys else _as_real(x) for key, x in given.items()}
            return call(name, [ours.pop(at) for at in range(len(args))], ours)

        leaders = [args[0]] if name == "copy" else [given[key] for key in keys]
        if not (dtypes[0] in PART_TYPES if dtypes else _is_complex(leaders)):
            return part("real") if _is_complex(leaders) else call(name, [*map(_as_real, args)], kwargs)
        real, imag = part("real"), part("imag")
        return Complex(real, imag) if isinstance(real, Tensor) else [*map(Complex, real, imag)]


def _is_dtype(option: str) -> bool:
    return any(kind in option for kind in ("float", "int", "bool", "complex"))


def _as_real(x: Any) -> Any:
    return x.real if isinstance(x, Complex) else PART_TYPES.get(x, x) if isinstance(x, str) else x


def _bilinear(product: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Complex:
    if not _is_complex(a):
        return Complex(product(a, b.real), product(a, b.imag))
    if not _is_complex(b):
        return Complex(product(a.real, b), product(a.imag, b))
    real = product(a.real, b.real).value - product(a.imag, b.imag).value
    return Complex.of(real, product(a.real, b.imag).value + product(a.imag, b.real).value)


def _product(name: str) -> None:
    @row(f"complex.{name}")
    def apply(self: Any, other: Any) -> Complex:
        return _bilinear(lambda a, b: call(name, [a, b]), self, other)


@row("complex.einsum")
def einsum(equation: str, tensors: Sequence[Any], path: Any = None) -> Complex:
    a, b = tensors
    return _bilinear(lambda *pair: call("einsum", [equation, list(pair)]), a, b)


def _promoted(*operands: Any) -> list[Value]:
    """The real and the imaginary part of each operand, all of one type."""
    parts = [_part(x, which) for x in operands for which in ("real", "imag")]
    values = [x.value if isinstance(x, Tensor) else x for x in parts]
    return [convert(x, result_type(*values, 0.0)) for x in values]


@row("complex.div", "complex.true_divide")
def divide(self: Any, other: Any) -> Complex:
    a, b, c, d = _promoted(self, other)
    if not _is_complex(other):
        return Complex.of(a / c, b / c)
    scale = ops.stop_gradient(ops.maximum(ops.abs(c), ops.abs(d)))  # the divisor's square could overflow
    is_zero, x, y = ops.equal(scale, 0), c / scale, d / scale
    norm = (x * x + y * y) * scale
    real, imag = (a * x + b * y) / norm, (b * x - a * y) / norm
    by_zero = 1 / ops.select(is_zero, scale, 1)
    return Complex.of(ops.select(is_zero, a * by_zero, real), ops.select(is_zero, b * by_zero, imag))


@row("complex.eq")
def equal(self: Any, other: Any) -> Value:
    a, b, c, d = _promoted(self, other)
    return ops.equal(a, c) & ops.equal(b, d)


@row("complex.ne")
def not_equal(self: Any, other: Any) -> Value:
    return ~equal(self, other)


@row("complex.reciprocal")
def reciprocal(self: Complex) -> Complex:
    return divide(1, self)


@row("complex.abs", "complex.absolute")
def modulus(self: Complex) -> Value:
    real, imag = self.values
    length = elementwise.hypot(real, imag)
    divisor = ops.select(ops.equal(length, 0), 1, length)
    return ops.with_slopes(length, real, real / divisor, imag, imag / divisor)


@row("complex.angle")
def phase(self: Complex) -> Value:
    return ops.atan2(self.imag.value, self.real.value)


@row("complex.sgn")
def direction(self: Complex) -> Complex:
    length = modulus(self)
    return Complex.of(*(x / ops.select(ops.equal(length, 0), 1, length) for x in self.values))


@row()
def polar(abs: Value, angle: Value) -> Complex:
    return Complex.of(abs * ops.cos(angle), abs * ops.sin(angle))


@row("complex.exp")
def exp(self: Complex) -> Complex:
    return polar(ops.exp(self.real.value), self.imag.value)


@row("complex.log")
def log(self: Complex) -> Complex:
    return Complex.of(ops.log(modulus(self)), phase(self))


@row("complex.sin")
def sin(self: Complex) -> Complex:
    real, imag = self.values
    return Complex.of(ops.sin(real) * FUNCTIONS["cosh"](imag), ops.cos(real) * FUNCTIONS["sinh"](imag))


@row("complex.cos")
def cos(self: Complex) -> Complex:
    real, imag = self.values
    return Complex.of(ops.cos(real) * FUNCTIONS["cosh"](imag), -ops.sin(real) * FUNCTIONS["sinh"](imag))


@row("complex.pow")
def power(self: Complex, exponent: float) -> Complex:
    if exponent == 2:
        return call("mul", [self, self])
    return polar(ops.pow(modulus(self), exponent), phase(self) * exponent)


@row("complex.sqrt")
def square_root(self: Complex) -> Complex:
    return power(self, 0.5)


@row("complex.square")
def square(self: Complex) -> Complex:
    return power(self, 2)


@row("complex")
def from_parts(real: Value, imag: Value) -> Complex:
    return Complex.of(*promote_to_float(real, imag))


@row()
def view_as_complex(self: Tensor) -> Complex:
    ops.relabel(self.value, (*self.shape[:-1], 2))
    return Complex(call("select", [self, -1, 0]), call("select", [self, -1, 1]))


@row("complex.view_as_real")
def view_as_real(self: Complex) -> Tensor:
    return Tensor(ops.stack(self.values, -1)).standing_for(self.real, self.imag)


@row("complex.contiguous")
def contiguous(self: Complex, memory_format: Any = None) -> Complex:
    """The parts' strides do not tell whether PyTorch would copy."""
    return Complex(*(Tensor(part.value).standing_for(part) for part in (self.real, self.imag)))


@row("complex.real")
def real_part(self: Complex) -> Tensor:
    return self.real


@row("complex.imag")
def imaginary_part(self: Complex) -> Tensor:
    return self.imag


@row("complex.conj", "complex._conj")
def conjugate_view(self: Complex) -> Complex:
    return Complex(self.real, Tensor(-self.imag.value).standing_for(self.imag))


@row("complex.conj_physical", "complex._conj_physical")
def conjugate(self: Complex) -> Complex:
    return Complex.of(self.real.value, -self.imag.value)


@row("_conj")
def conjugate_number(self: complex) -> complex:
    return self.conjugate()


@row("complex.type_as")
def type_as(self: Any, other: Any) -> Any:
    parts = [call("type_as", [_part(self, which), _as_real(other)]) for which in ("real", "imag")]
    return Complex(*parts) if isinstance(other, Complex) else call("clone", parts[:1])


def _of_real_part(name: str) -> None:
    @row(f"complex.{name}")
    def apply(self: Complex, *args: Any) -> Any:
        return call(name, [self.real, *args])


for _name in ("size", "sym_size", "shape", "dim", "numel", "sym_numel", "device"):
    _of_real_part(_name)
for _name in _PRODUCTS.split():
    _product(_name)
for _data, _names in _PARTWISE.items():
    for _name in _names.split():
        _partwise(_name, _data)
for _name in (view + suffix for view in _VIEWS.split() for suffix in ("", "_", "_copy")):
    if supports(_name):
        _partwise(_name, (0,))
