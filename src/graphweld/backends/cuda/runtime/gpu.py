"""A real GPU. A list of launches is a CUDA graph, whose nodes are pointed at each call's own tensors."""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from graphweld.backends.cuda.runtime import libcuda
from graphweld.backends.cuda.runtime.arrays import DeviceMemory
from graphweld.backends.cuda.runtime.device import Call, Replay
from graphweld.backends.cuda.runtime.libcuda import Handle

HIDDEN_PARAMETERS = 2  # Triton adds these to every kernel, for scratch memory that ours do not use
_WARP = 32


class Gpu:
    """Each model has its own."""

    def __init__(self, index: int) -> None:
        self.index, self.memory = index, DeviceMemory(torch.device("cuda", index))
        self._stream = torch.cuda.current_stream(index)  # on which the model's state is made

    def record(self, calls: Sequence[Call]) -> Replay:
        graph = _Graph(self.index, calls)
        return lambda bases: graph.launch(bases, self._stream.cuda_stream)

    @contextmanager
    def turn(self, held: Iterable[torch.Tensor | None]) -> Iterator[None]:
        stream = torch.cuda.current_stream(self.index)
        if stream != self._stream:
            stream.wait_stream(self._stream)
            for tensor in held:
                if tensor is not None:
                    tensor.record_stream(stream)  # so that it is not reused too soon, once it is freed
        self._stream = stream
        with libcuda.on(self.index):
            yield

    def wait(self) -> None:
        torch.cuda.current_stream(self.index).synchronize()

    def nanoseconds(self, action: Callable[[], None]) -> int:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self._stream)
        action()
        end.record(self._stream)
        end.synchronize()
        return round(start.elapsed_time(end) * 1e6)


class _Node:
    def __init__(self, device: int, call: Call) -> None:
        kernel, count = call.kernel, len(call.arguments) + HIDDEN_PARAMETERS
        self.arguments, self.handle = call.arguments, Handle()
        self._values = (ctypes.c_int64 * count)()
        self._pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(self._values) + 8 * at for at in range(count)))
        function = libcuda.function(device, kernel.cubin, kernel.name, kernel.shared_bytes)
        shape = (call.programs, 1, 1), (kernel.warps * _WARP, 1, 1), kernel.shared_bytes
        self._description = libcuda.KernelNode(function, *shape, ctypes.addressof(self._pointers))

    def described(self, bases: Sequence[int]) -> Any:
        self._values[: len(self.arguments)] = [bases[base] + offset for base, offset in self.arguments]
        return ctypes.byref(self._description)


class _Graph:
    def __init__(self, device: int, calls: Sequence[Call]) -> None:
        self._nodes = [_Node(device, call) for call in calls]
        self._users: dict[int, dict[_Node, None]] = defaultdict(dict)
        for node in self._nodes:
            for base, _ in node.arguments:
                self._users[base][node] = None
        self._executable: Handle | None = None
        self._bases: dict[int, int] = {}  # as the driver has them

    def launch(self, bases: Sequence[int], stream: int) -> None:
        if self._executable is None:
            self._executable = self._instantiate(bases)
            self._bases = {base: bases[base] for base in self._users}
        # The driver copies a node's arguments, and launches that are under way keep the old ones.
        moved = {base: bases[base] for base in self._users if bases[base] != self._bases.get(base)}
        self._bases = {base: value for base, value in self._bases.items() if base not in moved}
        for node in {node: None for base in moved for node in self._users[base]}:
            libcuda.call("cuGraphExecKernelNodeSetParams", self._executable, node.handle, node.described(bases))
        self._bases |= moved
        libcuda.call("cuGraphLaunch", self._executable, Handle(stream))

    def _instantiate(self, bases: Sequence[int]) -> Handle:
        """The nodes form a chain, since kernels share the arena."""
        graph, earlier = libcuda.create("cuGraphCreate", 0), list[Handle]()
        weakref.finalize(self, libcuda.library().cuGraphDestroy, graph).atexit = False
        for node in self._nodes:
            dependencies = (Handle * 1)(*earlier) if earlier else None, ctypes.c_size_t(len(earlier))
            node.handle = libcuda.create("cuGraphAddKernelNode", graph, *dependencies, node.described(bases))
            earlier = [node.handle]
        executable = libcuda.create("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        weakref.finalize(self, libcuda.library().cuGraphExecDestroy, executable).atexit = False
        return executable
