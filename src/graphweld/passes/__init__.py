"""Portable rewrites, one to a file, on one engine. `pipeline` puts them in order."""
