"""From what the user typed, and perhaps a checkpoint, to a model."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from convswap.models import hubs
from convswap.models.checkpoints import read_checkpoint
from convswap.models.factories import from_factory
from convswap.models.matching import load_weights
from convswap.support.errors import InputError

__all__ = ["LoadedModel", "load_model"]


_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module  # on the CPU, in eval mode
    random_weights: bool
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def load_model(
    name: str, weights: str | os.PathLike[str] | None = None, random_weights: bool = False
) -> LoadedModel:
    """Named models get their pretrained weights, unless the caller supplies or waives them."""
    if weights is not None and random_weights:
        raise InputError("--weights and --random-weights exclude each other")
    checkpoint = None if weights is None else read_checkpoint(Path(weights))
    # Seeded, so that two runs on random weights see the same model.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module, warnings = _build(name, weights is None and not random_weights, checkpoint or ())
    notes = ["The weights are random: speed is real, outputs mean nothing."] * random_weights
    if weights is None and not random_weights and _is_factory(name):
        notes = ["No --weights were given, so the weights are those that the factory set."]
    if checkpoint is not None:
        try:
            notes, unused = load_weights(module, checkpoint)
        except InputError as error:
            hint = hubs.other_library_hint(name)
            raise InputError(f"{weights} does not fit {name}: {error}{hint}") from None
        warnings += unused
        notes += [] if _is_factory(name) else hubs.form_notes(module)
    return LoadedModel(module.cpu().eval(), random_weights, tuple(notes), tuple(warnings))


def _is_factory(name: str) -> bool:
    source, colon, _ = name.partition(":")
    return bool(colon) and source not in ("hf", *hubs.LIBRARIES) and not os.path.exists(name)


def _build(name: str, pretrained: bool, keys: Collection[str]) -> tuple[nn.Module, list[str]]:
    source, colon, rest = name.partition(":")
    if colon and source == "hf":
        return hubs.from_hugging_face(rest, pretrained)
    if colon and source in hubs.LIBRARIES:
        return hubs.from_libraries(rest, [source], pretrained, keys), []
    if _is_factory(name):
        location, _, factory = name.rpartition(":")
        if not (location and factory):
            raise InputError(f"write a factory as file.py:NAME or module:NAME, got {name!r}")
        return from_factory(location, factory), []
    if name.endswith(".py"):
        raise InputError(f"name the function or class that builds the model: {name}:FACTORY")
    if name.endswith(_CHECKPOINT_SUFFIXES) or ("." in name and os.path.isfile(name)):
        raise InputError(
            f"{name} is a file, not a model's name. For a checkpoint, name the model "
            f"and add --weights {name}"
        )
    if "/" in name:
        raise InputError(f"unknown model {name!r}. For a Hugging Face model, write hf:{name}")
    return hubs.from_libraries(name, list(hubs.LIBRARIES), pretrained, keys), []
