"""Implementations of convolution: validity, tuning space, weight packing and kernel."""
