"""A private copy of the model, and the convolutions in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils import prune as torch_prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from convswap.compress.analysis.constants import is_constant
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import InputError
from convswap.support.torch_internals import clear_state_dict_hooks, forward_pre_hooks, masked_name

KEPT = "kept on request"
CONSTANT = "its weights are a fixed formula"


@dataclass
class NamedConv:
    name: str
    conv: nn.Conv1d | nn.Conv2d
    exemption: str = ""  # why it is left alone, if it is

    @property
    def size(self) -> int:
        return self.conv.weight.numel()

    @property
    def zeros(self) -> int:
        return self.size - int(self.conv.weight.count_nonzero())


def compressed_kind(model: nn.Module) -> type[nn.Conv1d | nn.Conv2d]:
    """Beside 2-D convolutions, 1-D ones are small helpers such as channel attention's."""
    return nn.Conv2d if any(isinstance(each, nn.Conv2d) for each in model.modules()) else nn.Conv1d


def ordinary_copy(model: nn.Module) -> nn.Module:
    """An `eval()` copy whose convolutions hold ordinary weights, with masks made permanent."""
    duplicate = plain_copy(model)
    kind = compressed_kind(model)
    for module in list(duplicate.modules()):
        if isinstance(module, kind):
            _make_ordinary(module)
    return duplicate


def _make_ordinary(conv: nn.Conv1d | nn.Conv2d) -> None:
    if parametrize.is_parametrized(conv):
        # Removing them the usual way would edit the class, which the caller's module shares.
        values = {name: getattr(conv, name) for name in conv.parametrizations}  # type: ignore[union-attr]
        conv.__class__ = parametrize.type_before_parametrizations(conv)
        del conv.parametrizations
        clear_state_dict_hooks(conv)
        for name, value in values.items():
            setattr(conv, name, nn.Parameter(value.detach().clone()))
    for hook in list(forward_pre_hooks(conv).values()):
        if isinstance(hook, torch_prune.BasePruningMethod):
            torch_prune.remove(conv, masked_name(hook))
        elif isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(conv, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(conv, hook.name)


def find_layers(model: nn.Module, keep: Sequence[str], linear: bool = False) -> list[NamedConv]:
    """One layer per distinct weight. A glob keeps the modules it names and all inside them.

    With `linear`, a glob may name only linear layers.
    """
    layers: dict[int, NamedConv] = {}
    unused, compressed = set(keep), compressed_kind(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if linear and isinstance(module, nn.Linear):
            unused.difference_update(_matching(name, keep))
        if not isinstance(module, compressed):
            continue
        if nn.parameter.is_lazy(module.weight) or module.weight.is_meta:
            raise InputError(f"convolution {name!r} has no weights yet; load or initialise them")
        if not torch.isfinite(module.weight).all():
            raise InputError(f"the weights of {name!r} are not all finite")
        layer = layers.setdefault(id(module.weight), NamedConv(name, module))
        for glob in _matching(name, keep):
            layer.exemption = KEPT
            unused.discard(glob)
    if not layers:
        raise InputError("the model has no Conv2d or Conv1d layer to compress")
    if unused:
        names = ", ".join(layer.name for layer in list(layers.values())[:4])
        kind = "convolution or linear layer" if linear else "convolution"
        raise InputError(f"keep {min(unused)!r} matches no {kind}; names begin {names}")
    trainable = any(layer.conv.weight.requires_grad for layer in layers.values())
    for layer in layers.values():
        if not layer.exemption and is_constant(layer.conv.weight, trainable):
            layer.exemption = CONSTANT
    return list(layers.values())


def find_weights(model: nn.Module, keep: Sequence[str]) -> dict[str, str]:
    """Conv and Linear weights by parameter name, each with its exemption if it has one."""
    exemptions = {id(each.conv.weight): each.exemption for each in find_layers(model, keep, True)}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) and isinstance(module.weight, nn.Parameter):
            exemptions.setdefault(id(module.weight), "")
            if _matching(name, keep):
                exemptions[id(module.weight)] = KEPT
    named = model.named_parameters()
    return {name: exemptions[id(weight)] for name, weight in named if id(weight) in exemptions}


def _matching(name: str, globs: Sequence[str]) -> list[str]:
    return [glob for glob in globs if fnmatchcase(name, glob) or fnmatchcase(name, glob + ".*")]


def sparsity(layers: Sequence[NamedConv]) -> float:
    return sum(layer.zeros for layer in layers) / sum(layer.size for layer in layers)
