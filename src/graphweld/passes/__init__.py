"""Portable graph-to-graph passes, one to a file. `pipeline` puts them in order."""
