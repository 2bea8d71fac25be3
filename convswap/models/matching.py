"""Fits a checkpoint's keys to a model's, and accounts for every key that does not fit."""

import textwrap
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from convswap.support.errors import InputError, some_of
from convswap.support.text import dimensions

# DataParallel and torch.compile insert these, around a whole model or any part of it.
_WRAPPERS = ("module", "_orig_mod")
# Where a checkpoint holds the model twice, as with a moving average, these mark the main copy.
_USUAL_PLACES = ("state_dict", "model", "model_state_dict", "net")
# BatchNorm's step counter, and the counts that the profiler thop leaves on every layer.
_BOOKKEEPING = ("num_batches_tracked", "total_ops", "total_params")


def load_weights(model: nn.Module, checkpoint: dict[str, Tensor]) -> tuple[list[str], list[str]]:
    """Load in place and return notes and warnings. Raises unless every weight gets a value."""
    own = model.state_dict()
    wrappers = _removable_wrappers(own, checkpoint)
    own_keys = {_without(wrappers, key): key for key in own}
    stored = {_without(wrappers, key): tensor for key, tensor in checkpoint.items()}
    prefix = _find_prefix(stored, own_keys)
    inside = {k.removeprefix(prefix): t for k, t in stored.items() if k.startswith(prefix)}
    inside = _apply_masks(inside, own_keys)
    state = {own_keys[key]: tensor for key, tensor in inside.items() if key in own_keys}
    state = {key: _in_layout_of(own[key], tensor) for key, tensor in state.items()}
    extra = [key for key in inside if key not in own_keys and not key.endswith(_BOOKKEEPING)]

    notes = _resize_heads(model, state)
    _refuse_mismatches(model, state, extra, own_keys)
    try:
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:  # quantised tensors, or meta tensors, which hold no values
        raise InputError(textwrap.shorten(str(error), 500)) from error

    outside = [_branch(key, prefix) for key in stored if not key.startswith(prefix)]
    if outside:
        left = some_of(list(dict.fromkeys(outside)))
        notes.append(f"The weights are the checkpoint's {prefix[:-1]!r}. Not read: {left}.")
    warnings = [f"The model has no place for these weights: {some_of(extra)}."] if extra else []
    return notes, warnings


def _removable_wrappers(*key_sets: Collection[str]) -> list[str]:
    """A name that alone tells two keys apart, as in `norm` and `module.norm`, is no wrapper."""
    wrappers: list[str] = []
    for name in _WRAPPERS:
        tried = [*wrappers, name]
        if all(len({_without(tried, key) for key in keys}) == len(keys) for keys in key_sets):
            wrappers = tried
    return wrappers


def _without(wrappers: list[str], key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in wrappers)


def _in_layout_of(own: object, tensor: Tensor) -> Tensor:
    """People store pruned weights as sparse tensors, to save space."""
    return tensor.to_dense() if getattr(own, "layout", None) == torch.strided else tensor


def _find_prefix(stored: dict[str, Tensor], own_keys: dict[str, str]) -> str:
    """The prefix under which most of the model's keys appear."""
    hits: Counter[str] = Counter()
    for key in stored:
        for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == ".")):
            if key[start:] in own_keys or key[start:].removesuffix("_orig") in own_keys:
                hits[key[:start]] += 1
    if not hits:
        raise InputError(
            f"no key matches. The file has {some_of(list(stored), 3)}; "
            f"the model has {some_of(list(own_keys), 3)}"
        )
    most = max(hits.values())
    best = [prefix for prefix, count in hits.items() if count == most]
    usual = [p for p in best if all(part in _USUAL_PLACES for part in p.split(".")[:-1])]
    if not usual and len(best) > 1:
        raise InputError(
            f"it holds the model more than once, under {some_of([p[:-1] for p in best])}. "
            "Save the one you want on its own"
        )
    return min(usual or best, key=len)


def _branch(key: str, prefix: str) -> str:
    """`key`, up to the first part in which it differs from `prefix`."""
    parts = key.split(".")
    shared = sum(prefix.startswith(".".join(parts[:n]) + ".") for n in range(1, len(parts)))
    return ".".join(parts[: shared + 1])


def _apply_masks(stored: dict[str, Tensor], own_keys: dict[str, str]) -> dict[str, Tensor]:
    """Merge the `weight_orig` and `weight_mask` pairs of torch.nn.utils.prune."""
    merged = dict(stored)
    for key, tensor in stored.items():
        name = key.removesuffix("_orig")
        mask = stored.get(f"{name}_mask")
        if name != key and name in own_keys and mask is not None and mask.shape == tensor.shape:
            merged[name] = tensor.to_dense() * mask.to_dense().to(tensor.dtype)
            del merged[key], merged[f"{name}_mask"]
    return merged


def _resize_heads(model: nn.Module, state: dict[str, Tensor]) -> list[str]:
    """Follow a checkpoint that has another number of classes.

    A layer that is not a head is caught afterwards: whatever reads it no longer fits.
    """
    notes = []
    for name, layer in model.named_modules():
        if not _may_be_head(layer):
            continue
        head: Any = layer
        weight = state.get(f"{name}.weight".lstrip("."))
        if weight is None or weight.shape[1:] != head.weight.shape[1:]:
            continue
        before, after = len(head.weight), len(weight)
        if before == after:
            continue
        head.weight = nn.Parameter(head.weight.new_empty(weight.shape))
        if head.bias is not None:
            head.bias = nn.Parameter(head.bias.new_empty(after))
        setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", after)
        _update_class_count(model, before, after)
        notes.append(f"{name} has {after} outputs, as in the checkpoint, in place of {before}.")
    return notes


def _may_be_head(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        return layer.kernel_size == (1, 1) and layer.groups == 1
    return isinstance(layer, nn.Linear)


def _update_class_count(model: nn.Module, before: int, after: int) -> None:
    for holder in (*model.modules(), getattr(model, "config", None)):
        for attribute in ("num_classes", "num_labels"):
            if getattr(holder, attribute, None) == before:
                setattr(holder, attribute, after)
    config = getattr(model, "pretrained_cfg", None)
    if isinstance(config, dict) and config.get("num_classes") == before:
        config["num_classes"] = after


def _refuse_mismatches(
    model: nn.Module, state: dict[str, Tensor], extra: list[str], own_keys: dict[str, str]
) -> None:
    own = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    # safetensors keeps one name of a tensor that has several.
    filled = {id(own[key]) for key in state if key in own}
    missing = [k for k, v in own.items() if id(v) not in filled and not k.endswith(_BOOKKEEPING)]
    reshaped = [
        f"{key} ({dimensions(state[key].shape)}, the model has {dimensions(tensor.shape)})"
        for key, tensor in own.items()
        if key in state and not nn.parameter.is_lazy(tensor) and state[key].shape != tensor.shape
    ]
    # More layers inside a part that the model has mean a deeper variant, as resnet34's weights
    # would otherwise load into resnet18. A whole extra part is a loss or an auxiliary head.
    parts = {key.partition(".")[0] for key in own_keys}
    deeper = [key for key in extra if key.partition(".")[0] in parts]
    if missing or reshaped or deeper:
        found = {"missing": missing, "another shape": reshaped, "not in the model": extra}
        lines = [f"\n  {kind}: {some_of(keys, 5)}" for kind, keys in found.items() if keys]
        raise InputError("its keys differ." + "".join(lines))
