"""Turns the machine and input options into torch's settings and an example tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING

from convswap.cli.options import ImageSize
from convswap.support.errors import InputError

if TYPE_CHECKING:
    import torch


def use_machine(device: str, threads: int | None) -> str:
    """Check that `device` exists, make it current and set the thread count."""
    import torch

    from convswap.support.threads import usable_threads

    if device != "cpu":
        if not torch.cuda.is_available():
            cause = "no GPU was found" if torch.version.cuda else "this PyTorch has no CUDA support"
            raise InputError(f"--device {device}: {cause}. Use --device cpu.")
        index, count = int(device.partition(":")[2] or 0), torch.cuda.device_count()
        if index >= count:
            raise InputError(f"--device {device}: the last GPU here is cuda:{count - 1}")
        torch.cuda.set_device(index)
    if threads is not None or usable_threads() < torch.get_num_threads():
        torch.set_num_threads(threads or usable_threads())
    return device


def torch_dtype(name: str) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, name)
    return dtype


def input_shape(model: torch.nn.Module, size: ImageSize | None, batch: int) -> tuple[int, ...]:
    """The model's configuration, or its first convolution, supplies what `size` leaves open."""
    from torch import nn

    from convswap.frontend.capture.inputs import default_shape

    if size is not None and size.channels is not None:
        return batch, size.channels, size.height, size.width
    first = next((m for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d)), None)
    if size is not None and isinstance(first, nn.Conv1d):  # L, or CxL
        return batch, first.in_channels if size.height == size.width else size.height, size.width
    try:
        (channels, height, width), _ = default_shape(model)
    except InputError:
        raise InputError(
            "the model has no Conv2d; give its input as --input-size CxHxW or CxL"
        ) from None
    return (batch, channels, *(size[1:] if size else (height, width)))


def example_input(
    model: torch.nn.Module, size: ImageSize | None, batch: int, device: str, dtype: torch.dtype
) -> torch.Tensor:
    """Seeded random images."""
    import torch

    generator = torch.Generator().manual_seed(0)
    return torch.randn(input_shape(model, size, batch), generator=generator).to(device, dtype)
