"""The model and inputs that `optimize` and `prune` start from. Imported when one of them runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from convswap.benchmarks.models import enliven
from convswap.cli.machine import example_input, input_shape, torch_dtype
from convswap.cli.options import ImageSize, parse_input_size
from convswap.frontend.capture.inputs import Example, default_shape
from convswap.models import LoadedModel, load_model
from convswap.support.errors import InputError, first_line
from convswap.support.text import dimensions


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
    x = example_input(model, sizes[0], batch_size, device, torch.float32)
    if random_weights:
        enliven(model, x.clone())
    model.to(torch_dtype(dtype))
    example = Example((x.to(torch_dtype(dtype)),), noise=True)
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
