"""The few calls of NVIDIA's driver that load cubins and launch graphs. Triton's own launcher needs a C compiler."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphweld.errors import RunError

LIBRARY = "libcuda.so.1"

_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

Handle = ctypes.c_void_p


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1, which the functions without a suffix take."""

    _fields_ = (
        ("function", Handle),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("parameters", ctypes.c_void_p),
        ("extra", ctypes.c_void_p),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """Raises `OSError` if there is no driver."""
    return ctypes.CDLL(LIBRARY)


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        library().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        remedy = "Free some of the GPU's memory." if status == _OUT_OF_MEMORY else "Check the driver with nvidia-smi."
        raise RunError(f"the GPU's driver says: {(text.value or b'error').decode()} ({name}, {status})", remedy=remedy)


def create(name: str, *arguments: Any, type: Any = Handle) -> Any:
    """Calls a function whose first parameter receives its result."""
    call(name, ctypes.byref(result := type()), *arguments)
    return result


def version() -> int:
    """The newest CUDA that the driver supports, as 12040 for 12.4."""
    return create("cuDriverGetVersion", type=ctypes.c_int).value


@functools.cache
def _context(device: int) -> Handle:
    """The one that PyTorch uses too."""
    call("cuInit", 0)
    return create("cuDevicePrimaryCtxRetain", create("cuDeviceGet", device, type=ctypes.c_int))


@contextmanager
def on(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        create("cuCtxPopCurrent_v2")


@functools.cache
def function(device: int, cubin: bytes, name: str, shared_bytes: int) -> Handle:
    """It is never unloaded, since a launch may outlive its model."""
    handle = create("cuModuleGetFunction", create("cuModuleLoadData", cubin), name.encode())
    call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return handle
