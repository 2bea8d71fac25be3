"""The example that a model is optimised for: given by the caller, or inferred from the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from convswap.backends.base import Backend
from convswap.backends.devices import backend_for
from convswap.frontend.capture.structure import flatten, map_tensors
from convswap.support.errors import InputError

DEFAULT_SIDE = 224


@dataclass(frozen=True)
class Example:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # where the shape came from, if the caller gave none
    sequences: bool = False  # whether it is for a model whose convolutions are 1-D
    noise: bool = False  # whether convswap drew its values, which then say nothing of real inputs

    @property
    def tensors(self) -> list[Tensor]:
        return flatten((self.args, self.kwargs))[0]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape) for tensor in self.tensors)

    @property
    def image(self) -> Tensor:
        """The first tensor of the highest rank."""
        return max(self.tensors, key=Tensor.dim)

    @property
    def backend(self) -> Backend:
        return backend_for(self.image.device)

    @property
    def batched(self) -> bool:
        """Whether the image's first axis is the batch."""
        return self.image.dim() > (1 if self.sequences else 3)

    @property
    def batch(self) -> int:
        return len(self.image) if self.batched else sum(t.dim() == 3 for t in self.tensors) or 1

    def map(self, function: Callable[[Tensor], Tensor]) -> Example:
        args, kwargs = map_tensors(function, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def copy(self) -> Example:
        return self.map(lambda tensor: tensor.detach().clone())

    def resized(self, shape: Sequence[int]) -> Example:
        """The same call at another size, on values drawn from this one's.

        Tensors that share the image's batch, or its height and width, follow it.
        """
        old = tuple(self.image.shape)
        if not isinstance(shape, Sequence) or not all(type(n) is int and n > 0 for n in shape):
            raise InputError(f"each of `shapes` must be positive sizes, like {old}; got {shape!r}")
        if len(shape) != len(old):
            raise InputError(f"each of `shapes` needs {len(old)} sizes, like {old}; got {shape!r}")
        generator = torch.Generator().manual_seed(0)

        def resize(tensor: Tensor) -> Tensor:
            sizes = list(shape if tensor.shape == old else tensor.shape)
            if tensor.dim() >= 3 and tensor.shape[-2:] == old[-2:]:
                sizes[-2:] = shape[-2:]
            if self.batched and tensor.shape[:1] == old[:1]:
                sizes[0] = shape[0]
            if tuple(sizes) == tensor.shape:
                return tensor
            picks = torch.randint(tensor.numel(), sizes, generator=generator)
            return tensor.flatten()[picks.to(tensor.device)]

        return self.map(resize)

    def run(self, model: Callable[..., Any]) -> Any:
        """Call `model` on copies, since it may write into its arguments."""
        copied = self.copy()
        return model(*copied.args, **copied.kwargs)


def example_for(model: nn.Module, example_inputs: Any = None) -> Example:
    """Normalise a tensor, a tuple of arguments or a dict of keyword arguments.

    A list is one argument, as torchvision's detectors take their images. Without `example_inputs`
    the example is one seeded random image.
    """
    if isinstance(example_inputs, Example):
        return example_inputs
    if example_inputs is None:
        shape, source = default_shape(model)
        image = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
        weights = (p for p in model.parameters() if p.is_floating_point())
        return Example((image.to(next(weights, image).detach()),), source=source, noise=True)
    if isinstance(example_inputs, Mapping):
        example = Example((), dict(example_inputs))
    elif type(example_inputs) is tuple:
        example = Example(example_inputs)
    else:
        example = Example((example_inputs,))
    if not example.tensors:
        raise InputError(
            "example_inputs must be a tensor, a tuple of arguments or a dict of keyword arguments; "
            f"found no tensor in the {type(example_inputs).__name__} given"
        )
    if example.image.numel() == 0:
        raise InputError(f"example_inputs is empty: its shape is {tuple(example.image.shape)}")
    modules = list(model.modules())
    kinds = (nn.Conv1d, nn.ConvTranspose1d), nn.Conv2d
    has_1d, has_2d = (any(isinstance(m, kind) for m in modules) for kind in kinds)
    return replace(example.map(Tensor.detach), sequences=has_1d and not has_2d)


def default_shape(model: nn.Module) -> tuple[tuple[int, int, int], str]:
    """Channels, height and width of the model's usual input, and where they come from."""
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    channels = first.in_channels if first else None
    pretrained = getattr(model, "pretrained_cfg", None)
    if isinstance(pretrained, Mapping) and pretrained.get("input_size"):
        configured, *size = pretrained["input_size"]
        # timm leaves its configuration alone when a model is made with other arguments.
        size = _pair(getattr(getattr(model, "patch_embed", None), "img_size", None)) or size
        channels = getattr(model, "in_chans", None) or channels or configured
        return (channels, size[0], size[1]), "the model's configuration"
    config = getattr(model, "config", None)
    channels = getattr(config, "num_channels", None) or channels
    if channels is None:
        raise InputError("the model has no Conv2d to infer an input from: pass example_inputs")
    if size := _pair(getattr(config, "image_size", None)):
        return (channels, size[0], size[1]), "the model's configuration"
    source = f"the first convolution's channels at {DEFAULT_SIDE}x{DEFAULT_SIDE}"
    return (channels, DEFAULT_SIDE, DEFAULT_SIDE), source


def _pair(size: object) -> list[int]:
    if isinstance(size, int):
        return [size, size]
    return list(size) if isinstance(size, tuple | list) and len(size) == 2 else []
