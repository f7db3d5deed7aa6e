"""From loop IR to machine code, through LLVM.

No optimisation pass runs: the kernels are already vector code, and the middle end would double the time for no speed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent import futures
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from graphweld import system
from graphweld.backends.cpu.llvm.emitter import Module, emit_module
from graphweld.backends.cpu.llvm.linker import link
from graphweld.backends.cpu.loops import Function
from graphweld.backends.cpu.loops.program import reachable
from graphweld.backends.cpu.targets import Target
from graphweld.threads import helpers

# LLVM aborts when it cannot allocate. It is given this much room, and more for each byte of its input.
_ROOM, _ROOM_PER_BYTE = 16 << 20, 64
_MODULE_CHARACTERS = 50_000  # some 50 ms of LLVM's time, beside which setting it up is cheap

_lock = threading.RLock()  # held while LLVM works, since a child of a fork would inherit its locks
system.hold_across_fork(_lock)


def _target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _idle_machines(target: Target) -> list[Any]:
    """Each serves one thread at a time."""
    return []


def _parsed(text: str) -> Any:
    """In a private context, which takes its types and constants with it."""
    system.require_room(_ROOM + _ROOM_PER_BYTE * len(text), "generating machine code")
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()
    return module


def _emit(module: Any, target: Target) -> bytes:
    idle = _idle_machines(target)
    try:
        machine = idle.pop()
    except IndexError:
        machine = _target_machine(target)
    with module, ffi.OutputString() as error:
        # llvmlite's wrapper takes a lock that all threads share. LLVM needs none, if they share no context.
        if not (buffer := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    idle.append(machine)
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


class Compilation:
    """Compiles functions on other threads, a module at a time, while the caller generates more."""

    def __init__(self, target: Target, pool: futures.Executor) -> None:
        self._target, self._pool = target, pool
        self._module = Module(target, {})
        self._defined: set[Function] = set()
        self._exported: list[str] = []
        self.parts: list[futures.Future[bytes]] = []

    def add(self, root: Function) -> None:
        for function in reachable(root):
            if function not in self._defined:
                self._defined.add(function)
                self._module.define(function, "hidden")
                if self._module.characters > _MODULE_CHARACTERS:
                    self._submit()

    def export(self, functions: Sequence[Function]) -> None:
        """These are the last, and keep their own names."""
        self._module.names |= {function: function.name for function in functions}
        self._exported = [function.name for function in functions]
        for function in functions:
            self.add(function)
        self._submit()

    def linked(self) -> bytes:
        return link([part.result() for part in self.parts], self._exported)

    def _submit(self) -> None:
        module, self._module = self._module, Module(self._target, self._module.names)
        if module.characters:
            self.parts.append(self._pool.submit(_emit, _parsed(module.text()), self._target.with_only(())))


@contextlib.contextmanager
def compiling(target: Target) -> Iterator[Compilation]:
    pool = helpers(system.usable_cores())
    with _lock:
        try:
            yield Compilation(target, pool)
        finally:
            pool.shutdown(cancel_futures=True)


def linked_code(exported: Sequence[Function], target: Target) -> bytes:
    """What a `Library` takes."""
    with compiling(target) as compilation:
        compilation.export(exported)
        return compilation.linked()


def joined_object_code(texts: Sequence[str], visible: Collection[str], target: Target, data_bytes: int) -> bytes:
    """Several modules as one object file, in which only the named functions can be linked to."""
    # The data is in LLVM's buffer, which grows by doubling, and then in a copy.
    system.require_room(_ROOM + _ROOM_PER_BYTE * sum(map(len, texts)) + 3 * data_bytes, "generating an object file")
    with _lock, llvm.create_context() as context, llvm.parse_assembly(texts[0], context) as module:
        for text in texts[1:]:
            module.link_in(llvm.parse_assembly(text, context))
        for function in module.functions:
            if not function.is_declaration and function.name not in visible:
                function.linkage = "internal"
        module.verify()
        return _target_machine(target).emit_object(module)


def assembly(exported: Sequence[Function], target: Target) -> str:
    with _lock, _parsed(emit_module(exported, target)) as module:
        return _target_machine(target).emit_assembly(module)
