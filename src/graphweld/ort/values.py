"""`OrtValue` and `IOBinding`, for arrays in the host's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphweld.formats.onnx.tensors import CODES, dtype_of
from graphweld.ir import Array, DType
from graphweld.ir.arguments import as_array
from graphweld.ir.types import as_dtype
from graphweld.ort import errors
from graphweld.ort.description import tensor_type


class OrtValue:
    """An array. It shares the memory of the one that it was made from."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _require_cpu(device_type)
        return cls(as_array(array, "the array"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        return cls(data.view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(as_array(data, "the tensor"))

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return tensor_type(self.element_type())

    def element_type(self) -> int:
        return CODES[self._array.dtype]

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor

    def is_sparse_tensor(self) -> bool:
        return False

    is_tensor_sequence = is_sparse_tensor

    def update_inplace(self, data: Any) -> None:
        _copy(np.asarray(data), self._array, "the OrtValue")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class IOBinding:
    """Inputs are read where they lie, at each run. An output that is bound to memory is copied there."""

    def __init__(self, session: Any) -> None:
        self.inputs: dict[str, Any] = {}
        self.targets: dict[str, Array | None] = {}
        self._results: Mapping[str, Array] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_cpu(device_type)
        self.inputs[name] = _at(buffer_ptr, shape, element_type, name)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        self.targets[name] = None if buffer_ptr is None else _at(buffer_ptr, shape, element_type, name)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        array = ortvalue.numpy()
        if not isinstance(ortvalue, OrtValue):  # ONNX Runtime's, which may have given a copy
            array = _at(ortvalue.data_ptr(), array.shape, array.dtype, name, ortvalue)
        self.targets[name] = array

    def deliver(self, results: Sequence[Array]) -> None:
        """Takes an array for each bound output."""
        pairs = zip(self.targets.items(), results)
        self._results = {name: x if target is None else _copy(x, target, name) for (name, target), x in pairs}

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(array) for array in self._results.values()]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [array.copy() for array in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        self.targets, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """A run is over when it returns."""

    synchronize_outputs = synchronize_inputs


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        remedy = "Use 'cpu', or gw.compile(graph, target='cuda') for a GPU."
        raise errors.InvalidArgument(f"a session has no device {device_type!r}", remedy=remedy)


def _dtype(element_type: Any) -> DType:
    return dtype_of(element_type) if isinstance(element_type, int) else as_dtype(element_type)


def _at(address: int, shape: Sequence[int] | None, element_type: Any, name: str, owner: object = None) -> Array:
    if shape is None or element_type is None or (not address and 0 not in shape):
        problem = f"{name!r} is bound to memory without an address, a shape and an element type"
        raise errors.InvalidArgument(problem, remedy="Give all three.")
    dtype = _dtype(element_type)
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address or id(None))
    memory.owner = owner
    return np.frombuffer(memory, dtype).reshape(shape)


def _copy(array: Array, target: Array, name: str) -> Array:
    if (array.shape, array.dtype) != (target.shape, target.dtype):
        problem = f"{name} is {target.dtype}{list(target.shape)}, but gets {array.dtype}{list(array.shape)}"
        raise errors.InvalidArgument(problem, remedy="Give it that type and shape, or bind an output by name alone.")
    target[...] = array
    return target
