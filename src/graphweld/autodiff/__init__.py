"""Reverse-mode differentiation, as a transform from graphs to graphs."""

from graphweld.autodiff import control
from graphweld.autodiff.gradients import grad, vjp
from graphweld.autodiff.tape import record

__all__ = ["control", "grad", "record", "vjp"]
