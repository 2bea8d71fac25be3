"""Rules for layers that need channels first: convolutions, linear layers, pools and the like."""

import math
import operator
from typing import Any

import torch
from torch import fx

from convswap.frontend.fusion.canonical.arithmetic import Rule, reduced
from convswap.frontend.fusion.canonical.maps import STANDARD, Held, Maps, Split, Unsupported, given
from convswap.frontend.fusion.patterns import is_functional, name_of_node, shape
from convswap.ir.filters import Phases
from convswap.ir.ops.base import all_ints, pair
from convswap.ir.ops.conv import CONV_ARGUMENTS
from convswap.ir.ops.pool import POOL_ARGUMENTS
from convswap.ir.ops.resize import INTERPOLATE_ARGUMENTS

# By rank, the axes on which a linear layer's features are the map's channels.
_FEATURES_FIRST = {2: (0, 1), 3: (0, 3, 1), 4: (0, 2, 3, 1)}
_TRANSPOSED_ARGUMENTS = {
    **{"weight": None, "bias": None, "stride": 1, "padding": 0},
    **{"output_padding": 0, "groups": 1, "dilation": 1},
}
# For each setting of a 1-D layer, the value that leaves a map's single row as it is.
_ALONG_HEIGHT = {
    **dict.fromkeys(("kernel_size", "stride", "dilation", "size", "scale_factor"), 1),
    **dict.fromkeys(("padding", "output_padding"), 0),
}


def _of_rank(maps: Maps, node: fx.Node, *ranks: int) -> fx.Node:
    """The map of the first argument, with its axes in the standard places."""
    if not node.args or len(shape(node.args[0])) not in ranks:
        raise Unsupported("its input is not a batch")
    return maps.standard(node.args[0])


def _on_standard_map(maps: Maps, node: fx.Node) -> Held | None:
    if not node.args or maps.is_plain(node.args[0]):
        return None
    any_rank = name_of_node(node).endswith("_norm") and is_functional(node)
    source = _of_rank(maps, node, *((2, 3, 4) if any_rank else (4,)))
    if name_of_node(node).endswith("_norm") and not any_rank:
        raise Unsupported
    return maps.again(STANDARD[len(shape(node))], source, *node.args[1:])


def _in_2d(arguments: dict[str, Any]) -> dict[str, Any]:
    """A 1-D layer's arguments as those of a 2-D layer on one row."""
    widened = dict(arguments)
    for key, setting in arguments.items():
        if key in _ALONG_HEIGHT and setting not in (None, "same", "valid", (), []):
            across = setting[0] if isinstance(setting, tuple | list) else setting
            widened[key] = _ALONG_HEIGHT[key], across
    return widened


def _conv1d(maps: Maps, node: fx.Node) -> Held:
    source = _of_rank(maps, node, 3)
    weight, *rest = _in_2d(given(node, **CONV_ARGUMENTS)).values()
    filters = maps.filters(weight, (*shape(weight)[:2], 1, shape(weight)[2]))
    return maps.result(STANDARD[3], "conv2d", source, filters, *rest)


def _linear(maps: Maps, node: fx.Node) -> Held:
    held, (weight, bias) = maps.held(node.args[0]), given(node, weight=None, bias=None).values()
    rank = len(held.axes)
    whole_bias = bias is None or shape(bias) == shape(weight)[:1]
    if rank < 2 or len(shape(weight)) != 2 or not whole_bias:
        raise Unsupported
    # Elsewhere torch's own matrix product wants its features last.
    if rank > 2 and (maps.device.type, node.meta["traced"].tensor.dtype) != ("cpu", torch.float32):
        raise Unsupported
    axes = held.axes if held.axes[-1] == 1 else _FEATURES_FIRST[rank]
    source, filters = maps.along(held, axes), maps.filters(weight, (*shape(weight), 1, 1))
    name = "map_linear" if rank == 2 else "map_pixel_linear"
    return maps.result(axes, name, source, filters, bias)


def _conv_transpose(maps: Maps, node: fx.Node) -> Held:
    """Each place in a block of `stride` pixels is an ordinary convolution with some of the taps."""
    rank = 3 if name_of_node(node) == "conv_transpose1d" else 4
    source, found = _of_rank(maps, node, rank), given(node, **_TRANSPOSED_ARGUMENTS)
    weight, bias, *settings, groups, dilation = (_in_2d(found) if rank == 3 else found).values()
    geometry: list[Any] = [*map(pair, (*settings, dilation))]
    if None in geometry or type(groups) is not int:
        raise Unsupported("its stride, padding or groups depend on the input")
    stride, _, _, dilation = geometry
    (inputs, _, *kernel), phases = shape(weight), Phases(stride, dilation, groups)
    (rows, *row_edges), (columns, *column_edges) = map(_phases, [1, *kernel][-2:], *geometry)
    filters = maps.filters(weight, phases.filter_shape(shape(weight)), phases)
    outputs = shape(filters)[0]
    if bias is not None:
        repeats = math.prod(stride)
        bias = maps.call(torch.repeat_interleave, bias, repeats, like=bias, sizes=(outputs,))
    batch, _, height, width = shape(source)
    height, width = height + sum(row_edges[:2]), width + sum(column_edges[:2])
    sides = (*column_edges[:2], *row_edges[:2])
    if any(sides):
        source = maps.emit("pad", (batch, inputs, height, width), source, sides)
    sizes = (batch, outputs, height - rows + 1, width - columns + 1)
    blocks = maps.emit("conv2d", sizes, source, filters, bias, 1, 0, 1, groups)
    crop = (*row_edges[2:], *column_edges[2:])
    if stride == (1, 1) and not any(crop):
        return Held(blocks, STANDARD[rank])
    return maps.result(STANDARD[rank], "map_pixel_shuffle", blocks, stride, crop)


