"""The result of any lossy steps, and its simulation in plain torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from convswap.compress.calibration.layer_calls import LayerCall
from convswap.frontend.module.wrapper import plain_copy
from convswap.ir.precision import NarrowLayer


@dataclass(frozen=True, eq=False)
class CompressedModel:
    """`model` holds float32 weights, which lie on a grid in each int8 layer."""

    model: nn.Module
    source: nn.Module  # before any rounding: the original, or a pruned copy of it
    layers: Mapping[str, NarrowLayer] = field(default_factory=dict)  # by the name of the weight
    exemptions: Mapping[str, str] = field(default_factory=dict)  # why each other weight is float32
    error: float = 0.0  # of rounding: its root mean square, over the spread of the outputs

    @classmethod
    def in_float(cls, model: nn.Module) -> CompressedModel:
        return cls(model, model)

    @classmethod
    @torch.no_grad()
    def rounded(
        cls,
        source: nn.Module,
        weights: Mapping[str, tuple[Tensor, NarrowLayer]],
        exemptions: Mapping[str, str],
    ) -> CompressedModel:
        model = plain_copy(source)
        for name, (weight, _) in weights.items():
            model.get_parameter(name).copy_(weight)
        return cls(model, source, {name: layer for name, (_, layer) in weights.items()}, exemptions)

    def without(self, names: Iterable[str], reason: str) -> CompressedModel:
        """With these layers back in float32, and their weights as they were."""
        dropped = dict.fromkeys(names, reason)
        kept = {
            n: (self.model.get_parameter(n), e) for n, e in self.layers.items() if n not in dropped
        }
        return self.rounded(self.source, kept, {**self.exemptions, **dropped})

    def with_layers(self, layers: Mapping[str, NarrowLayer]) -> CompressedModel:
        """For half-precision layers, whose weights stay as they are."""
        exemptions = {name: why for name, why in self.exemptions.items() if name not in layers}
        model = plain_copy(self.model, share_parameters=True)
        return replace(self, model=model, layers=layers, exemptions=exemptions)

    def simulation(self) -> nn.Module:
        """A module that rounds the inputs of narrow layers as their kernels do."""
        return simulation(self.model, self.layers) if self.layers else self.model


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
