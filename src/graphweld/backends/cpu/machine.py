"""What the schedule and the kernels know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from graphweld.ir import DType


@dataclass(frozen=True)
class Machine:
    """Cache sizes are those of the smaller common cores of a family, so that results depend on the target alone."""

    name: str
    vector_bytes: int
    registers: int
    has_masks: bool  # a partial vector access costs no more than a whole one
    l1_bytes: int
    l2_bytes: int
    features: frozenset[str] = frozenset()  # LLVM's names for what a processor must have
    fma_ports: int = 2
    fma_latency: int = 4
    load_ports: int = 2

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


_V3 = frozenset({"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

AVX512 = Machine("x86-64-v4", 64, registers=32, has_masks=True, l1_bytes=32 << 10, l2_bytes=1 << 20, features=_V4)
AVX2 = Machine("x86-64-v3", 32, registers=16, has_masks=False, l1_bytes=32 << 10, l2_bytes=512 << 10, features=_V3)
NEON = Machine("aarch64", 16, registers=32, has_masks=False, l1_bytes=64 << 10, l2_bytes=1 << 20)
