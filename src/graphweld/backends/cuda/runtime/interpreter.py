"""Triton's interpreter in place of a GPU, for `TRITON_INTERPRET=1`. It runs the same kernels on the host's memory."""

from __future__ import annotations

import dataclasses
import functools
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from graphweld.backends.cuda.codegen import functions
from graphweld.backends.cuda.codegen.arithmetic import LIBDEVICE
from graphweld.backends.cuda.image import Kernel
from graphweld.backends.cuda.runtime.arrays import DeviceMemory
from graphweld.backends.cuda.runtime.device import Call, Replay
from graphweld.interpreter import COARSE
from graphweld.ir import Array, Op
from graphweld.ir.types import BF16, F32, I64, U16, U64

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_OPTIONS = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)  # which takes most of the time

_lock = threading.Lock()  # the interpreter keeps its state in Triton's modules


class Interpreter:
    memory = DeviceMemory(torch.device("cpu"))

    def record(self, calls: Sequence[Call]) -> Replay:
        def replay(bases: Sequence[int]) -> None:
            for call in calls:
                launch(call.kernel, call.programs, [bases[base] + offset for base, offset in call.arguments])

        return replay

    def turn(self, held: Iterable[torch.Tensor | None]) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self) -> None:
        pass

    def nanoseconds(self, action: Callable[[], None]) -> int:
        start = time.perf_counter_ns()
        action()
        return time.perf_counter_ns() - start


def launch(kernel: Kernel, programs: int, values: Sequence[int]) -> None:
    assert all(values[at] % 16 == 0 for at in kernel.aligned), "a GPU would fault"
    arguments = []
    for name, value in zip(kernel.types, values, strict=True):
        type = tl.str_to_ty(name, None)
        arguments.append(
            tl.tensor(TensorHandle(np.array([value], I64).view(U64 if name[0] == "*" else I64), type), type)
        )
    with (
        _lock,
        np.errstate(all="ignore"),
        mock.patch.multiple(interpreter_builder, binary_op=_binary, options=_OPTIONS),
    ):
        _function(kernel)[(programs,)](*arguments)


@functools.lru_cache(maxsize=1024)
def _function(kernel: Kernel) -> Any:
    return InterpretedFunction(functions.define(kernel, _library()))


@functools.cache
def _library() -> dict[str, Any]:
    """The interpreter has no libdevice and no true bfloat16, and in some versions no loop over a variable range."""
    libdevice = {theirs: functools.partial(_elementwise, Op.by_name[ours]) for ours, theirs in LIBDEVICE.items()}
    replaced = {
        "libdevice": types.SimpleNamespace(**libdevice),
        "range": _range,
        "to_bfloat16": lambda x: _like(x, x.handle.data.astype(BF16).view(U16), tl.bfloat16),
        "from_bfloat16": lambda x: _like(x, _array(x).astype(F32), tl.float32),
        "dot": _dot,
        "reduce": lambda x, kind: _like(x, _UFUNCS[kind].reduce(_array(x), 1, _array(x).dtype, keepdims=True)),
        "scan": lambda x, kind: _like(x, _UFUNCS[kind].accumulate(_array(x), 1, _array(x).dtype)),
    }
    return functions.namespace(lambda function: function, replaced)


def _binary(*arguments: Any) -> Any:
    """The interpreter gives a comparison its operands' type, and spreads a scalar one as that."""
    result = type(interpreter_builder).binary_op(interpreter_builder, *arguments)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _array(x: Any) -> Array:
    return x.handle.data.view(BF16) if x.dtype == tl.bfloat16 else x.handle.data


def _like(x: Any, array: Array, dtype: Any = None) -> Any:
    dtype = dtype or x.dtype
    return tl.tensor(TensorHandle(array, dtype), tl.block_type(dtype, list(array.shape)) if x.shape else dtype)


def _elementwise(op: Op, *operands: Any) -> Any:
    arrays = np.broadcast_arrays(*map(_array, operands))
    return _like(max(operands, key=lambda x: len(x.shape)), np.asarray(op.evaluate(*arrays), arrays[0].dtype))


def _dot(a: Any, b: Any, total: Any, precision: str) -> Any:
    operands = [_array(x) for x in (a, b)]
    if precision == "tf32" and a.dtype == tl.float32:
        operands = list(map(COARSE["tf32"], operands))
    sums = _array(total)
    wide = F32 if sums.dtype == F32 else np.float64
    return _like(total, sums + np.matmul(*(x.astype(wide) for x in operands)).astype(sums.dtype))


def _range(*bounds: Any) -> Iterator[Any]:
    """As when it is compiled, the counter is a tensor of its bounds' type."""
    is_wide = any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds)
    for at in range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds)):
        yield tl.full((), at, tl.int64 if is_wide else tl.int32)
