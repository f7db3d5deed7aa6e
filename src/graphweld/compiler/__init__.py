"""Drives the stages from a graph to a model, and owns the disk cache and saved models."""