def _phases(kernel: int, stride: int, padding: int, extra: int, dilation: int) -> tuple[int, ...]:
    """Along one axis: each phase's taps, the padding on either side, and then the crop on each."""
    span = (kernel - 1) * dilation + 1
    taps = math.ceil(span / stride)
    skipped = min(padding // stride, taps - 1)  # blocks that would be cropped away whole
    first = padding - skipped * stride
    beyond = first + span + extra - stride - 2 * padding  # past the input's size times the stride
    after = max(skipped + math.ceil(beyond / stride), 0)
    return taps, taps - 1 - skipped, after, first, (after - skipped) * stride - beyond


def _pixel_shuffle(maps: Maps, node: fx.Node) -> Held:
    source, side = _of_rank(maps, node, 4), given(node, upscale_factor=None)["upscale_factor"]
    return maps.result(STANDARD[4], "map_pixel_shuffle", source, (side, side), (0, 0, 0, 0))


def _pixel_unshuffle(maps: Maps, node: fx.Node) -> Held:
    source, side = _of_rank(maps, node, 4), given(node, downscale_factor=None)["downscale_factor"]
    channels, *sizes = maps.sizes(source)
    rows, columns = (maps.call(operator.floordiv, size, side) for size in sizes)
    split = Split(source, (channels, rows, side, columns, side), (0, 2, 4, 1, 3))
    return Held(maps.rearranged(split, (-1, rows, columns), shape(node)), STANDARD[4])


def _channel_shuffle(maps: Maps, node: fx.Node) -> Held:
    source, groups = _of_rank(maps, node, 3, 4), given(node, groups=None)["groups"]
    sizes = maps.sizes(source)
    split = Split(source, (groups, -1, *sizes[1:]), (1, 0, 2, 3))
    return Held(maps.rearranged(split, sizes, shape(source)), STANDARD[len(shape(node))])


def _pool1d(maps: Maps, node: fx.Node) -> Held:
    source, name = _of_rank(maps, node, 3), name_of_node(node).replace("1d", "2d")
    found = _in_2d(given(node, **POOL_ARGUMENTS[name[:3]]))
    return maps.result(STANDARD[3], name, source, *found.values())


def _adaptive_pool(maps: Maps, node: fx.Node) -> Held | None:
    name = name_of_node(node)
    rank = int(name[-2]) + 2
    size = given(node, output_size=None, return_indices=False)["output_size"]
    if len(shape(node.args[0])) != rank:
        raise Unsupported
    if pair(size) == (1, 1):
        kind = "amax" if "max" in name else "mean"
        return reduced(maps, maps.held(node.args[0]), kind, list(range(2, rank)), True)
    if name != "adaptive_avg_pool1d":
        return _on_standard_map(maps, node)
    (size,) = _in_2d({"size": size}).values()
    return maps.result(STANDARD[3], "adaptive_avg_pool2d", _of_rank(maps, node, 3), size)


def _pad(maps: Maps, node: fx.Node) -> Held | None:
    if len(shape(node)) != 3:
        return _on_standard_map(maps, node)
    sides, *rest = given(node, pad=None, mode="constant", value=None).values()
    if not all_ints(sides) or len(sides) != 2:
        raise Unsupported
    return maps.result(STANDARD[3], "pad", _of_rank(maps, node, 3), sides, *rest)


def _interpolate(maps: Maps, node: fx.Node) -> Held | None:
    if len(shape(node)) != 3:
        return _on_standard_map(maps, node)
    found = _in_2d(given(node, **INTERPOLATE_ARGUMENTS))
    found["mode"] = found["mode"].replace("linear", "bilinear")
    return maps.result(STANDARD[3], "interpolate", _of_rank(maps, node, 3), *found.values())


_ON_MAPS = ("conv2d", "max_pool2d", "avg_pool2d", "pad_same")
RULES: dict[str, Rule] = {
    **dict.fromkeys((*_ON_MAPS, "batch_norm", "group_norm", "instance_norm"), _on_standard_map),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), _conv_transpose),
    **dict.fromkeys(("max_pool1d", "avg_pool1d"), _pool1d),
    **{f"adaptive_{kind}_pool{n}d": _adaptive_pool for kind in ("avg", "max") for n in (1, 2)},
    "conv1d": _conv1d,
    "linear": _linear,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "channel_shuffle": _channel_shuffle,
    "pad": _pad,
    "interpolate": _interpolate,
}
