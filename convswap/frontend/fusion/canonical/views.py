"""Rules for views. Those that only rename axes write no node, and the others one on a map."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from convswap.frontend.capture.flow import operation_of
from convswap.frontend.capture.operations import expect
from convswap.frontend.fusion.canonical.maps import (
    STANDARD,
    Form,
    Held,
    Maps,
    Size,
    Split,
    Unsupported,
    given,
    image_axis,
    map_shape,
)
from convswap.frontend.fusion.patterns import name_of_node, shape, size_read
from convswap.ir.ops.base import all_ints
from convswap.ir.ops.moves import WHOLE, Bounds

_PERMUTATIONS = ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis")
_DIVISION_KEYWORDS = ("chunks", "split_size", "split_size_or_sections")


def deliver_results(maps: Maps, output: fx.Node) -> None:
    """Views that the model returns come from its region too, so that one call gives them."""
    for view in output.all_input_nodes:
        held = maps.forms.get(view)
        if isinstance(held, Held) and view in maps.flow.epoch and _is_delivered(view, held):
            with maps.working_on(view, before=output):
                tensor = maps.as_tensor(held)
                if name_of_node(view) == "contiguous":  # the map may be any tensor from torch
                    tensor = maps.view(tensor, shape(view), "contiguous")
                output.replace_input_with(view, tensor)


def _is_delivered(view: fx.Node, held: Held) -> bool:
    name = name_of_node(view)
    if name in ("view", "reshape"):
        return _listed(view, "shape", "size")[0] != -1  # which may be no batch at another size
    in_order = list(held.axes) == sorted(held.axes)
    return name == "contiguous" or (in_order and name in RULES and name not in _PERMUTATIONS)


def _listed(node: fx.Node, *names: str) -> list[Any]:
    """Arguments that may be given one by one, in a list, or by one of these names."""
    items = [*node.args[1:], *node.kwargs.values()]
    if not node.args or not set(node.kwargs) <= set(names):
        raise Unsupported
    return list(items[0]) if len(items) == 1 and isinstance(items[0], tuple | list) else items


def _permute(maps: Maps, node: fx.Node) -> Form:
    rank, name = len(shape(node)), name_of_node(node)
    order = list(range(rank))
    if name == "permute":
        order = _listed(node, "dims")
    elif name in ("movedim", "moveaxis"):
        dims = given(node, source=0, destination=0).values()
        source, destination = (image_axis(dim, rank) for dim in dims)
        order.insert(destination, order.pop(source))
    else:
        a, b = (image_axis(dim, rank) for dim in given(node, dim0=0, dim1=0).values())
        order[a], order[b] = b, a
    form, rest = maps.form(node.args[0]), [image_axis(dim, rank) for dim in order[1:]]
    if isinstance(form, Held):
        return Held(form.map, (0, *(form.axes[axis] for axis in rest)))
    return replace(form, order=tuple(form.order[axis - 1] for axis in rest))


def _same(maps: Maps, node: fx.Node) -> Form:
    given(node)
    return maps.form(node.args[0])


def _as_split(maps: Maps, form: Form) -> tuple[Split, list[Size]]:
    """The same tensor as a `Split`, and its own sizes after the batch."""
    if isinstance(form, Split):
        return form, form.permuted
    split = Split(form.map, maps.sizes(form.map), tuple(axis - 1 for axis in form.order[1:]))
    return split, split.permuted[: len(form.axes) - 1]


def _viewed(
    maps: Maps, node: fx.Node, split: Split, sizes: Sequence[Size], *batches: fx.Node
) -> Form:
    """`node`, which has each image of `split` viewed with `sizes`."""
    example = shape(node)
    if len(example) != len(sizes) + 1 or example[0] != shape(split.map)[0]:
        raise Unsupported
    split = replace(split, batches=(*split.batches, *batches))
    if len(example) <= 4:
        axes = STANDARD[len(example)]
        on_map = map_shape((None, *sizes), axes)[1:]
        return Held(maps.rearranged(split, on_map, map_shape(example, axes)), axes)
    source = split.map
    if list(split.order) != sorted(split.order):
        source = maps.rearranged(split, (-1, 1, 1), (example[0], math.prod(example[1:]), 1, 1))
    others = [size for size in sizes if size != -1]
    rest = maps.call(_quotient, maps.sizes(source), others)
    complete = tuple(rest if size == -1 else size for size in sizes)
    return Split(source, complete, tuple(range(len(sizes))), split.batches)


def _quotient(sizes: Sequence[int], divisors: Sequence[int]) -> int:
    return math.prod(sizes) // math.prod(divisors)


def _reshape(maps: Maps, node: fx.Node) -> Form:
    form, sizes = maps.form(node.args[0]), _listed(node, "shape", "size")
    if not sizes or not (sizes[0] == -1 or ((read := size_read(sizes[0])) and read[1] == 0)):
        raise Unsupported
    form = _viewed(maps, node, _as_split(maps, form)[0], sizes[1:], *{sizes[0]} - {-1})
    if isinstance(form, Split) and sizes[0] == -1:
        # It may be no batch at another size, which only a node of its own would notice.
        batch, *image = shape(node)
        return replace(form, map=maps.rearranged(form, (-1, 1, 1), (batch, math.prod(image), 1, 1)))
    return form


def _flatten(maps: Maps, node: fx.Node) -> Form:
    split, sizes = _as_split(maps, maps.form(node.args[0]))
    dims = given(node, start_dim=0, end_dim=-1).values()
    first, last = (image_axis(dim, len(sizes) + 1) for dim in dims)
    sizes[first - 1 : last] = [-1]
    return _viewed(maps, node, split, sizes)


def _unflatten(maps: Maps, node: fx.Node) -> Form:
    split, sizes = _as_split(maps, maps.form(node.args[0]))
    dim, parts = given(node, dim=0, sizes=()).values()
    axis = image_axis(dim, len(sizes) + 1)
    sizes[axis - 1 : axis] = parts
    return _viewed(maps, node, split, sizes)


def _squeeze(maps: Maps, node: fx.Node) -> Form:
    split, sizes = _as_split(maps, maps.form(node.args[0]))
    del sizes[image_axis(given(node, dim=None)["dim"], len(sizes) + 1) - 1]
    return _viewed(maps, node, split, sizes)


def _unsqueeze(maps: Maps, node: fx.Node) -> Form:
    form, axis = maps.form(node.args[0]), image_axis(given(node, dim=0)["dim"], len(shape(node)))
    if isinstance(form, Held) and len(form.axes) < 4:
        return _with_new_axis(form, axis)
    split, sizes = _as_split(maps, form)
    return _viewed(maps, node, split, [*sizes[: axis - 1], 1, *sizes[axis - 1 :]])


def _with_new_axis(held: Held, position: int) -> Held:
    before, after, unused = held.axes[:position], held.axes[position:], held.order[len(held.axes) :]
    if not unused:
        raise Unsupported
    in_order = next((axis for axis in unused if axis > before[-1]), unused[0])
    return Held(held.map, (*before, in_order, *after))


def sliced(maps: Maps, held: Held, bounds: dict[int, Any], example: Sequence[int]) -> Held:
    """`bounds` is by the tensor's axis, and `example` has the sizes of the part."""
    on_map = {held.axes[axis]: each for axis, each in bounds.items() if each != WHOLE}
    if not on_map:
        return held
    arguments = (on_map.get(axis, WHOLE) for axis in (1, 2, 3))
    part = maps.emit("map_slice", map_shape(example, held.axes), held.map, *arguments, shares=True)
    return Held(part, held.axes)


