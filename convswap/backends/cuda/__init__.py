"""The back end for NVIDIA GPUs. Only `_triton` imports Triton, when a kernel is built."""
