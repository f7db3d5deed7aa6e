"""What an FX node's target means. Python's operators, methods and `torch` functions all lead to the ATen table."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from graphweld.errors import GraphError, UnsupportedError
from graphweld.formats import aten
from graphweld.formats.aten import Number, Tensor, dumped
from graphweld.formats.aten.dumped import Target
from graphweld.formats.aten.signatures import Mismatch, bind
from graphweld.ir import Expr

_OPERATION = re.compile(r"(?:[\w.]+\.)?(aten|prims|quantized_decomposed|dim_order_ops)\.(\w+)(?:\.(\w+))?")
_MODULES = re.compile(r"math|torch(\.(functional|special|_VF|_C\._nn|_C\._linalg))?")
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul", "floordiv", "neg", "abs")},
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"truediv": "div", "mod": "remainder", "invert": "bitwise_not", "not_": "__not__"},
    **{"and_": "__and__", "or_": "__or__", "xor": "__xor__", "lshift": "__lshift__", "rshift": "__rshift__"},
    **{"len": "len", "max": "max", "min": "min", "is_": "__is__", "is_not": "__isnot__"},
    **{"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "iand": "__iand__", "ior": "__ior__"},
}
# Python lets these take a list's items as separate arguments: the list starts at this position.
_SPREAD = {
    **dict.fromkeys(("view", "reshape", "permute", "expand", "repeat", "tile", "flip", "sum_to_size"), 1),
    **dict.fromkeys(("new_zeros", "new_ones", "new_empty", "einsum"), 1),
    **dict.fromkeys(("zeros", "ones", "empty", "rand", "randn", "broadcast_tensors"), 0),
}
# To Python, a number after the tensor is an axis. To ATen it is a dtype or a flag.
_AXIS_SECOND = ("sum", "prod", "mean", "var", "std", "var_mean", "std_mean")
# The parameters after the first of those torch.nn.functional functions that order them differently from ATen.
_OPTIONS = {
    **dict.fromkeys(("relu", "relu6", "selu", "silu", "mish", "hardsigmoid", "hardswish"), "inplace"),
    **dict.fromkeys(("elu", "celu"), "alpha inplace"),
    **dict.fromkeys(("threshold", "_threshold"), "threshold value inplace"),
    **dict.fromkeys(("softmax", "log_softmax"), "dim _stacklevel dtype"),
    **dict.fromkeys(("mse_loss", "l1_loss"), "target size_average reduce reduction"),
    "smooth_l1_loss": "target size_average reduce reduction beta",
    "huber_loss": "target reduction delta weight",
    "binary_cross_entropy": "target weight size_average reduce reduction",
    "binary_cross_entropy_with_logits": "target weight size_average reduce reduction pos_weight",
    "leaky_relu": "negative_slope inplace",
    "hardtanh": "min_val max_val inplace",
    "nll_loss": "target weight size_average ignore_index reduce reduction",
    "cross_entropy_loss": "target weight size_average ignore_index reduce reduction label_smoothing",
    "instance_norm": "running_mean running_var weight bias use_input_stats momentum eps",
    "batch_norm": "running_mean running_var weight bias training momentum eps",
}
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


class Limits(NamedTuple):
    """What `torch.finfo` gives."""

    min: float
    max: float
    eps: float
    tiny: float


def resolve(opcode: str, target: str) -> Target | None:
    """The function for a `call_function` or `call_method` node, or None if there is none."""
    module, _, name = target.rpartition(".")
    if opcode == "call_method":
        return functools.partial(checked, _where) if target == "where" else _python(target)
    if opcode != "call_function":
        return None
    if match := _OPERATION.fullmatch(target):
        return _operation(*match.groups())
    if module in ("operator", "_operator", "builtins"):
        if name in _BUILTINS:
            return functools.partial(checked, _BUILTINS[name])
        return functools.partial(aten.call, _OPERATORS[name]) if name in _OPERATORS else None
    if module == "torch.nn.functional":
        return _functional(name)
    return _python(name) if _MODULES.fullmatch(module) else None


def _functional(name: str) -> Target | None:
    if name in _FUNCTIONAL:
        return functools.partial(checked, _FUNCTIONAL[name])
    name = "cross_entropy_loss" if name == "cross_entropy" else name
    function = None if name == "unfold" else _python(name)  # it has only its name in common with ATen's
    if function is None or name not in _OPTIONS:
        return function
    options = _OPTIONS[name].split()

    def call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return function([*args[:1], *args[1 + len(options) :]], {**dict(zip(options, args[1:])), **kwargs})

    return call


def _operation(namespace: str, name: str, overload: str | None) -> Target | None:
    if namespace != "aten":
        return functools.partial(aten.call, row) if aten.supports(row := f"{namespace}.{name}") else None
    if not dumped.is_known(name) or (overload == "dtype" and (name == "view" or not aten.supports(name))):
        return None
    if (overload or "").startswith(("dim", "correction")) and (function := _python(name)):
        return dumped.or_decomposed(function, name, overload)
    return functools.partial(dumped.call, name, overload)


def _python(name: str) -> Target | None:
    def call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        options = {key: value for key, value in kwargs.items() if key != "_stacklevel"}
        at = _SPREAD.get(name)
        if at is not None and args[at:] and not isinstance(args[at], list | tuple):
            args = [*args[:at], list(args[at:])]
        if name in _AXIS_SECOND and len(args) > 1 and type(args[1]) is int:
            args = [args[0], [args[1]], *args[2:]]
        if name == "split" and "split_size_or_sections" in options:
            args = [*args, options.pop("split_size_or_sections")]
        if "loss" in name or "entropy" in name:
            given = {key: value for key, value in options.items() if value is not None}
            options = {key: _REDUCTIONS.get(x, x) if key == "reduction" else x for key, x in given.items()}
        return aten.call(f"{name}_" if options.pop("inplace", False) else name, args, options)

    return call if aten.supports(name) else None


def checked(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        bound = bind(function, args, kwargs)
    except Mismatch as mismatch:
        raise UnsupportedError(f"cannot take these arguments: {mismatch}", remedy="Print an ATen graph.") from None
    return bound()


def _subscript(x: Tensor, key: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that a subscript's numbers and slices make, and the index tensors that remain, by axis."""
    parts = [aten.call("tensor", [k]) if isinstance(k, list) else k for k in (key if type(key) is tuple else [key])]
    widths = [len(k.shape) if isinstance(k, Tensor) and k.dtype.kind == "b" else k not in (None, ...) for k in parts]
    axis, indices = 0, list[Tensor | None]()
    for part, width in zip(parts, widths):
        if isinstance(part, bool):
            raise UnsupportedError("a bool as an index is not supported", remedy="Use None to add an axis.")
        if isinstance(part, int | Expr | Number):
            x = aten.call("select", [x, axis, part])
            continue
        if part is None:
            x, width = aten.call("unsqueeze", [x, axis]), 1
        elif part is ...:
            width = len(x.shape) - axis - sum(widths[parts.index(...) :])
        elif isinstance(part, slice):
            x = aten.call("slice", [x, axis, part.start, part.stop, 1 if part.step is None else part.step])
        indices += [None] * width if part is None or part is ... or isinstance(part, slice) else [part]
        axis += width
    return x, indices if any(indices) else []


