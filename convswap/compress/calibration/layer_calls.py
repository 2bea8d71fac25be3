"""Any convolution or linear layer as a matrix product: weights as rows, inputs as patches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convswap.ir.filters import Phases, to_filters

_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED_ARGUMENTS = (*_ARGUMENTS[:5], "output_padding", "groups", "dilation")


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer, seen as a 2-D convolution with `to_filters` of its weight."""

    function: Callable[..., Tensor]
    arguments: dict[str, Any]

    result_shape: Sequence[int] = ()  # if it is known without running the layer
    names: ClassVar[tuple[str, ...]] = _ARGUMENTS

    @staticmethod
    def of(
        function: Any, args: Any, kwargs: Any, result_shape: Sequence[int] = ()
    ) -> LayerCall | None:
        """None for any other torch function, and for a call with nothing to compute."""
        if (kind := LAYER_CALLS.get(function)) is None:
            return None
        arguments = dict(zip(kind.names, args, strict=False)) | (kwargs or {})
        return kind(function, arguments, result_shape) if arguments["input"].numel() else None

    @property
    def input(self) -> Tensor:
        return self.arguments["input"]

    @property
    def weight(self) -> Tensor:
        return self.arguments["weight"]

    @property
    def groups(self) -> int:
        return self.arguments.get("groups", 1)

    @property
    def phases(self) -> Phases | None:
        return None

    @property
    def channel_axis(self) -> int:
        return 1 - self.weight.dim()

    def run(self, **replaced: Tensor | None) -> Tensor:
        return self.function(**(self.arguments | replaced))

    def as_map(self, value: Tensor) -> Tensor:
        """The layer's input or output as `[image, channel, row, column]`."""
        if self.weight.dim() == 2:
            images = len(value) if value.dim() > 1 else 1
            return value.reshape(images, 1, -1, value.shape[-1]).permute(0, 3, 1, 2)
        batch = value if value.dim() == self.weight.dim() else value[None]
        return batch.flatten(2, 3) if batch.dim() == 5 else as_map(batch)

    def filtered(self, result: Tensor) -> Tensor:
        """A map with a pixel for each time that the filters were applied."""
        return self.as_map(result)

    def patches(self, pixels: Tensor) -> Tensor:
        """What the filters read at the given flat pixels, `[group, pixel, tap]`."""
        return self._patches(self.as_map(self.input), pixels)

    def _patches(self, x: Tensor, pixels: Tensor) -> Tensor:
        filters = to_filters(self.weight)
        stride, dilation = self._per_axis("stride", 1)[1:], self._per_axis("dilation", 1)[1:]
        if self.arguments.get("padding") == "same":
            spans = zip(filters.shape[2:], dilation, strict=True)
            padding = [((taps - 1) * apart + 1) // 2 for taps, apart in spans]
        else:
            padding = self._per_axis("padding", 0)[1:]
        if self.weight.dim() == 3:
            padding[0] = 0
        arguments = [None, filters, None, stride, padding, dilation, False, None, self.groups]
        return patches(x, arguments, pixels)

    def _per_axis(self, name: str, default: int) -> list[int]:
        """For the depth, rows and columns."""
        given = self.arguments.get(name, default)
        given = default if isinstance(given, str) else given
        return ((list(given) if isinstance(given, list | tuple) else [given]) * 3)[-3:]


class _TransposedCall(LayerCall):
    names = _TRANSPOSED_ARGUMENTS

    @property
    def phases(self) -> Phases:
        stride, dilation = (self.arguments.get(name, 1) for name in ("stride", "dilation"))
        return Phases.of(self.weight.dim(), stride, dilation, self.groups)

    def filtered(self, result: Tensor) -> Tensor:
        return self.as_map(self.input)

    def patches(self, pixels: Tensor) -> Tensor:
        filters = torch.empty(self.phases.filter_shape(self.weight.shape), device="meta")
        rows, columns = (taps - 1 for taps in filters.shape[2:])
        sides = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        call = [None, filters, None, [1], [0], [1], False, None, self.groups]
        return patches(F.pad(self.as_map(self.input), sides), call, pixels)


class _VolumeCall(LayerCall):
    """Its `input` has a channel for each tap in depth, as its kernel's has."""

    @cached_property
    def input(self) -> Tensor:  # type: ignore[override]
        stride, before, dilation = (
            self._per_axis(*each)[0] for each in (("stride", 1), ("padding", 0), ("dilation", 1))
        )
        reach, same = (self.weight.shape[2] - 1) * dilation, self.arguments.get("padding") == "same"
        sides = (reach // 2, reach - reach // 2) if same else (before, before)
        taps = F.pad(self.arguments["input"], (0, 0, 0, 0, *sides)).unfold(-3, reach + 1, stride)
        return taps[..., ::dilation].movedim(-1, -4).flatten(-5, -4)

    def run(self, **replaced: Tensor | None) -> Tensor:
        given: dict[str, Any] = self.arguments | {"input": self.input} | replaced
        given["weight"] = to_filters(given["weight"])[:, :, None]
        given["stride"] = [1, *self._per_axis("stride", 1)[1:]]
        if not isinstance(given.get("padding"), str):
            given["padding"] = [0, *self._per_axis("padding", 0)[1:]]
        return self.function(**given)

    def patches(self, pixels: Tensor) -> Tensor:
        return self._patches(self.input.transpose(-4, -3).flatten(0, -4), pixels)


LAYER_CALLS: dict[Any, type[LayerCall]] = {
    **dict.fromkeys((F.linear, F.conv1d, F.conv2d), LayerCall),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d), _TransposedCall),
    F.conv3d: _VolumeCall,
}


