"""The reference dumps as ordinary PyTorch modules, written from their architectures and sharing no code with graphweld.

Each is built from a mapping of the dump's constants and inputs, and called with the dump's inputs in order.
"""
