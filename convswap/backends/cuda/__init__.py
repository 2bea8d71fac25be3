"""The back end for NVIDIA GPUs. Only `triton_kernels` imports Triton, when a kernel is built."""
