"""The weight and bias that follow a norm. Either may be missing."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.values import Pointer
from convswap.kernels.cpu.channels_last.access import per_channel
from convswap.support.errors import InputError

Gains = Callable[[], tuple[Tensor | None, Tensor | None]]


def check_gains(gains: Gains, count: int) -> None:
    if any(gain is not None and gain.shape != (count,) for gain in gains()):
        raise InputError(f"a norm's weight or bias does not match {count} channels")


def gain_tables(b: KernelBuilder, gains: Gains, count: int) -> list[Pointer]:
    return [
        b.carry(per_channel(torch.full((count,), neutral, device="cpu") if gain is None else gain))
        for gain, neutral in zip(gains(), (1.0, 0.0), strict=True)
    ]
