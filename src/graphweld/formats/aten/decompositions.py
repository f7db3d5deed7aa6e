"""The long tail of ATen, through PyTorch's own decompositions. Importing this imports PyTorch.

What the table refuses is run on fake tensors, which have types but no elements, as its decomposition. Each operation
that this dispatches goes to the table in turn, or is decomposed further.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from graphweld.errors import Error, UnsupportedError
from graphweld.formats.aten import live, table
from graphweld.formats.aten.symbolic import Sizes
from graphweld.formats.aten.tensors import Complex, Tensor
from graphweld.ir import Expr, dims

_DEEPEST = 10  # decompositions nest three or four deep; beyond this they are going round in a circle

# The backward kernels of these give no slope at a bound, although they are decomposed with `clamp`, which does.
_FLAT_AT_BOUNDS = re.compile(r"aten\.multi(label)?_margin_loss")


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def map(self, function: Callable[[Any], Any]) -> Call:
        return Call(mapped(self.args, function), {key: mapped(x, function) for key, x in self.kwargs.items()})

    def fitted(self, operation: Any) -> Call:
        """TorchScript passes even the keyword-only arguments by position."""
        keywords = [parameter.name for parameter in operation._schema.arguments if parameter.kwarg_only]
        count = len(operation._schema.arguments) - len(keywords)
        return Call(self.args[:count], {**dict(zip(keywords, self.args[count:])), **self.kwargs})


def mapped(nest: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(mapped(item, function) for item in nest)
    return function(nest)


class Translator(TorchDispatchMode):
    def __init__(self, fake_mode: FakeTensorMode, sizes: Sizes) -> None:
        super().__init__()
        self._fake_mode, self._sizes = fake_mode, sizes
        self._handles: dict[int, tuple[torch.Tensor, Tensor]] = {}  # by id, with the fake that keeps the id taken
        self._decomposing: list[str] = []  # the outermost first

    def translate(self, operation: Any, ours: Call, fakes: Call, expected: Any) -> Any:
        """Builds one operation. `fakes` and `expected` are PyTorch's idea of its arguments and its result."""
        try:
            namespace, name, overload = str(operation).split(".")
            if name in ("clamp", "clamp_min") and any(map(_FLAT_AT_BOUNDS.match, self._decomposing)):
                namespace, name = "graphweld", "flat_clamp"
            result = table.call(table.row_name(namespace, name, overload), *ours)
            live.check(result, expected)
        except Error as refusal:
            try:
                result = self.decompose(operation, ours, fakes)
                live.check(result, expected)
            except Exception as error:  # decompositions turn down arguments with all kinds of exceptions
                raise refusal from error
        return result

    def decompose(self, operation: Any, ours: Call, fakes: Call) -> Any:
        if len(self._decomposing) == _DEEPEST:
            raise UnsupportedError(f"{operation} decomposes without end")

        def decomposition(*args: Any, **kwargs: Any) -> Any:
            result = operation.decompose(*args, **kwargs)  # if it is defined as a composite
            if result is NotImplemented and operation in decomposition_table:
                result = decomposition_table[operation](*args, **kwargs)
            if result is NotImplemented:
                raise UnsupportedError(f"{operation} has no decomposition")
            return result

        self._decomposing.append(str(operation))
        try:
            return self.follow(decomposition, ours, fakes)
        finally:
            self._decomposing.pop()

    def follow(self, function: Callable[..., Any], ours: Call, fakes: Call) -> Any:
        """Builds the operations that `function` dispatches."""
        self._pair((fakes.args, list(fakes.kwargs.values())), (ours.args, list(ours.kwargs.values())))
        environment = self._fake_mode.shape_env
        quietly = environment.ignore_fresh_unbacked_symbols() if environment else contextlib.nullcontext()
        with quietly, torch.no_grad(), enable_python_dispatcher(), self._fake_mode, self:
            result = function(*fakes.args, **fakes.kwargs)
        return mapped(result, self._ours)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fakes = Call(args, kwargs or {})
        expected = operation(*fakes.args, **fakes.kwargs)
        gives_tensors = any(isinstance(x, torch.Tensor) for x in tree_leaves(expected))
        if (
            operation.namespace != "prim" and gives_tensors
        ) or operation is torch.ops.aten._linalg_check_errors.default:
            self._pair(expected, self.translate(operation, fakes.map(self._ours), fakes, expected))
        return expected

    def _pair(self, fake: Any, ours: Any) -> None:
        if isinstance(fake, torch.Tensor):
            self._handles[id(fake)] = fake, ours
        elif isinstance(fake, list | tuple):
            for pair in zip(fake, ours):
                self._pair(*pair)

    def _ours(self, fake: Any) -> Any:
        if isinstance(fake, FakeTensor):
            return self._handles[id(fake)][1]
        if isinstance(fake, torch.Tensor):
            return live.held(fake)
        return self._sizes.of(fake) if isinstance(fake, live.SYMBOLIC) else live.plain(fake)


