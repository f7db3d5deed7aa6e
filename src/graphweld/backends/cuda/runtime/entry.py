"""A model's function: it checks the arguments, moves those on the host, and allocates the outputs."""

from __future__ import annotations

import functools
import itertools
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphweld.backends.cuda.runtime.arrays import DeviceArray, as_bytes
from graphweld.backends.cuda.runtime.device import Device
from graphweld.backends.cuda.runtime.runner import Runner
from graphweld.errors import InputError
from graphweld.ir import dims
from graphweld.ir.arguments import match_arguments
from graphweld.ir.types import U8, TensorType
from graphweld.runtime.executable import Allocator, Executable


class LoadedExecutable:
    def __init__(self, executable: Executable, device: Device, allocators: Sequence[Allocator]) -> None:
        self._executable, self._memory, self._allocators = executable, device.memory, allocators
        self._runner, self._lock = Runner(executable, pickle.loads(executable.code), device), threading.Lock()
        self._last: tuple[Any, dict[str, int]] = None, {}  # the types of the last arguments, and the sizes they gave

    def function(self, fallback: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._serve, fallback)

    def _serve(self, fallback: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        is_plain = not any(x is None or isinstance(x, Mapping) for x in arguments[: len(self._executable.arguments)])
        if keywords or len(arguments) != len(self._executable.inputs) or not is_plain:
            return fallback(*arguments, **keywords)
        executable = self._executable
        arrays, sizes = self._matched(arguments)
        inputs = [self._dense(array, type) for array, type in zip(arrays, executable.inputs.values())]
        kinds = list(enumerate(executable.outputs.items()))
        outputs: list[Any] = [
            None if name in executable.late else self._output(at, type, sizes) for at, (name, type) in kinds
        ]
        with self._lock:
            staged = [self._staged(output) for output in outputs]
            late = self._runner.run([*inputs, *staged], sizes)
            for at, (name, type) in kinds:
                if name in executable.late:
                    outputs[at] = self._output(at, type, self._runner.sizes)
                if (output := outputs[at]) is not staged[at] and output.numel():
                    as_bytes(output).copy_(late[at][: output.nbytes] if name in executable.late else staged[at])
        for name, array, tensor in zip(executable.inputs, arrays, inputs) if executable.written else ():
            if name in executable.written and getattr(array, "tensor", None) is not tensor:
                _write_back(array, tensor)
        if any(isinstance(x, DeviceArray) and x.is_borrowed for x in arrays):
            self._runner.device.wait()
        if self._allocators or any(isinstance(x, DeviceArray) and x.is_callers for x in arrays):
            return tuple(outputs)
        return tuple(DeviceArray(output).copy() for output in outputs)

    def _matched(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, int]]:
        inputs, written = self._executable.inputs, self._executable.written
        arrays = list(map(self._memory.adopt, arguments, inputs))
        is_on_device = all(isinstance(x, DeviceArray) for x in arrays)
        types, (last, sizes) = is_on_device and [(x.dtype, x.tensor.shape) for x in arrays], self._last
        if not types or types != last:
            given = [array if isinstance(array, DeviceArray) else x for array, x in zip(arrays, arguments)]
            arrays, sizes = match_arguments(inputs, written, given, self._memory.adopt)
            self._last = types, sizes
        if written:
            _refuse_overlaps(
                {name: x.tensor for name, x in zip(inputs, arrays) if getattr(x, "is_callers", 0)}, written
            )
        return arrays, sizes

    def _dense(self, array: Any, type: TensorType) -> torch.Tensor:
        """The caller's own memory, unless it is on the host, has gaps, or is not aligned as kernels expect."""
        if not isinstance(array, DeviceArray):
            return self._memory.copied(array, type.dtype)
        tensor = array.tensor
        if tensor.is_contiguous() and (address := tensor.data_ptr()) and address % 16 == 0:
            return tensor
        return self._memory.empty(tensor.shape, type.dtype).copy_(tensor)

    def _staged(self, output: torch.Tensor | None) -> Any:
        """Where the code writes an output, which an allocator may have put on the host."""
        is_there = output is None or output.device == self._memory.device
        return output if is_there else self._memory.empty([output.nbytes], U8)  # type: ignore[union-attr]

    def _output(self, at: int, type: TensorType, sizes: Mapping[str, int]) -> torch.Tensor:
        shape = tuple(max(dims.evaluate(size, sizes), 0) for size in type.shape)
        return self._allocators[at](shape)[0] if self._allocators else self._memory.empty(shape, type.dtype)


def _write_back(array: Any, copy: torch.Tensor) -> None:
    if isinstance(array, DeviceArray):
        array.tensor.copy_(copy)
    else:
        array[...] = DeviceArray(copy).copy()


def _refuse_overlaps(tensors: Mapping[str, torch.Tensor], written: Sequence[str]) -> None:
    spans = sorted(((_span(tensor), name) for name, tensor in tensors.items() if tensor.numel()), key=lambda x: x[0][0])
    remedy = "Pass a writable array of its own, such as a copy."
    for at, (span, name) in enumerate(spans):
        if name in written and len(span) < tensors[name].nbytes:
            raise InputError(f"the model writes to input {name!r}, whose elements overlap", remedy=remedy)
        for _, other in itertools.takewhile(lambda later, span=span: later[0].start in span, spans[at + 1 :]):  # type: ignore[misc]
            if name in written or other in written:
                raise InputError(f"the inputs {name!r} and {other!r} overlap, and the model writes one", remedy=remedy)


def _span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
