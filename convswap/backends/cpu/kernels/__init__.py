"""Generated CPU kernels."""
