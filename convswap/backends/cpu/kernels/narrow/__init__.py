"""Kernels for int8 and bfloat16 layers.

One family serves both: a step multiplies a 32-bit word of inputs, four bytes or two bfloat16
numbers, by the row of `codegen/dot.py` for that element. `ir/precision.py` defines int8.
"""

from convswap.backends.cpu.kernels.narrow.blocks import Int8Blocks
from convswap.backends.cpu.kernels.narrow.depthwise import Bfloat16Depthwise, Int8Depthwise
from convswap.backends.cpu.kernels.narrow.ellr import Int8Ellr
from convswap.backends.cpu.kernels.narrow.shift import Bfloat16Shift, Int8Shift
from convswap.backends.cpu.kernels.narrow.winograd import Bfloat16Winograd, Int8Winograd

IMPLEMENTATIONS = [
    *(Int8Shift, Int8Ellr, Int8Blocks, Int8Depthwise, Int8Winograd),
    *(Bfloat16Shift, Bfloat16Depthwise, Bfloat16Winograd),
]
