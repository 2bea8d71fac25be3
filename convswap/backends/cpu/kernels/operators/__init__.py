"""Kernels for the operators other than convolution. Any module here may list `KERNELS`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.ir.ops.base import Operation
from convswap.ir.types import ImageShape


class OperatorKernel(NamedTuple):
    """Writes an operator's kernel. An operator may have several, under different names."""

    operator: type[Operation]
    generate: Callable[[Any, KernelBuilder], PackedKernel]
    # Why it cannot run an operation on inputs of these shapes, or None if it can.
    decline: Callable[[Any, Sequence[ImageShape]], str | None] = lambda operation, shapes: None
    name: str = "generated"
