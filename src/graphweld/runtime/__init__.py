"""Compiling a graph, and calling the result."""
