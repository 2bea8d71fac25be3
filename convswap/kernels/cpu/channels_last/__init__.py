"""Kernels on channels-last values, which int8 layers read and write."""
