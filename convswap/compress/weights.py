"""A private copy of the model, and the layers in it that may be compressed."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils import prune as torch_prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import plain_copy
from convswap.recipe import LAYER_KINDS
from convswap.support.comparing import checksum
from convswap.support.errors import InputError
from convswap.support.text import names_layer
from convswap.support.torch_internals import clear_state_dict_hooks, forward_pre_hooks, masked_name

KEPT = "kept on request"
CONSTANT = "its weights are a fixed formula"
REWRITTEN = "the model overwrites its weights as it runs"
CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_PRUNABLE = dict(zip(LAYER_KINDS, (nn.Conv2d, nn.Conv1d, nn.Linear), strict=True))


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


def pruned_kinds(model: nn.Module, chosen: Sequence[str] = ()) -> tuple[Any, ...]:
    """Beside 2-D convolutions, 1-D ones are often small helpers such as channel attention's."""
    if chosen:
        return tuple(_PRUNABLE[name] for name in chosen)
    has_2d = any(isinstance(each, nn.Conv2d) for each in model.modules())
    return (nn.Conv2d,) if has_2d else (nn.Conv1d,)


def ordinary_copy(model: nn.Module, int8: bool = False, chosen: Sequence[str] = ()) -> nn.Module:
    """An `eval()` copy whose layers hold ordinary weights, with masks made permanent."""
    duplicate = plain_copy(model)
    kind = (*pruned_kinds(model, chosen), *(CONVS if int8 else ()))
    for module in list(duplicate.modules()):
        if isinstance(module, kind):
            _make_ordinary(module)
    return duplicate


def _make_ordinary(conv: nn.Module) -> None:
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


def find_layers(
    model: nn.Module, keep: Sequence[str], int8: bool = False, chosen: Sequence[str] = ()
) -> list[NamedConv]:
    """One layer to prune per distinct weight. A glob keeps the modules it names and all inside.

    With `int8`, a glob may name only layers that are quantised and not pruned.
    """
    kinds = pruned_kinds(model, chosen)
    if not any(isinstance(module, CONVS) for module in model.modules()):
        raise InputError("the model has no Conv2d or Conv1d layer to compress")
    if not (layers := _distinct(model, keep, kinds)):
        names = " or ".join(kind.__name__ for kind in kinds) if chosen else "Conv2d or Conv1d"
        raise InputError(f"the model has no {names} layer to compress")
    _check_keep(model, keep, (*CONVS, nn.Linear) if int8 else kinds, layers)
    return layers


def find_weights(model: nn.Module, keep: Sequence[str]) -> dict[str, str]:
    """The weights that can be quantised by name, each with its exemption if it has one."""
    if not (layers := _distinct(model, keep, CONVS)):
        raise InputError("the model has no convolution to compress")
    _check_keep(model, keep, (*CONVS, nn.Linear), layers)
    exemptions = {id(each.conv.weight): each.exemption for each in layers}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) and isinstance(module.weight, nn.Parameter):
            exemptions.setdefault(id(module.weight), "")
            if _matching(name, keep):
                exemptions[id(module.weight)] = KEPT
    named = model.named_parameters()
    return {name: exemptions[id(weight)] for name, weight in named if id(weight) in exemptions}


def rewritten_weights(model: nn.Module, example: Example) -> set[str]:
    """Those that a call computes afresh, as by refolding branches, which would undo any step."""
    twin, generator = plain_copy(model), torch.Generator().manual_seed(0)
    for weight in twin.parameters():
        if weight.dim() > 1 and weight.is_floating_point():
            weight.data.mul_(1 + torch.rand((), generator=generator).item() / 8)
    before = {name: checksum([weight]) for name, weight in twin.named_parameters()}
    with contextlib.suppress(Exception):  # the steps themselves explain a refusal
        example.run(twin)
    return {
        name for name, weight in twin.named_parameters() if checksum([weight]) != before.get(name)
    }


def _distinct(model: nn.Module, keep: Sequence[str], kinds: tuple[Any, ...]) -> list[NamedConv]:
    layers: dict[int, NamedConv] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, kinds):
            continue
        if nn.parameter.is_lazy(module.weight) or module.weight.is_meta:
            raise InputError(f"layer {name!r} has no weights yet; load or initialise them")
        if not torch.isfinite(module.weight).all():
            raise InputError(f"the weights of {name!r} are not all finite")
        layer = layers.setdefault(id(module.weight), NamedConv(name, _as_conv(module)))
        if _matching(name, keep):
            layer.exemption = KEPT
    trainable = any(layer.conv.weight.requires_grad for layer in layers.values())
    for layer in layers.values():
        if not layer.exemption and is_constant(layer.conv.weight, trainable):
            layer.exemption = CONSTANT
    return list(layers.values())


def _as_conv(layer: Any) -> Any:
    """A linear layer has the settings of a pointwise convolution. Its weight stays a matrix."""
    if not isinstance(layer, nn.Linear):
        return layer
    conv = nn.Conv1d(layer.in_features, layer.out_features, 1, device="meta")
    conv.weight = layer.weight
    return conv


def _check_keep(
    model: nn.Module, keep: Sequence[str], kinds: tuple[Any, ...], layers: Sequence[NamedConv]
) -> None:
    modules = model.named_modules(remove_duplicate=False)
    used = {g for name, each in modules if isinstance(each, kinds) for g in _matching(name, keep)}
    if unused := set(keep) - used:
        names = ", ".join(layer.name for layer in layers[:4])
        kind = "convolution or linear layer" if nn.Linear in kinds else "convolution"
        raise InputError(f"keep {min(unused)!r} matches no {kind}; names begin {names}")


def _matching(name: str, globs: Sequence[str]) -> list[str]:
    return [glob for glob in globs if names_layer(glob, name)]


def sparsity(layers: Sequence[NamedConv]) -> float:
    return sum(layer.zeros for layer in layers) / sum(layer.size for layer in layers)


_MOST_MAGNITUDES = 64
_MOST_NONZEROS = 1024  # in its distinct filters, which rules out learnt layers of few bits
_MOST_STEPS = 256


def is_constant(weight: Tensor, among_trainable: bool) -> bool:
    """Frozen, and made of few numbers.

    Whole models are frozen for inference too. There the numbers must also look designed.
    """
    if weight.requires_grad:
        return False
    # A glance at the first weights dismisses nearly every learnt layer.
    if len(weight.flatten()[: 16 * _MOST_MAGNITUDES].abs().unique()) > _MOST_MAGNITUDES + 1:
        return False
    filters = weight.detach().flatten(1).double().unique(dim=0)
    magnitudes = filters[filters != 0].abs().unique()
    if not 0 < len(magnitudes) <= _MOST_MAGNITUDES or filters.count_nonzero() > _MOST_NONZEROS:
        return False
    repeated = int(weight.count_nonzero()) >= 2 * len(magnitudes)
    steps = magnitudes / magnitudes[0]
    whole = bool(steps[-1] <= _MOST_STEPS) and torch.allclose(steps, steps.round(), atol=1e-3)
    return among_trainable or repeated or whole
