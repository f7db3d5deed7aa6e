"""The processors that code can be generated for."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass

import llvmlite.binding as llvm

from graphweld.backends.cpu.machine import AVX2, AVX512, NEON, Machine
from graphweld.errors import InputError, UnsupportedError

LLVM_VERSION = f"LLVM {llvm.llvm_version_info}"


@dataclass(frozen=True)
class Target:
    machine: Machine
    architecture: str
    cpu: str  # LLVM's name

    @property
    def name(self) -> str:
        return self.machine.name

    @property
    def triple(self) -> str:
        native = self.architecture == _host_architecture()
        return llvm.get_process_triple() if native else f"{self.architecture}-unknown-linux-gnu"

    @property
    def runs_here(self) -> bool:
        return self.architecture == _host_architecture() and _host_features().issuperset(self.machine.features)


# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target(AVX512, "x86_64", "x86-64-v4"),
        Target(AVX2, "x86_64", "x86-64-v3"),
        Target(NEON, "aarch64", "generic"),
    )
}


def find_target(name: str | None) -> Target:
    """The named target, or the best one that this processor runs."""
    if name is None:
        for target in TARGETS.values():
            if target.runs_here:
                return target
        raise UnsupportedError(
            f"this {platform.machine()} processor has neither AVX2 with FMA nor NEON",
            remedy="Use gw.interpret here, or compile on a newer machine.",
        )
    if name not in TARGETS:
        raise InputError(f"there is no target {name!r}", remedy=f"Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name]


def _host_architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def _host_features() -> frozenset[str]:
    if _host_architecture() != "x86_64":
        return frozenset()
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
