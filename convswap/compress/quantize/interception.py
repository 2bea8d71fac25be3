"""Running a model with something else in place of its convolutions and linear layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convswap.compress.analysis.matrices import as_map, patches
from convswap.compress.analysis.tape import AtenCall

_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer. Whichever its kind, it can be seen as a 2-D convolution."""

    function: Callable[..., Tensor]
    arguments: dict[str, Any]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any) -> LayerCall | None:
        """None for any other torch function, and for a call with nothing to compute."""
        if function not in (F.conv1d, F.conv2d, F.linear):
            return None
        call = cls(function, dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {}))
        return call if call.input.numel() else None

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
    def channel_axis(self) -> int:
        return 1 - self.weight.dim()

    def run(self, **replaced: Tensor | None) -> Tensor:
        return self.function(**(self.arguments | replaced))

    def as_map(self, value: Tensor) -> Tensor:
        """The layer's input or output as `[image, channel, row, column]`."""
        if self.weight.dim() == 2:
            images = len(value) if value.dim() > 1 else 1
            return value.reshape(images, 1, -1, value.shape[-1]).permute(0, 3, 1, 2)
        return as_map(value if value.dim() == self.weight.dim() else value[None])

    def patches(self, pixels: Tensor) -> Tensor:
        """What the layer reads for the given flat output pixels, `[group, pixel, tap]`."""
        weight = as_filters(self.weight)
        stride, dilation = self._per_axis("stride", 1), self._per_axis("dilation", 1)
        if self.arguments.get("padding") == "same":
            spans = zip(weight.shape[2:], dilation, strict=True)
            padding = [((taps - 1) * apart + 1) // 2 for taps, apart in spans]
        else:
            padding = self._per_axis("padding", 0)
        if self.weight.dim() == 3:
            padding[0] = 0
        arguments = [None, weight, None, stride, padding, dilation, False, None, self.groups]
        return patches(self.as_map(self.input), AtenCall(None, arguments, {}, []), pixels)

    def _per_axis(self, name: str, default: int) -> list[int]:
        given = self.arguments.get(name, default)
        given = default if given == "valid" else given
        return ((list(given) if isinstance(given, list | tuple) else [given]) * 2)[:2]


def as_filters(weight: Tensor) -> Tensor:
    """Any kind of weight as a 2-D convolution's."""
    return as_map(weight if weight.dim() > 2 else weight[:, :, None])


class Interception(TorchFunctionMode):
    """Inside, `handlers[id(weight)]` computes each layer that has one. Other calls pass through."""

    def __init__(self, handlers: Mapping[int, Callable[[LayerCall], Tensor]]) -> None:
        super().__init__()
        self._handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = LayerCall.of(func, args, kwargs)
        if call and (handler := self._handlers.get(id(call.weight))):
            return handler(call)
        return func(*args, **(kwargs or {}))
