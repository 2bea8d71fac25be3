"""A working copy of the unpruned model, which supplies a tape for each batch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convswap.compress.analysis.outputs import float_tensors
from convswap.compress.analysis.tape import Slot, Step, Tape
from convswap.compress.data.batches import Batch
from convswap.frontend.capture.structure import flatten
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import InputError


class Network:
    """In float32 and, if the model allows it, in the faster channels_last format."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self.model = plain_copy(model).float().requires_grad_(False)
        self._tapes: dict[str, Tape] = {}
        for layout in (torch.channels_last, torch.contiguous_format):
            for conv in self.model.modules():
                if isinstance(conv, nn.Conv2d):
                    conv.weight.data = conv.weight.data.clone(memory_format=layout)
            try:
                self.tape, _ = self.start(example)
                break
            except InputError:
                if layout is torch.contiguous_format:
                    raise

    def weight(self, layer_name: str) -> Tensor:
        return self.model.get_submodule(layer_name).weight  # type: ignore[return-value]

    def start(self, batch: Batch) -> tuple[Tape, dict[Slot, Tensor]]:
        """The tape that this batch follows, and the values it starts from."""
        batch = batch.matching(self.model)
        leaves, structure = flatten((batch.args, batch.kwargs))
        key = repr((structure, [(leaf.shape, leaf.stride(), leaf.dtype) for leaf in leaves]))
        tape = self._tapes.get(key)
        if tape is None:
            scratch = batch.map(Tensor.clone)
            tape = Tape(
                self.model, scratch.tensors, lambda: float_tensors(scratch.call(self.model))
            )
            if tape.reusable:
                self._tapes[key] = tape
        return tape, dict(zip(tape.inputs, batch.tensors, strict=True))


def patches(x: Tensor, step: Step, pixels: Tensor) -> Tensor:
    """What a convolution step reads for the given flat output pixels, `[group, pixel, tap]`."""
    _, weight, _, stride, padding, dilation, _, _, groups = step.args
    (pad_y, pad_x), stride, dilation = ((v * 2)[:2] for v in (padding, stride, dilation))
    windows = x.permute(0, 2, 3, 1)
    if pad_y or pad_x:
        windows = F.pad(windows, (0, 0, pad_x, pad_x, pad_y, pad_y))
    for axis, taps in enumerate(weight.shape[2:]):
        span = (taps - 1) * dilation[axis] + 1
        windows = windows.unfold(axis + 1, span, stride[axis])[..., :: dilation[axis]]
    _, height, width = windows.shape[:3]
    where = (pixels // (height * width), pixels // width % height, pixels % width)
    chosen = windows.permute(0, 1, 2, 4, 5, 3)[where]  # [pixel, row, column, channel]
    return chosen.unflatten(3, (groups, -1)).permute(3, 0, 1, 2, 4).flatten(2)


def at_pixels(y: Tensor, pixels: Tensor) -> Tensor:
    """`[pixel, channel]` at the given flat pixels."""
    return y.permute(0, 2, 3, 1).flatten(0, 2)[pixels]


def sample_pixels(y: Tensor, count: int, generator: torch.Generator) -> Tensor:
    total = y.numel() // y.shape[1]
    return torch.randperm(total, generator=generator)[:count].sort().values.to(y.device)
