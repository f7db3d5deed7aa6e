"""Whether the processor and the operating system can run a target's code, asked in code that runs on any."""

from __future__ import annotations

from graphweld.backends.cpu import loops as k
from graphweld.backends.cpu.host import c_call, c_int
from graphweld.backends.cpu.targets import AMX, AMX_REQUEST, HWCAPS, Target
from graphweld.ir.types import I32, I64, U32

# LLVM has no intrinsic for these, and llvmlite parses assembly only for the machine that it runs on.
X86_ROUTINES = {
    # void (int leaf, int out[4], int subleaf): push rbx; mov eax, edi; mov ecx, edx; cpuid; four stores; pop rbx; ret
    "x86.cpuid": bytes.fromhex("53 89f8 89d1 0fa2 8906 895e04 894e08 89560c 5b c3"),
    # int (void): xor ecx, ecx; xgetbv; ret
    "x86.xcr0": bytes.fromhex("31c9 0f01d0 c3"),
}

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000000  # leaf 0 and this one tell the last leaf of their range

# The leaf, register and bit of each feature.
_FEATURES = {
    "sse3": (1, _ECX, 0),
    "ssse3": (1, _ECX, 9),
    "fma": (1, _ECX, 12),
    "sse4.1": (1, _ECX, 19),
    "sse4.2": (1, _ECX, 20),
    "movbe": (1, _ECX, 22),
    "popcnt": (1, _ECX, 23),
    "osxsave": (1, _ECX, 27),
    "avx": (1, _ECX, 28),
    "f16c": (1, _ECX, 29),
    "bmi": (7, _EBX, 3),
    "avx2": (7, _EBX, 5),
    "bmi2": (7, _EBX, 8),
    "avx512f": (7, _EBX, 16),
    "avx512dq": (7, _EBX, 17),
    "avx512cd": (7, _EBX, 28),
    "avx512bw": (7, _EBX, 30),
    "avx512vl": (7, _EBX, 31),
    "lzcnt": (_EXTENDED + 1, _ECX, 5),
    "avx512vnni": (7, _ECX, 11),
    "avxvnni": (7, _EAX, 4),
    "avx512bf16": (7, _EAX, 5),
    "amx-bf16": (7, _EDX, 22),
    "amx-tile": (7, _EDX, 24),
    "amx-int8": (7, _EDX, 25),
}
_IN_SUBLEAF_1 = ("avxvnni", "avx512bf16")  # a processor that lacks this subleaf gives zeros
_IMPLIED = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "osxsave", "avx")
_AVX_STATE, _AVX512_STATE = 0x06, 0xE6  # the registers that the system must save, as bits of XCR0


def define_is_supported(target: Target) -> k.Function:
    @k.function("is_supported", returns=I64)
    def is_supported() -> int:
        if target.architecture == "x86_64":
            _check_x86(target)
        else:  # every AArch64 processor that runs Linux has NEON
            for key, bit in (HWCAPS[feature] for feature in sorted(target.machine.features)):
                _require(k.not_equal(c_call("getauxval", k.literal(key, I64), returns=I64) & 1 << bit, 0))
        return 1

    return is_supported


def _require(condition: k.Reg) -> None:
    with k.when(~condition):
        k.finish(0)


def _check_x86(target: Target) -> None:
    masks: dict[tuple[int, int, int], int] = {}
    for feature in (*_IMPLIED, *sorted(target.machine.features)):
        leaf, register, bit = _FEATURES[feature]
        place = leaf, int(feature in _IN_SUBLEAF_1), register
        masks[place] = masks.get(place, 0) | 1 << bit
    registers = k.stack(U32, 4)

    def cpuid(leaf: int, subleaf: int, register: int) -> k.Reg:
        c_call("x86.cpuid", c_int(leaf), registers, c_int(subleaf))
        return registers[register]

    for (leaf, subleaf, register), mask in masks.items():
        _require(cpuid(leaf & _EXTENDED, 0, _EAX) >= leaf)
        _require(k.equal(cpuid(leaf, subleaf, register) & mask, mask))
    state = _AVX512_STATE if "avx512f" in target.machine.features else _AVX_STATE
    _require(k.equal(c_call("x86.xcr0", returns=I32) & state, state))  # last, since it needs OSXSAVE
    if AMX in target.extensions:
        _require(k.equal(c_call("syscall", *AMX_REQUEST, returns=I64), 0))
