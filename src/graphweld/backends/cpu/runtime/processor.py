"""What this processor and its operating system can run. Features have LLVM's names."""

from __future__ import annotations

import ctypes
import functools
import platform
import sys

from graphweld import system

# LLVM has no intrinsic for these, and llvmlite parses assembly only for the machine that it runs on.
X86_ROUTINES = {
    # void (int leaf, int out[4], int subleaf): push rbx; mov eax, edi; mov ecx, edx; cpuid; four stores; pop rbx; ret
    "x86.cpuid": bytes.fromhex("53 89f8 89d1 0fa2 8906 895e04 894e08 89560c 5b c3"),
    # int (void): xor ecx, ecx; xgetbv; ret
    "x86.xcr0": bytes.fromhex("31c9 0f01d0 c3"),
}

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x80000000  # leaf 0 and this one tell the last leaf of their range

# The leaf, subleaf, register and bit of each feature. A processor that lacks a subleaf gives zeros.
X86_FEATURES = {
    "sse3": (1, 0, ECX, 0),
    "ssse3": (1, 0, ECX, 9),
    "fma": (1, 0, ECX, 12),
    "sse4.1": (1, 0, ECX, 19),
    "sse4.2": (1, 0, ECX, 20),
    "movbe": (1, 0, ECX, 22),
    "popcnt": (1, 0, ECX, 23),
    "osxsave": (1, 0, ECX, 27),
    "avx": (1, 0, ECX, 28),
    "f16c": (1, 0, ECX, 29),
    "bmi": (7, 0, EBX, 3),
    "avx2": (7, 0, EBX, 5),
    "bmi2": (7, 0, EBX, 8),
    "avx512f": (7, 0, EBX, 16),
    "avx512dq": (7, 0, EBX, 17),
    "avx512cd": (7, 0, EBX, 28),
    "avx512bw": (7, 0, EBX, 30),
    "avx512vl": (7, 0, EBX, 31),
    "lzcnt": (EXTENDED + 1, 0, ECX, 5),
    "sse4a": (EXTENDED + 1, 0, ECX, 6),
    "avx512vnni": (7, 0, ECX, 11),
    "avxvnni": (7, 1, EAX, 4),
    "avx512bf16": (7, 1, EAX, 5),
    "amx-bf16": (7, 0, EDX, 22),
    "amx-tile": (7, 0, EDX, 24),
    "amx-int8": (7, 0, EDX, 25),
}
AVX_STATE, AVX512_STATE = 0x06, 0xE6  # the registers that the system must save, as bits of XCR0

# Linux lets a process use AMX only after this system call: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
AMX_REQUEST = 158, 0x1023, 18

# How Linux tells of an AArch64 feature: the key for `getauxval`, which is AT_HWCAP or AT_HWCAP2, and the bit.
HWCAPS = {"dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}


def architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def features() -> frozenset[str]:
    if architecture() == "x86_64":
        return _x86_features()
    if sys.platform != "linux":
        return frozenset()
    return frozenset(name for name, (key, bit) in HWCAPS.items() if ctypes.CDLL(None).getauxval(key) >> bit & 1)


def _x86_features() -> frozenset[str]:
    ask, xcr0 = map(system.executable, X86_ROUTINES.values())

    @functools.cache  # a hypervisor takes long over each question
    def cpuid(leaf: int, subleaf: int) -> list[int]:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_uint32)
        signature(ask.ctypes.data)(leaf, registers := (ctypes.c_uint32 * 4)(), subleaf)
        return list(registers)

    found = {
        name
        for name, (leaf, subleaf, register, bit) in X86_FEATURES.items()
        if cpuid(leaf & EXTENDED, 0)[EAX] >= leaf and cpuid(leaf, subleaf)[register] >> bit & 1
    }
    state = ctypes.CFUNCTYPE(ctypes.c_uint32)(xcr0.ctypes.data)() if "osxsave" in found else 0
    is_usable = {
        "avx": state & AVX_STATE == AVX_STATE,
        "avx512": state & AVX512_STATE == AVX512_STATE,
        "amx": "amx-tile" in found and _may_use_amx(),
    }
    unusable = tuple(prefix for prefix, holds in is_usable.items() if not holds)
    return frozenset(name for name in found if not name.startswith(unusable))


def _may_use_amx() -> bool:
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST)) == 0
