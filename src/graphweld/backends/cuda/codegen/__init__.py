"""From tiled kernels to Triton source, and from that to cubins."""
