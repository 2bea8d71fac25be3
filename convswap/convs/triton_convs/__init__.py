"""Convolutions as Triton kernels. Only `kernels` imports Triton, and only when a step is built."""

from convswap.convs.triton_convs.ellr import TritonEllr
from convswap.convs.triton_convs.shift import TritonShift

IMPLEMENTATIONS = (TritonEllr(), TritonShift())
