"""Finding a GPU that can be used, or saying what is missing."""

from __future__ import annotations

import torch
from triton.backends.nvidia.compiler import get_ptxas

from graphweld.backends.cuda.architectures import OLDEST
from graphweld.backends.cuda.runtime import libcuda
from graphweld.errors import InputError


def find_gpu(index: int | None) -> tuple[int, int]:
    """Its index, by default PyTorch's current device's, and its architecture."""
    elsewhere = (
        "Leave `target` out to run on the CPU, or set TRITON_INTERPRET=1 to try the GPU's kernels there, slowly."
    )
    try:
        version = libcuda.version() // 1000
    except OSError:
        raise InputError("this machine has no NVIDIA GPU, or no driver for one", remedy=elsewhere) from None
    if torch.version.cuda is None:
        raise InputError("this PyTorch was built without CUDA", remedy="Install a CUDA build of PyTorch.")
    _check_driver(version, "PyTorch", torch.version.cuda)
    if not (count := torch.cuda.device_count()):
        raise InputError("no NVIDIA GPU is visible", remedy=f"Check CUDA_VISIBLE_DEVICES. {elsewhere}")
    if index is not None and index >= count:
        raise InputError(f"there is no cuda:{index}", remedy=f"Choose a device from cuda:0 to cuda:{count - 1}.")
    index = torch.cuda.current_device() if index is None else index
    major, minor = torch.cuda.get_device_capability(index)
    if (number := 10 * major + minor) < OLDEST:
        problem = f"cuda:{index} has compute capability {major}.{minor}, and {OLDEST / 10} or later is needed"
        raise InputError(problem, remedy="Leave `target` out to run on the CPU.")
    _check_driver(version, "Triton", get_ptxas(number).version)
    return index, number


def _check_driver(supported: int, package: str, version: str) -> None:
    if supported < (needed := int(version.split(".")[0])):
        problem = f"the NVIDIA driver supports CUDA {supported}, and CUDA {needed} is needed"
        raise InputError(
            problem, remedy=f"Update the driver, or install a {package} that is built for CUDA {supported}."
        )
