"""PyTorch's operations in terms of ours: the one table behind TorchScript, FX and live PyTorch.

`read_program` gives a reader a `Program`. It declares the inputs, and calls `call(name, args, kwargs)` for each step.
Tensors are `Tensor` handles; lists, tuples, numbers and sizes are themselves, and a number that depends on data
is a `Number`.
"""

# ruff: noqa: F401, I001
# Overloads are tried in the order of their definition, so plain numbers and lists come before tensors.
from graphweld.formats.aten import python_builtins
from graphweld.formats.aten import (
    accelerators,
    activations,
    attention,
    backward,
    bits,
    creation,
    elementwise,
    experts,
    fourier,
    indexing,
    inductor,
    linalg,
    norms,
    ordering,
    pooling,
    prims,
    contractions,
    quantized,
    recurrence,
    reductions,
    special,
    spectra,
    views,
)
from graphweld.formats.aten import complex_numbers  # last, since it looks up the views
from graphweld.formats.aten.stateful import read_program
from graphweld.formats.aten.program import Program
from graphweld.formats.aten.scalars import Number
from graphweld.formats.aten.table import call, supported, supports
from graphweld.formats.aten.tensors import Complex, Tensor

__all__ = ["Complex", "Number", "Program", "Tensor", "call", "read_program", "supported", "supports"]
