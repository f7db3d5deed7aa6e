"""From LLVM's text to an object file, and from an object file to callable code."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import llvmlite.binding as llvm

from graphweld import system
from graphweld.backends.cpu.llvm.emitter import emit_module
from graphweld.backends.cpu.loops import Function
from graphweld.backends.cpu.targets import Target

# LLVM aborts when it cannot allocate. It is given this much room, and more for each byte of its input.
_ROOM, _ROOM_PER_BYTE = 16 << 20, 64

_lock = threading.RLock()  # a library may be collected while its thread compiles another
system.hold_across_fork(_lock)


@functools.cache
def _target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, opt=2, reloc="pic", codemodel="small"
    )


def _generate(exported: Sequence[Function], target: Target, output: Callable[[Any, Any], Any]) -> Any:
    text = emit_module(exported, target)
    system.require_room(_ROOM + _ROOM_PER_BYTE * len(text), "generating machine code")
    # A private context takes its types and constants with it. No optimisation pass runs: the kernels are already
    # vector code, and the middle end would double the compile time for no speed.
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        return output(_target_machine(target), module)


def object_code(exported: Sequence[Function], target: Target) -> bytes:
    return _generate(exported, target, lambda machine, module: machine.emit_object(module))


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
    return _generate(exported, target, lambda machine, module: machine.emit_assembly(module))


def _new_linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """An object file linked into this process, and unloaded when this is dropped."""

    def __init__(self, code: bytes, names: Sequence[str]) -> None:
        system.require_room(_ROOM + len(code), "loading machine code")
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        with _lock:
            linker = _new_linker()  # a shared one would keep 9 KB of every library for good
            self._resources = builder.link(linker, "graphweld")
        weakref.finalize(self, _unload, self._resources, linker).atexit = False

    def address(self, name: str) -> int:
        return self._resources[name]


def _unload(resources: Any, linker: Any) -> None:
    with _lock:
        resources.close()  # first, since it refers to the linker
        linker.close()
