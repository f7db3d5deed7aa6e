"""Decisions for a machine: layout, fusion, algorithms, tiles, tasks and memory."""
