"""Measuring a compiled model: how fast it is, and whether it agrees with the interpreter."""
