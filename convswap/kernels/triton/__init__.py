"""Convolutions as Triton kernels. Only `kernels` imports Triton, and only when a step is built."""

from convswap.kernels.triton.ellr import TritonEllr
from convswap.kernels.triton.shift import TritonShift

IMPLEMENTATIONS = [TritonEllr, TritonShift]