def decompose(name: str, overload: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Builds an ATen operation that was read from a file."""

    def build(translator: Translator, ours: Call, fakes: Call) -> Any:
        operation = getattr(getattr(torch.ops.aten, name), overload)
        return translator.decompose(operation, ours.fitted(operation), fakes.fitted(operation))

    return _on_fakes(name, build, args, kwargs)


def has_decomposition(name: str, overload: str) -> bool:
    operation: Any = getattr(getattr(torch.ops.aten, name, None), overload, None)
    return isinstance(operation, torch._ops.OpOverload) and (
        operation in decomposition_table or operation._can_decompose()
    )


def overloads(name: str) -> dict[str, list[str]]:
    """The overloads of an ATen operation, with the names of their parameters."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name.isidentifier() else []
    return {schema.overload_name or "default": [x.name for x in schema.arguments] for schema in schemas}


@functools.cache
def _tensor_functions() -> dict[str, Callable[..., Any]]:
    """PyTorch's functions of tensors. A dump can reach no others, such as `torch.load`."""
    listed = torch.overrides.get_overridable_functions()
    allowed = {id(function) for functions in listed.values() for function in functions}
    owners = {"torch": torch, "Tensor": torch._C.TensorBase, "torch.nn.functional": torch.nn.functional}
    owners |= {f"torch.{name}": getattr(torch, name) for name in ("functional", "linalg", "special", "fft")}
    found = {f"{path}.{name}": x for path, owner in owners.items() for name, x in vars(owner).items()}
    return {path: x for path, x in found.items() if id(x) in allowed and callable(x)}


def has_function(path: str) -> bool:
    return path in _tensor_functions()


def follow(path: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Builds a call of a Python function such as `torch.nn.functional.unfold` or `Tensor.tensor_split`."""

    def build(translator: Translator, ours: Call, fakes: Call) -> Any:
        result = translator.follow(_tensor_functions()[path], ours, fakes)
        if not any(isinstance(x, Tensor | Complex) for x in tree_leaves(result)):
            raise TypeError("what it says of a fake tensor need not hold for the real one")
        return result

    return _on_fakes(path, build, args, kwargs)


def _on_fakes(
    name: str, build: Callable[[Translator, Call, Call], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """A variable size becomes a symbol without an example value, so a decomposition that would branch on it fails."""
    environment, sizes, symbols = ShapeEnv(), Sizes(), dict[Expr, Any]()

    def fake(x: Any) -> Any:
        if isinstance(x, Complex):
            return torch.empty([fake(size) for size in x.shape], dtype=getattr(torch, x.real.dtype.name).to_complex())
        if isinstance(x, Tensor):
            return torch.empty([fake(size) for size in x.shape], dtype=getattr(torch, x.dtype.name))
        if not isinstance(x, Expr):
            return options.get(x, x) if isinstance(x, str) else x
        if x not in symbols:
            symbols[x] = environment.create_unbacked_symint()
            if dims.proves(x):
                torch._check(symbols[x] >= int(dims.proves(x - 1)))
            sizes.learn(symbols[x], x)
        return symbols[x]

    kinds = torch.dtype | torch.layout | torch.memory_format
    options = {str(x): x for x in vars(torch).values() if issubclass(type(x), kinds)}
    mode = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=environment)
    try:
        with mode, environment.ignore_fresh_unbacked_symbols():
            fakes = Call(args, kwargs).map(fake)
        if not any(isinstance(x, torch.Tensor) for x in tree_leaves((fakes.args, fakes.kwargs))):
            raise TypeError("it takes no tensor")
        return build(Translator(mode, sizes), Call(args, kwargs), fakes)
    except Exception as error:
        raise UnsupportedError(f"unsupported operation: {name}", remedy="See docs/operations.md.") from error
