"""Calling a compiled graph. Nothing here knows the compiler, a back end or a format."""