def _getitem(maps: Maps, node: fx.Node) -> Form:
    source: Any
    index: Any
    source, index = node.args
    if division := division_of(node):
        whole, axis, count, how = division
        held, call = maps.held(whole), source.args[0]
        size = maps.size(held.map, held.axes[axis])
        bounds = maps.call(part_bounds, size, operation_of(call) == "chunk", how, index, count)
        return sliced(maps, held, {axis: bounds}, shape(node))
    held, items = maps.held(source), list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or type(item) in (int, slice, type(...)) for item in items):
        raise Unsupported
    if ... not in items:
        items.append(...)
    at, named = items.index(...), sum(item is not None for item in items) - 1
    items[at : at + 1] = [slice(None)] * (len(held.axes) - named)
    if items[0] != slice(None):
        raise Unsupported
    picks = [item for item in items if item is not None]
    sizes = iter(size for size, item in zip(shape(node), _kept(items), strict=True) if item)
    example = [1 if type(item) is int else next(sizes) for item in picks]
    held = sliced(maps, held, dict(enumerate(map(_bounds, picks))), example)
    axes = (axis for axis, item in zip(held.axes, picks, strict=True) if type(item) is not int)
    held = Held(held.map, tuple(axes))
    for position in (position for position, item in enumerate(_kept(items)) if item is None):
        held = _with_new_axis(held, position)
    return held


def _kept(items: list[Any]) -> list[slice | None]:
    """The items of an index that give an axis of the result."""
    return [item for item in items if type(item) is not int]


def _bounds(item: int | slice) -> Bounds:
    if isinstance(item, int):
        return item, item + 1 or None, None
    return item.start, item.stop, item.step


def _narrow(maps: Maps, node: fx.Node) -> Form:
    held = maps.held(node.args[0])
    dim, start, length = given(node, dim=0, start=0, length=0).values()
    axis = image_axis(dim, len(held.axes))
    bounds = maps.call(_narrowed_bounds, maps.size(held.map, held.axes[axis]), start, length)
    return sliced(maps, held, {axis: bounds}, shape(node))


def _narrowed_bounds(size: int, start: int, length: int) -> Bounds:
    first = range(size)[start]
    expect(min(length, size - first), length)
    return first, first + length, None


def division_of(part: Any) -> tuple[fx.Node, int, int | None, Any] | None:
    """For a part of a `chunk` or `split`: the whole, the axis, the count if known, and `how`."""
    if not isinstance(part, fx.Node) or operation_of(part) != "getitem":
        return None
    parts: Any = part.args[0]
    call = parts.args[0] if operation_of(parts) == "expect_length" else None
    if call is None or operation_of(call) not in ("chunk", "split"):
        return None
    keyword = next((name for name in _DIVISION_KEYWORDS if name in call.kwargs), "how")
    how, dim = given(call, **{keyword: None}, dim=0).values()
    count = parts.args[1] if len(parts.args) == 2 else None
    return call.args[0], image_axis(dim, len(shape(part))), count, how


def part_bounds(size: int, counted: bool, how: Any, index: int, count: int | None) -> Bounds:
    """`how` is the number of parts if `counted`, and otherwise their size or sizes."""
    if all_ints(how):
        expect(size, sum(how))
        return sum(how[:index]), sum(how[: index + 1]), None
    length = math.ceil(size / how) if counted else how
    parts = math.ceil(size / length)
    expect(parts, count or max(parts, index + 1))
    return index * length, (index + 1) * length, None


RULES: dict[str, Callable[[Maps, fx.Node], Form]] = {
    **dict.fromkeys(_PERMUTATIONS, _permute),
    **dict.fromkeys(("contiguous", "detach"), _same),
    **dict.fromkeys(("view", "reshape"), _reshape),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "getitem": _getitem,
    "narrow": _narrow,
}
