"""A kernel that does nothing but multiply-add, to show what the processor can reach."""

from collections.abc import Callable

import torch

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.target import Target, host_target
from convswap.backends.cpu.loading import NativeRoutine
from convswap.ir.types import ValueType

_CHAINS = 12  # independent sums, enough to hide the instruction's latency


def peak_probe(
    repeats: int = 1_000_000, target: Target | None = None
) -> tuple[Callable[[], object], int]:
    """A call to time, and the multiply-adds that it does on the target's threads."""
    target = target or host_target()
    shape = (_CHAINS, 1, target.lanes)
    b = KernelBuilder(target, [ValueType(shape)], ValueType(shape))
    for image in b.share(b.batch):
        sums = [b.variable((b.input(0, image) + i * b.lanes).load()) for i in range(_CHAINS)]
        factor = b.input(0, image).broadcast()
        for _ in b.range(repeats):
            for total in sums:
                total.value = b.multiply_add(total.value, factor, factor)
        for i, total in enumerate(sums):
            (b.output(image) + i * b.lanes).store(total.value)
    step = NativeRoutine(b.packed())
    x = torch.full((target.threads, *shape), 0.5, dtype=torch.float32, device="cpu")
    return lambda: step(x), x.numel() * repeats
