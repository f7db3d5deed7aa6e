"""From fused kernels to tiled ones."""
