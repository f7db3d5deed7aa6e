"""Running a graph on the GPU's back end beside the interpreter."""

import numpy as np
import torch

import graphweld as gw
from graphweld.backends.interface import find_backend
from graphweld.compiler.pipeline import to_program
from tests.graphs import assert_close

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"  # the interpreter's device is the host


def on_device(array):
    return torch.tensor(np.asarray(array), device=DEVICE)


def assert_agrees(graph, *calls, tolerance=1e-5, precision="default"):
    """Each call is a list of arrays."""
    model = gw.compile(graph, precision=precision, target="cuda")
    for arrays in calls:
        for ours, expected in zip(model(*arrays), gw.interpret(graph, *arrays, precision=precision), strict=True):
            assert_close(ours, expected, tolerance)
    return model


def program_of(graph, target="cuda", precision="default"):
    return to_program(graph, precision, find_backend(target))


def kernels_of(graph, precision="default"):
    program = program_of(graph, precision=precision)
    return [program.describe(launch) for launch in program.launches]
