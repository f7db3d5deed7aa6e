"""Turning a kernel's text into a Triton function, and that into a cubin."""

from __future__ import annotations

import functools
import hashlib
import inspect
import linecache
import types
from collections.abc import Callable, Mapping
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from graphweld.backends.cuda.architectures import Architecture
from graphweld.backends.cuda.codegen import library
from graphweld.backends.cuda.image import Kernel
from graphweld.errors import UnsupportedError

# As on the CPU, nothing is contracted into a multiply-add, and denormals are kept.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}


def namespace(wrap: Callable[[Any], Any], replaced: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The globals of kernels: a copy of the library, with each function wrapped for the compiler or the interpreter."""
    names = dict(vars(library))
    for name, function in inspect.getmembers(library, inspect.isfunction):
        copy = types.FunctionType(function.__code__, names)
        copy.__annotations__ = function.__annotations__
        names[name] = wrap(copy)
    names.update(replaced)
    return names


def define(kernel: Kernel, names: Mapping[str, Any]) -> Any:
    """The Python function. Triton reads its source back through `linecache`."""
    file = f"graphweld-{hashlib.sha256(kernel.text.encode()).hexdigest()[:16]}.py"
    linecache.cache[file] = len(kernel.text), None, kernel.text.splitlines(keepends=True), file
    own = dict(names)
    exec(compile(kernel.text, file, "exec", dont_inherit=True), own, defined := dict[str, Any]())
    return defined[kernel.name]


def compile_kernel(kernel: Kernel, gpu: Architecture) -> Any:
    """Triton's `CompiledKernel`. That needs no GPU and no C compiler, and Triton keeps it on disk."""
    function = JITFunction(define(kernel, _compiled_library()))
    hints = {(at,): [["tt.divisibility", 16]] for at in kernel.aligned}
    source = ASTSource(function, dict(zip(function.arg_names, kernel.types)), {}, hints)
    for stages in range(kernel.stages, 0, -1):  # only the compiler knows how much shared memory a stage takes
        options = _OPTIONS | {"num_warps": kernel.warps, "num_stages": stages}
        compiled = triton.compile(source, GPUTarget("cuda", gpu.number, 32), options)
        if compiled.metadata.shared <= gpu.shared_bytes:
            return compiled
    problem = f"a kernel needs {compiled.metadata.shared} bytes of shared memory, and this GPU has {gpu.shared_bytes}"
    raise UnsupportedError(problem, remedy="Leave `target` out to run on the CPU.")


@functools.cache
def _compiled_library() -> dict[str, Any]:
    return namespace(JITFunction)
