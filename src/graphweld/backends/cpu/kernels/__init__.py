"""Generators of loop IR, written once for every machine."""
