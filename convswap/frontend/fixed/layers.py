"""Arithmetic and linear layers, on values in whatever order they lie."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convswap.frontend.fixed.maps import Constant, Map, Value, Writer, numbers
from convswap.ir.filters import to_filters


def unary(w: Writer, name: str, x: Value, *args: Any, **kwargs: Any) -> Value:
    map_ = w.settle(x)
    return replace(x, maps=(w.emit(name, map_.shape, map_, *args, kwargs=kwargs),))


def combine(w: Writer, name: str, a: Any, b: Any, first_leads: bool = False) -> Value:
    """The result lies as the operand that was computed last, and the other is moved to match."""
    if type(b) in (int, float, bool) and isinstance(a, Value):
        return unary(w, name, a, float(b))
    operands = [w.value_of(a), w.value_of(b)]
    shape = torch.broadcast_shapes(*(each.shape for each in operands))
    computed = [each for each in operands if each.maps] or operands
    whole = [each for each in computed if each.shape == shape]
    lead = max(whole, key=_recency) if whole and not first_leads else next(iter(whole), computed[0])
    position = int(lead is not operands[0])
    if lead.shape != shape:
        lead = lead.viewed(lambda index: index.expand(shape))
    map_, other = w.settle(lead), operands[1 - position]
    index = torch.empty(map_.size, dtype=torch.int32, device="cpu")
    index[lead.index.flatten()] = other.index.expand(shape).flatten()
    index = _without_repeats(index.view(map_.shape))
    brought: Map | Constant
    # A constant may come second, or first in an operation that can be turned round.
    if not other.maps and len(other.constants) == 1 and not (position and name.startswith("map_")):
        brought = w.computed(partial(_picked, -1 - index), other.constants[0])
    else:
        brought = w.place(other, index)
    arguments = (brought, map_) if position else (map_, brought)
    return replace(lead, maps=(w.emit(name, map_.shape, *arguments),))


def linear(w: Writer, x: Value, weight: Constant, bias: Constant | None = None) -> Value:
    """Tokens stay as they lie, unless a product is next: that needs the tensor's own order."""
    (axis,), outputs = x.axes(-1), len(weight.value)
    if w.before_product or not _is_channels(x, axis):
        w.features_first(x, axis)
    (map_,), like = x.maps, to_filters(weight.value)
    filters = w.add("call_function", "convswap.to_filters", weight, None, like=like)
    name = "map_linear" if map_.shape[1:] == (1, 1) else "map_pixel_linear"
    result = w.emit(name, (outputs, *map_.shape[1:]), map_, filters, bias, scope=w.traced.scope)
    index = x.index[..., :1] + numbers((outputs,)) * math.prod(map_.shape[1:])
    return replace(x, maps=(result,), index=index)


def _is_channels(x: Value, axis: int) -> bool:
    if not x.fills_map or x.maps[0].shape[0] != x.shape[axis]:
        return False
    return bool((x.index.diff(dim=axis) == math.prod(x.maps[0].shape[1:])).all())


def _recency(value: Value) -> tuple[bool, int]:
    return value.fills_map, max((each.ref.index for each in value.maps), default=0)


def _without_repeats(index: Tensor) -> Tensor:
    """Cut to 1 along the axes where it broadcasts."""
    for axis in range(index.dim()):
        if (index == (first := index.narrow(axis, 0, 1))).all():
            index = first
    return index


def _picked(index: Tensor, constant: Tensor) -> Tensor:
    return constant.flatten().float()[index]


def reduce(w: Writer, kind: str, x: Value, dims: Any, keep: bool) -> Value:
    axes = x.axes(dims)
    map_ = w.settle(x)
    pixels = math.prod(map_.shape[1:])
    length = math.prod(x.shape[axis] for axis in axes)
    firsts = tuple(slice(1) if axis in axes else slice(None) for axis in range(len(x.shape)))
    if length == pixels and (x.index // pixels == x.index[firsts] // pixels).all():
        span = (2, 3)  # each result comes from one whole plane
    else:
        map_, axis = w.along(x, axes)
        span = (axis, axis)
    shape = [1 if axis in span else size for axis, size in enumerate(map_.shape, 1)]
    inner, line = math.prod(map_.shape[span[1] :]), math.prod(map_.shape[span[0] - 1 :])
    index = x.index[firsts] // line * inner + x.index[firsts] % inner
    result = w.emit("map_reduce", shape, map_, kind, tuple(dict.fromkeys(span)))
    return Value((result,), index if keep else index.squeeze(axes), batch_axis=x.batch_axis)