def _getitem(self: Any, key: Any) -> Any:
    if isinstance(self, Tensor):
        view, indices = _subscript(self, key)
        return aten.call("index", [view, indices]) if indices else view
    if isinstance(key, slice):
        return aten.call("slice", [self, key.start, key.stop, key.step or 1])
    return aten.call("__getitem__", [self, key])


def _setitem(self: Tensor, key: Any, value: Any) -> None:
    view, indices = _subscript(self, key)
    aten.call("index_put_" if indices else "copy_", [view, indices, value] if indices else [view, value])


def _getattr(self: Any, name: str) -> Any:
    if isinstance(self, Limits) and name in Limits._fields:
        return getattr(self, name)
    if isinstance(self, tuple) and name in ("values", "indices"):
        return aten.call("__getitem__", [self, int(name == "indices")])
    if name not in ("shape", "dtype", "device", "ndim", "T", "mT", "data", "is_cuda", "requires_grad"):
        raise GraphError(f"{self!r} has no attribute {name}")
    return aten.call(name, [self])


def _same(a: Any) -> Any:
    return a


def _where(self: Any, condition: Any, other: Any) -> Any:
    return aten.call("where", [condition, self, other])


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return aten.call("dropout_" if inplace and training else "dropout", [input, p, training])


def _channel_dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return aten.call("feature_dropout", [input, p, training])


def _embedding(
    input: Any,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    padding = -1 if padding_idx is None else padding_idx if padding_idx >= 0 else padding_idx + weight.shape[0]
    return aten.call("embedding", [weight, input, padding, scale_grad_by_freq])


def _max_pool(count: int) -> Callable[..., Any]:
    def max_pool(*args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        return aten.call(f"max_pool{count}d{'_with_indices' * any([return_indices, *args[6:]])}", args[:6], kwargs)

    return max_pool


_BUILTINS: dict[str, Callable[..., Any]] = {"getitem": _getitem, "setitem": _setitem, "getattr": _getattr, "pos": _same}
# The functions whose arguments differ from those of their ATen namesakes.
_FUNCTIONAL: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "embedding": _embedding,
    **{f"dropout{count}d": _channel_dropout for count in (1, 2, 3)},
    **{f"max_pool{count}d{suffix}": _max_pool(count) for count in (1, 2, 3) for suffix in ("", "_with_indices")},
}
