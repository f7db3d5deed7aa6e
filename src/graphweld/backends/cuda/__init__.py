"""The back end for NVIDIA GPUs: generated Triton kernels, launched as CUDA graphs."""
