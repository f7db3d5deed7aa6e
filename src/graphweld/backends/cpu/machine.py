"""What the schedule and the kernels know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from graphweld.ir import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Machine:
    """Cache sizes are those of the smaller common cores of a family, so that results depend on the target alone."""

    name: str
    vector_bytes: int
    registers: int
    has_masks: bool  # a partial vector access costs no more than a whole one
    l1_bytes: int
    l2_bytes: int
    fma_ports: int = 2
    fma_latency: int = 4
    load_ports: int = 2

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


AVX512 = Machine("x86-64-v4", vector_bytes=64, registers=32, has_masks=True, l1_bytes=32 << 10, l2_bytes=1 << 20)
AVX2 = Machine("x86-64-v3", vector_bytes=32, registers=16, has_masks=False, l1_bytes=32 << 10, l2_bytes=512 << 10)
NEON = Machine("aarch64", vector_bytes=16, registers=32, has_masks=False, l1_bytes=64 << 10, l2_bytes=1 << 20)
