"""A graph that is scheduled for a GPU: the CUDA side of `Program`."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from graphweld import system
from graphweld.backends.arena import plan_arena
from graphweld.backends.cuda.architectures import Architecture
from graphweld.backends.cuda.assembler import Assembler
from graphweld.backends.cuda.image import Kernel
from graphweld.backends.cuda.schedule import costs
from graphweld.backends.cuda.schedule.scheduler import schedule
from graphweld.backends.interface import Progress
from graphweld.backends.plans import arithmetic, format_plan
from graphweld.backends.weights import Weights
from graphweld.fusion.steps import FusedGraph, Launch, walk
from graphweld.ir import Array, Graph, dims
from graphweld.runtime.executable import Executable, Stats
from graphweld.threads import helpers


class CudaProgram:
    def __init__(
        self, fused: FusedGraph, source: Graph, gpu: Architecture, has_tf32: bool, compiles: bool, progress: Progress
    ) -> None:
        self.source, self.gpu, self.compiles, self.progress = source, gpu, compiles, progress
        self.plan = plan = schedule(fused, gpu, has_tf32)
        self.launches = [step for step in walk(plan.steps) if isinstance(step, Launch)]
        self.weights = Weights(plan)
        self.assembler = Assembler(plan, plan_arena(plan), self.weights.offsets)

    @functools.cached_property
    def image(self) -> Any:
        self.progress("generating", 0, 1)
        return self.assembler.assemble()

    def compiled(self) -> list[Any]:
        """Triton's result for each distinct kernel."""
        from graphweld.backends.cuda.codegen.functions import compile_kernel

        kernels: Sequence[Kernel] = self.image.kernels
        results = []
        with helpers(system.usable_cores()) as pool:
            for result in pool.map(functools.partial(compile_kernel, gpu=self.gpu), kernels):
                results.append(result)
                self.progress("compiling", len(results), len(kernels))
        return results

    @system.needing_memory("compiling this graph")
    def executable(self, timings: Array | None = None) -> Executable:
        graph, plan, image = self.source, self.plan, self.image
        if self.compiles:
            pairs = zip(image.kernels, self.compiled())
            kernels = (x._replace(cubin=made.asm["cubin"], shared_bytes=made.metadata.shared) for x, made in pairs)
            image = image._replace(kernels=tuple(kernels))
        # Like machine code, this is read only from files that the user trusts.
        code = pickle.dumps(image._replace(timings=0 if timings is None else timings.ctypes.data))
        weights = self.weights.gathered(self.progress)
        counts = (arithmetic(plan.steps, functools.partial(costs.arithmetic, kind=kind)) for kind in costs.KINDS)
        return Executable(
            code,
            weights,
            graph.inputs,
            graph.outputs,
            tuple(graph.written),
            Stats(len(self.launches), self.assembler.arena.nbytes, weights.nbytes, len(code), *counts),
            late=tuple(graph.output_names[at] for at in plan.late),
            faults=tuple(self.assembler.faults),
            target=f"cuda+sm{self.gpu.number}" if self.compiles else "cuda",
        )

    def text(self, stage: str) -> str:
        if stage == "fused":
            return format_plan(self.plan, self.describe)
        if stage == "loops":
            return "\n\n".join(kernel.text for kernel in self.image.kernels)
        return "\n".join(kernel.asm["llir" if stage == "llvm" else "ptx"] for kernel in self.compiled())

    def describe(self, launch: Launch) -> str:
        return costs.describe(launch.kernel)

    def listing(self, launch: Launch) -> list[str]:
        return [self.assembler.source(launch.kernel, len(launch.operands)).text]

    def cost(self, launch: Launch, sizes: Mapping[str, int]) -> tuple[int, int, int, int]:
        flops, integers, halves = (dims.evaluate(costs.arithmetic(launch.kernel, kind), sizes) for kind in costs.KINDS)
        return flops, integers, halves, costs.traffic(launch, sizes)
