"""Random values for a graph's missing constants and its inputs, chosen from how each one is used."""

from graphweld.synthetic.sampling import random_inputs, stand_ins

__all__ = ["random_inputs", "stand_ins"]
