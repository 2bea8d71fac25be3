"""From the machine, model and input options to torch's settings, a model and its example."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from convswap.benchmarks.comparison import enliven
from convswap.cli.options import ImageSize, parse_input_size
from convswap.frontend.capture.inputs import Example, default_shape
from convswap.models import LoadedModel, load_model
from convswap.support.errors import InputError, first_line
from convswap.support.text import dimensions
from convswap.support.threads import usable_threads


def use_machine(device: str, threads: int | None) -> None:
    """Check that `device` exists, make it current and set the thread count."""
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


def input_shape(model: nn.Module, size: ImageSize | None, batch: int) -> tuple[int, ...]:
    """The model's configuration, or its first convolution, supplies what `size` leaves open."""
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


def example_input(model: nn.Module, size: ImageSize | None, batch: int) -> torch.Tensor:
    """Seeded random images."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(input_shape(model, size, batch), generator=generator)


@dataclass(frozen=True)
class Workload:
    loaded: LoadedModel
    example: Example
    further_shapes: list[tuple[int, ...]]


def prepare(
    name: str,
    weights: Path | None,
    random_weights: bool,
    input_sizes: list[str] | None,
    batch_size: int,
    device: str,
    dtype: str = "float32",
) -> Workload:
    loaded = load_model(name, weights, random_weights)
    model = loaded.module.to(device, torch.float32)
    sizes: Sequence[ImageSize | None] = list(map(parse_input_size, input_sizes or ())) or [None]
    first, *further = dict.fromkeys(input_shape(model, s, batch_size) for s in sizes)
    for shape in (first, *further):
        _check_accepted(name, model, shape, device)
    x = example_input(model, sizes[0], batch_size).to(device, torch.float32)
    if random_weights:
        enliven(model, x.clone())
    model.to(getattr(torch, dtype))
    example = Example((x.to(getattr(torch, dtype)),), noise=True)
    if not input_sizes:
        example = replace(example, source=default_shape(model)[1])
    return Workload(loaded, example, further)


def _check_accepted(name: str, model: nn.Module, shape: tuple[int, ...], device: str) -> None:
    try:
        with torch.no_grad():
            model(torch.zeros(shape, device=device))
    except Exception as error:
        raise InputError(
            f"{name} does not run on an input of {dimensions(shape)} ({first_line(error)}). "
            "Try another --input-size or --batch-size."
        ) from error
