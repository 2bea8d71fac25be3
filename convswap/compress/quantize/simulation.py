"""A quantised model in plain torch, rounding the inputs of its int8 layers as their kernels do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from convswap.compress.quantize.interception import LayerCall
from convswap.frontend.module.wrapper import plain_copy
from convswap.ir.narrow import NarrowLayer


def simulation(model: nn.Module, layers: Mapping[str, NarrowLayer]) -> nn.Module:
    """A copy for inference, which shares the model's weights."""
    copied = plain_copy(model, share_parameters=True)
    rounding = {
        id(weight): _RoundingWeight.of(weight, layers[name])
        for name, weight in copied.named_parameters()
        if name in layers
    }
    for module in copied.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(weight) in rounding:
                setattr(module, name, rounding[id(weight)])
    return copied


class _RoundingWeight(nn.Parameter):
    """Unlike a module's hook, it acts wherever the weight is used."""

    layer: NarrowLayer

    @classmethod
    def of(cls, weight: Tensor, layer: NarrowLayer) -> _RoundingWeight:
        rounding = cls(weight.data, requires_grad=False)
        rounding.layer = layer
        return rounding

    def __deepcopy__(self, memo: dict[int, Any]) -> _RoundingWeight:
        return self.of(self.data.clone(), self.layer)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = LayerCall.of(func, args, kwargs)
        if call and isinstance(weight := call.weight, cls) and call.phases == weight.layer.phases:
            rounded = weight.layer.round_input(call.input, call.channel_axis)
            return call.run(input=rounded, weight=weight.layer.round_weight(weight.data))
        return super().__torch_function__(func, types, args, kwargs or {})
