"""The functions of a C math library, as loop IR on float32 and float64 vectors. docs/numerics.md has their errors."""

# ruff: noqa: F401
from graphweld.backends.cpu.kernels.vector_math.error_function import erf, erfc
from graphweld.backends.cpu.kernels.vector_math.exponentials import exp, exp_nonpositive, expm1, sigmoid, tanh
from graphweld.backends.cpu.kernels.vector_math.logarithms import log, log1p
from graphweld.backends.cpu.kernels.vector_math.powers import pow
from graphweld.backends.cpu.kernels.vector_math.remainders import fmod
from graphweld.backends.cpu.kernels.vector_math.trigonometry import atan2, cos, sin
