"""Kernels for int8 layers. `ir/quantization.py` says what they compute."""

from convswap.kernels.cpu.int8.depthwise import Int8Depthwise
from convswap.kernels.cpu.int8.ellr import Int8Ellr
from convswap.kernels.cpu.int8.shift import Int8Shift
from convswap.kernels.cpu.int8.winograd import Int8Winograd

IMPLEMENTATIONS = [Int8Shift, Int8Ellr, Int8Depthwise, Int8Winograd]
