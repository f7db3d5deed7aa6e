"""PyTorch's own objects as the table takes them. Importing this imports PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._C import _to_dlpack_versioned
from torch.utils._python_dispatch import _disable_current_modes

from graphweld import ops
from graphweld.errors import UnsupportedError
from graphweld.formats.aten.scalars import PART_TYPES, element_type
from graphweld.formats.aten.table import call
from graphweld.formats.aten.tensors import Complex, Tensor
from graphweld.ir import Array, DType
from graphweld.ir.types import BF16

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_REMEDY = "Use dense CPU or CUDA tensors."


def dtype_of(tensor: torch.Tensor) -> DType:
    """The element type of a tensor that generated code could hold."""
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise UnsupportedError(f"a {kind} tensor on {tensor.device} is not supported", remedy=_REMEDY)
    return element_type(str(tensor.dtype))


def part_type(tensor: torch.Tensor) -> DType:
    """The same for the parts of a complex tensor."""
    return element_type(PART_TYPES[str(tensor.dtype)]) if _is_dense_complex(tensor) else dtype_of(tensor)


def _is_dense_complex(tensor: torch.Tensor) -> bool:
    return tensor.is_complex() and tensor.layout == torch.strided and tensor.device.type in ("cpu", "cuda")


def held(tensor: torch.Tensor, make: Callable[[Array], Tensor] = lambda x: Tensor(ops.constant(x))) -> Tensor | Complex:
    """A real tensor as a constant, or as what `make` makes of its array. A complex one is an array of pairs."""
    if not tensor.is_complex():
        return make(array_of(tensor))
    with _disable_current_modes():
        pairs = array_of(torch.view_as_real(tensor.resolve_conj()))
    return call("view_as_complex", [make(pairs)])


def array_of(tensor: torch.Tensor) -> Array:
    """A view of a real tensor's memory, which holds until the tensor is resized. One on a GPU is copied instead."""
    with _disable_current_modes():
        return (bfloat16_view if dtype_of(tensor) == BF16 else view)(tensor.detach().cpu())


def view(tensor: torch.Tensor) -> Array:
    """`array_of` for a type that NumPy has. Unlike `Tensor.numpy`, it leaves the tensor resizable."""
    loan = _DlpackView()
    loan.tensor = tensor if tensor.data_ptr() and not tensor.is_neg() else _with_memory(tensor)
    return np.from_dlpack(loan)  # type: ignore[arg-type]


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd has tensors that only stand for their values: zeros without memory, and negations still to be done."""
    if tensor._is_zerotensor() or tensor.is_neg() or not tensor.numel():
        return tensor.clone()
    raise UnsupportedError(f"a {type(tensor).__name__} has no memory of its own", remedy="Use dense CPU tensors.")


def bfloat16_view(tensor: torch.Tensor) -> Array:
    return view(tensor.resolve_neg().view(torch.int16)).view(BF16)


class _DlpackView:
    """`Tensor.__dlpack__` takes several times as long, and refuses parameters."""

    __slots__ = ("tensor",)
    tensor: torch.Tensor

    def __dlpack__(self, dl_device: Any = None, copy: Any = None, max_version: Any = None) -> Any:
        return _to_dlpack_versioned(self.tensor)


def plain(argument: Any) -> Any:
    """An argument that is no tensor, size or list."""
    if isinstance(argument, torch.dtype | torch.layout | torch.memory_format | torch.device):
        return str(argument)
    if argument is None or isinstance(argument, int | float | complex | str):
        return argument
    raise UnsupportedError(f"an argument of type {type(argument).__name__} is not supported", remedy="Leave it out.")


def check(result: Any, expected: Any) -> None:
    """Refuses a result whose type is not the one that PyTorch gives it."""
    if isinstance(expected, list | tuple):
        fits = isinstance(result, list | tuple) and len(result) == len(expected)
        for ours, theirs in zip(result, expected) if fits else ():
            if ours is not None:  # a row may leave out what only a backward kernel reads
                check(ours, theirs)
    elif isinstance(expected, torch.Tensor) and not isinstance(result, complex):
        dtype, fits = part_type(expected), isinstance(result, Complex if expected.is_complex() else Tensor)
        fits = fits and (getattr(result, "real", result).dtype, len(result.shape)) == (dtype, expected.ndim)
        fits = fits and all(a == b for a, b in zip(result.shape, expected.shape) if type(a) is type(b) is int)
    else:
        fits = expected is None or not isinstance(result, Tensor)
    if not fits:
        wanted = f"{expected.dtype}{list(expected.shape)}" if isinstance(expected, torch.Tensor) else "another type"
        problem = f"these arguments are not supported: they would give {result!r}, where PyTorch gives {wanted}"
        raise UnsupportedError(problem, remedy="Express this step with other operations.")
