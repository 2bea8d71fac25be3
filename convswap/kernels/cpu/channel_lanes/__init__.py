"""Kernels with channels in the vector lanes, which transpose a window of the map at a time."""