def phases_of(model: nn.Module, weight_name: str) -> Phases | None:
    layer = model.get_submodule(weight_name.rpartition(".")[0])
    if not isinstance(layer, nn.ConvTranspose1d | nn.ConvTranspose2d):
        return None
    return Phases.of(layer.weight.dim(), layer.stride, layer.dilation, layer.groups)


def as_map(tensor: Tensor) -> Tensor:
    """A sequence or a Conv1d's weight as a map of one row, and a matrix as one of a pixel."""
    return tensor if tensor.dim() == 4 else as_map(tensor[:, :, None])


def as_rows(weight: Tensor, groups: int) -> Tensor:
    """`[group, output channel, tap]`, with the input channel varying fastest among the taps."""
    return as_map(weight).permute(0, 2, 3, 1).reshape(groups, weight.shape[0] // groups, -1)


def as_weight(rows: Tensor, like: Tensor) -> Tensor:
    out_channels, in_channels, height, width = as_map(like).shape
    weight = rows.reshape(out_channels, height, width, in_channels).permute(0, 3, 1, 2)
    return torch.empty_like(like).copy_(weight.reshape(like.shape))


def patches(x: Tensor, arguments: Sequence[Any], pixels: Tensor) -> Tensor:
    """What `aten.convolution` reads for the given flat output pixels, `[group, pixel, tap]`."""
    _, weight, _, stride, padding, dilation, _, _, groups = arguments
    if weight.dim() == 3:
        x, weight, padding = as_map(x), as_map(weight), [0, *padding]
    (pad_y, pad_x), stride, dilation = ((v * 2)[:2] for v in (padding, stride, dilation))
    fields = x.permute(0, 2, 3, 1)
    if pad_y or pad_x:
        fields = F.pad(fields, (0, 0, pad_x, pad_x, pad_y, pad_y))
    for axis, taps in enumerate(weight.shape[2:]):
        span = (taps - 1) * dilation[axis] + 1
        fields = fields.unfold(axis + 1, span, stride[axis])[..., :: dilation[axis]]
    _, height, width = fields.shape[:3]
    where = (pixels // (height * width), pixels // width % height, pixels % width)
    chosen = fields.permute(0, 1, 2, 4, 5, 3)[where]  # [pixel, row, column, channel]
    return chosen.unflatten(3, (groups, -1)).permute(3, 0, 1, 2, 4).flatten(2)


def at_pixels(y: Tensor, pixels: Tensor) -> Tensor:
    """`[pixel, channel]` at the given flat pixels."""
    return as_map(y).permute(0, 2, 3, 1).flatten(0, 2)[pixels]


def sample_pixels(y: Tensor, count: int, generator: torch.Generator) -> Tensor:
    total = y.numel() // y.shape[1]
    return torch.randperm(total, generator=generator)[:count].sort().values.to(y.device)
