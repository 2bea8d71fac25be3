"""Kernels for int8 layers. `ir/quantization.py` says what they compute."""

from convswap.kernels.cpu.int8.depthwise import Int8Depthwise
from convswap.kernels.cpu.int8.direct import Int8Direct
from convswap.kernels.cpu.int8.winograd import Int8Winograd

IMPLEMENTATIONS = [Int8Direct, Int8Depthwise, Int8Winograd]
