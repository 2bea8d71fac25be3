"""What an export holds: programs in order, and the buffers that join them."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convswap.codegen.target import Target
from convswap.lowering.program import Program


@dataclass(frozen=True)
class Port:
    """One of the caller's dense float32 buffers."""

    label: str  # the model's own name for it, which may be any text
    shape: tuple[int, ...]  # without the batch


@dataclass(frozen=True)
class Launch:
    """One program's turn."""

    program: Program
    buffers: tuple[int, ...]  # of its inputs and then its outputs
    images_per_pass: int = 0  # 0 for all that there are
    pass_per_thread: bool = False


@dataclass(frozen=True)
class Bundle:
    """Buffers are numbered: the inputs, the outputs, then those that lie between programs."""

    name: str
    target: Target
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    launches: tuple[Launch, ...]
    planned_batch: int

    @property
    def ports(self) -> tuple[Port, ...]:
        return (*self.inputs, *self.outputs)

    @cached_property
    def inner_bytes(self) -> dict[int, int]:
        """For one image, of each buffer that is not the caller's."""
        return {
            buffer: type_.image_bytes
            for launch in self.launches
            for buffer, type_ in zip(
                launch.buffers, (*launch.program.inputs, *launch.program.outputs), strict=True
            )
            if buffer >= len(self.ports)
        }

    @cached_property
    def fingerprint(self) -> int:
        """Tells the binding whether the library that it loaded was written with it."""
        checksum = zlib.crc32(ascii((self.target, self.ports)).encode())
        for launch in self.launches:
            checksum = zlib.crc32(repr((launch.buffers, launch.program.calls)).encode(), checksum)
            for constant in launch.program.constants:
                checksum = zlib.crc32(np.ascontiguousarray(constant).data, checksum)
        return checksum


def fingerprint_symbol(name: str) -> str:
    return f"{name}_convswap_fingerprint"
