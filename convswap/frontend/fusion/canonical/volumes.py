"""Rules for 5-D tensors, whose planes lie one below the other in a map."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from convswap.backends.cpu.codegen.memory import round_up
from convswap.frontend.capture.operations import expect
from convswap.frontend.fusion.canonical.maps import (
    STANDARD,
    Held,
    Maps,
    Split,
    Unsupported,
    Volume,
    given,
    stacked,
)
from convswap.frontend.fusion.patterns import is_functional, name_of_node, shape
from convswap.ir.activations import ACTIVATION_NAMES
from convswap.ir.ops.base import all_ints
from convswap.ir.ops.conv import CONV_ARGUMENTS
from convswap.ir.ops.elementwise import ARITHMETIC
from convswap.ir.ops.planes import windows
from convswap.ir.ops.pool import POOL_ARGUMENTS

_ONE_VOXEL = (1, 1, 1)


def reads_volume(node: fx.Node) -> bool:
    return any(len(shape(source)) == 5 for source in node.all_input_nodes)


def _volume(maps: Maps, argument: Any) -> Volume:
    if len(shape(argument)) != 5:
        raise Unsupported("its input is not a batch")
    if isinstance(known := maps.forms.get(argument), Volume):
        return known
    split = maps.form(argument)
    assert isinstance(split, Split)
    channels, *sides = sizes = tuple(split.permuted)
    if type(channels) is not int:
        raise Unsupported("its number of channels depends on the input")
    return Volume(maps.rearranged(split, (channels, -1, sides[2]), stacked(shape(argument))), sizes)


def _dense(maps: Maps, argument: Any) -> Volume:
    return maps.without_gaps(_volume(maps, argument), shape(argument))


def _again(maps: Maps, node: fx.Node, like: Volume, *args: Any) -> Volume:
    result = maps.emit(name_of_node(node), shape(like.map), *args)
    result.kwargs = node.kwargs
    return Volume(result, like.sizes, like.pitch)


def _triple(setting: Any) -> tuple[int, ...]:
    items = list(setting) if isinstance(setting, tuple | list) else [setting]
    if not all_ints(items):
        raise Unsupported("its stride or padding is not a fixed number")
    return tuple(items * 3 if len(items) == 1 else items)


def _conv3d(maps: Maps, node: fx.Node) -> Volume:
    source = _volume(maps, node.args[0])
    weight, bias, stride, padding, dilation, groups = given(node, **CONV_ARGUMENTS).values()
    (outputs, inputs, *kernel), stride, dilation = shape(weight), _triple(stride), _triple(dilation)
    if isinstance(padding, str):
        reaches = [(taps - 1) * apart for taps, apart in zip(kernel, dilation, strict=True)]
        padding = 0 if padding != "same" else [None if n % 2 else n // 2 for n in reaches]
    window = list(zip(kernel, stride, _triple(padding), dilation, strict=True))
    filters = maps.filters(weight, (outputs, inputs * kernel[0], *kernel[1:]))
    sides = [maps.call(windows, n, *each) for n, each in zip(source.sizes[1:], window, strict=True)]
    (batch, channels, _, height, width), (*_, depth, _, columns) = shape(node.args[0]), shape(node)
    planes, rows, pitch = source.map, shape(source.map)[2], source.pitch
    if any(each[:3] != (1, 1, 0) for each in window):
        rows, old = depth * _pitch(height, *window[1]), source.sizes[2] if pitch is None else pitch
        new = maps.call(_pitch, source.sizes[2], *window[1])
        example = (batch, channels * kernel[0], rows, width)
        planes = maps.emit("map_restack", example, planes, *source.sizes[1:3], old, new, *window[0])
        pitch = maps.call(operator.floordiv, new, stride[1])
    example = (batch, outputs, windows(rows, *window[1]), columns)
    _, *geometry = zip(*window[1:], strict=True)
    result = maps.emit("conv2d", example, planes, filters, bias, *geometry, groups)
    return Volume(result, (outputs, *sides), pitch)


def _pitch(height: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    """Neighbouring planes share the zeros between them, but no row of the result."""
    rows = windows(height, taps, stride, padding, dilation)
    return round_up(max(height + padding, rows * stride), stride)


def _elementwise(maps: Maps, node: fx.Node) -> Volume:
    tensors = [each for each in node.args if maps.is_data(each)]
    if any(shape(each) for each in node.args if each not in tensors):
        raise Unsupported
    if len(tensors) == 1:
        like = _volume(maps, tensors[0])
        args = (like.map if each in tensors else each for each in node.args)
        return _again(maps, node, like, *args)
    volumes = [_dense(maps, each) for each in tensors]
    whole = [v for v, each in zip(volumes, tensors, strict=True) if shape(each) == shape(node)]
    if not whole or len(node.args) != 2:
        raise Unsupported
    if any(shape(each)[2:] not in (shape(node)[2:], _ONE_VOXEL) for each in tensors):
        raise Unsupported
    # Maps of one size can hold volumes of different depths.
    for volume, each in zip(volumes, tensors, strict=True):
        fills = shape(each)[2:] == shape(node)[2:]
        maps.call(expect, volume.sizes[1:], whole[0].sizes[1:] if fills else _ONE_VOXEL)
    return _again(maps, node, whole[0], *(volume.map for volume in volumes))


def _norm(maps: Maps, node: fx.Node) -> Volume:
    if not is_functional(node):
        raise Unsupported
    per_value = name_of_node(node) == "batch_norm"  # operators take it only with running statistics
    source = (_volume if per_value else _dense)(maps, node.args[0])
    return _again(maps, node, source, source.map, *node.args[1:])


def _cat(maps: Maps, node: fx.Node) -> Volume:
    if given(node, dim=0)["dim"] not in (1, -4):
        raise Unsupported
    parts = [_dense(maps, each) for each in node.args[0]]  # type: ignore[union-attr]
    for part in parts[1:]:
        maps.call(expect, part.sizes[1:], parts[0].sizes[1:])
    result = maps.emit("cat", stacked(shape(node)), [part.map for part in parts], 1)
    return Volume(result, (shape(node)[1], *parts[0].sizes[1:]))


def _pool(maps: Maps, node: fx.Node) -> Volume:
    """Within each plane, and then across the planes."""
    source, name = _dense(maps, node.args[0]), name_of_node(node).replace("3d", "2d")
    found = given(node, **POOL_ARGUMENTS[name[:3]], divisor_override=None)
    kernel, stride, padding, *edges, divisor = found.values()
    if divisor is not None:
        raise Unsupported
    kernel, stride, padding = _triple(kernel), _triple(stride or kernel), _triple(padding)
    batch, channels, depth, *plane = shape(node.args[0])
    new_depth, *new_plane = shape(node)[2:]

    def viewed(map_: fx.Node, sizes: tuple[Any, ...], *example: int) -> fx.Node:
        return maps.rearranged(Split(map_), sizes, (batch, *example))

    planes = viewed(source.map, (-1, *source.sizes[2:]), channels * depth, *plane)
    example = (batch, channels * depth, *new_plane)
    planes = maps.emit(name, example, planes, kernel[1:], stride[1:], padding[1:], *edges)
    _, height, width = maps.sizes(planes)
    lines = viewed(planes, (channels, source.sizes[1], -1), channels, depth, math.prod(new_plane))
    example = (batch, channels, new_depth, math.prod(new_plane))
    lines = maps.emit(name, example, lines, (kernel[0], 1), (stride[0], 1), (padding[0], 0), *edges)
    result = viewed(lines, (channels, -1, width), *stacked(shape(node))[1:])
    return Volume(result, (channels, maps.size(lines, 2), height, width))


def _mean(maps: Maps, node: fx.Node) -> Held | Volume:
    if name_of_node(node) == "mean":
        dims = given(node, dim=(), keepdim=False)["dim"]
        whole = all_ints(dims) and {dim % 5 for dim in dims} == {2, 3, 4}
    else:
        whole = _triple(given(node, output_size=None)["output_size"]) == _ONE_VOXEL
    if not whole:
        raise Unsupported
    source = _dense(maps, node.args[0])
    mean = maps.emit("map_reduce", (*shape(node)[:2], 1, 1), source.map, "mean", (2, 3))
    return Held(mean, STANDARD[2]) if len(shape(node)) == 2 else Volume(mean, shape(node)[1:])


RULES: dict[str, Callable[[Maps, fx.Node], Held | Volume]] = {
    **dict.fromkeys((*ACTIVATION_NAMES, *ARITHMETIC, "neg"), _elementwise),
    **dict.fromkeys(("batch_norm", "group_norm", "instance_norm"), _norm),
    **dict.fromkeys(("max_pool3d", "avg_pool3d"), _pool),
    **dict.fromkeys(("mean", "adaptive_avg_pool3d"), _mean),
    "conv3d": _conv3d,
    "cat": _cat,
}
