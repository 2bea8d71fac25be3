"""Rules for work that suits any order of axes: arithmetic, joining, reductions and norms."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from convswap.frontend.capture.flow import operation_of, traced_tensor
from convswap.frontend.fusion.canonical.maps import (
    Axes,
    Held,
    Maps,
    Unsupported,
    given,
    image_axis,
    map_shape,
    with_unused,
)
from convswap.frontend.fusion.canonical.views import division_of, part_bounds, sliced
from convswap.frontend.fusion.patterns import name_of_node, shape
from convswap.ir.activations import ACTIVATION_NAMES
from convswap.ir.ops.elementwise import ARITHMETIC
from convswap.ir.ops.pool import REDUCTIONS

Rule = Callable[[Maps, fx.Node], Held | None]  # None if operators can take the node as it is

_EXTREMES = {"max": "amax", "min": "amin"}


def _common_axes(maps: Maps, tensors: list[Any]) -> Axes:
    """Those of the largest. Among equals, permuted ones are what a layer has just produced."""
    helds = [maps.held(tensor) for tensor in tensors]
    if len({len(held.axes) for held in helds}) != 1:
        raise Unsupported
    return max(helds, key=lambda held: (math.prod(shape(held.map)), held.axes[1:2] > (1,))).axes


def _elementwise(maps: Maps, node: fx.Node) -> Held | None:
    tensors = [each for each in node.args if maps.is_data(each)]
    if all(map(maps.is_plain, tensors)):
        return None
    axes = _common_axes(maps, tensors)
    if len(axes) != len(shape(node)):
        raise Unsupported
    return maps.again(axes, *(_operand(maps, each, axes) for each in node.args))


def _operand(maps: Maps, argument: Any, axes: Axes) -> Any:
    if maps.is_data(argument):
        return maps.along(maps.held(argument), axes)
    if not (sizes := shape(argument)):
        return argument
    on_map = map_shape((1,) * (len(axes) - len(sizes)) + sizes, axes)
    return maps.call(_onto_axes, argument, axes, like=argument, sizes=on_map)


def _onto_axes(constant: Tensor, axes: Axes) -> Tensor:
    sizes = (1,) * (len(axes) - constant.dim()) + (*constant.shape, *[1] * (4 - len(axes)))
    return constant.reshape(sizes).movedim((0, 1, 2, 3), with_unused(axes))


def _prelu(maps: Maps, node: fx.Node) -> Held:
    held, slopes = maps.held(node.args[0]), given(node, weight=None)["weight"]
    if maps.is_data(slopes):
        raise Unsupported
    sizes = map_shape((1, math.prod(shape(slopes))), held.axes[:2])
    on_map = maps.call(torch.reshape, slopes, sizes, like=slopes, sizes=sizes)
    return maps.result(held.axes, "map_prelu", held.map, on_map)


def _glu(maps: Maps, node: fx.Node) -> Held:
    held = maps.held(node.args[0])
    axis = image_axis(given(node, dim=-1)["dim"], len(held.axes))
    size = maps.size(held.map, held.axes[axis])
    half = maps.call(operator.floordiv, size, 2)
    halves = (maps.call(part_bounds, size, False, (half, half), i, 2) for i in (0, 1))
    value, gate = (sliced(maps, held, {axis: bounds}, shape(node)) for bounds in halves)
    return maps.result(held.axes, "mul", value.map, maps.result(held.axes, "sigmoid", gate.map).map)


def _cat(maps: Maps, node: fx.Node) -> Held | None:
    axis = image_axis(given(node, dim=0)["dim"], len(shape(node)))
    parts = _rejoined(maps, list(node.args[0]), axis)  # type: ignore[arg-type]
    if axis == 1 and parts == list(node.args[0]) and all(map(maps.is_plain, parts)):  # type: ignore[arg-type]
        return None
    axes = _common_axes(maps, parts)
    on_maps, along = [maps.along(maps.held(part), axes) for part in parts], axes[axis]
    if along == 1 or len(parts) == 1:
        return maps.result(axes, "cat", on_maps, 1)
    while len(on_maps) > 1:  # the smallest neighbours first, since each join copies both
        totals = [shape(a)[along] + shape(b)[along] for a, b in itertools.pairwise(on_maps)]
        at, sizes = totals.index(min(totals)), list(shape(on_maps[0]))
        sizes[along] = totals[at]
        on_maps[at : at + 2] = [maps.emit("map_join", sizes, *on_maps[at : at + 2], along)]
    return Held(on_maps[0], axes)


def _rejoined(maps: Maps, parts: list[fx.Node], axis: int) -> list[fx.Node]:
    """With the whole in place of all its parts in order, so that it is written where they go."""
    for start, part in enumerate(parts):
        if part in maps.forms and (division := division_of(part)) and division[1] == axis == 1:
            whole, _, count, _ = division
            wanted = [(part.args[0], index) for index in range(count or 0)]
            if count and [each.args for each in parts[start : start + count]] == wanted:
                return [*parts[:start], whole, *_rejoined(maps, parts[start + count :], axis)]
    return parts


def reduced(maps: Maps, held: Held, kind: str, dims: Any, keep: Any) -> Held:
    dims = dims if isinstance(dims, tuple | list) else [dims]
    axes = {held.axes[image_axis(dim, len(held.axes))] for dim in dims}
    if not axes or type(keep) is not bool:
        raise Unsupported
    # A sequence's mean is a whole map's, which has kernels for more layouts.
    unused = set(held.order[len(held.axes) :])
    span = tuple(range(min(axes), max(axes) + 1)) if axes | unused != {2, 3} else (2, 3)
    if not set(span) <= axes | unused:
        raise Unsupported
    kept = tuple(axis for axis in held.axes if keep or axis not in axes)
    return maps.result(kept, "map_reduce", held.map, kind, span)


def _reduce(maps: Maps, node: fx.Node) -> Held:
    dims = given(node, dim=None, keepdim=False)
    return reduced(maps, maps.held(node.args[0]), name_of_node(node), *dims.values())


def _extreme_values(maps: Maps, node: fx.Node) -> Held | None:
    """`x.max(dim)[0]`."""
    parts: Any = node.args[0]
    if node.args[1] != 0 or traced_tensor(parts) or operation_of(parts) != "expect_length":
        return None
    call = parts.args[0]
    if operation_of(call) not in _EXTREMES or maps.flow.epoch[call] != maps.flow.epoch[node]:
        return None
    dims = given(call, dim=None, keepdim=False).values()
    return reduced(maps, maps.held(call.args[0]), _EXTREMES[operation_of(call)], *dims)


def _softmax(maps: Maps, node: fx.Node) -> Held:
    held, found = maps.held(node.args[0]), given(node, dim=None, dtype=None, _stacklevel=0)
    axis = held.axes[image_axis(found["dim"], len(held.axes))]
    log = name_of_node(node) == "log_softmax"
    return maps.result(held.axes, "map_softmax", held.map, axis, log)


def _layer_norm(maps: Maps, node: fx.Node) -> Held:
    held, centred = maps.held(node.args[0]), name_of_node(node) == "layer_norm"
    rest: Any = {"bias": None, "eps": 1e-5} if centred else {"eps": None}
    found = given(node, normalized_shape=(), weight=None, **rest)
    if not isinstance(sizes := found["normalized_shape"], tuple | list) or len(sizes) != 1:
        raise Unsupported
    computed_in = torch.promote_types(node.meta["traced"].tensor.dtype, torch.float32)
    eps = torch.finfo(computed_in).eps if found["eps"] is None else found["eps"]
    settings = held.axes[-1], sizes[0], eps, centred, found["weight"], found.get("bias")
    return maps.result(held.axes, "map_layer_norm", held.map, *settings)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*ACTIVATION_NAMES, *ARITHMETIC, "neg", "clone"), _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    "prelu": _prelu,
    "glu": _glu,
    "cat": _cat,
    "getitem": _extreme_values,
}
