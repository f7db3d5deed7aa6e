"""A compiled graph as a C library."""
