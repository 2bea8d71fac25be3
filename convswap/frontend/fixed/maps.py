"""Keeps track of where each element of a tensor lies, and writes the nodes that work on maps."""

from __future__ import annotations

import bisect
import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convswap.frontend.capture.operations import IN_REGION
from convswap.frontend.capture.trace import Ref, TracedNode, TracedTensor, map_argument
from convswap.frontend.fusion.canonical.maps import Unsupported
from convswap.ir.ops.moves import dense_steps
from convswap.ir.ops.selection import Move

_MOST_PARTS = 32  # of a concatenation; more runs of channels are one move
_MOST_ELEMENTS = 2**27  # of one image's tensor, which is numbered element by element


class Obstacles(Exception):
    """Its arguments are sentences, one for each thing that cannot be put in the region."""


@dataclass(frozen=True)
class Map:
    ref: Ref
    shape: tuple[int, ...]  # of one image

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Constant:
    ref: Ref
    value: Any  # as it is now, for its shape


@dataclass
class Value:
    """A tensor of one image. `index` has its shape, and numbers the elements of `maps` end to end.

    An index of `-1 - n` stands for element `n` of the `constants`. Every map is float32, and holds
    whole numbers where the tensor's dtype is an integer or bool.
    """

    maps: tuple[Map, ...]
    index: Tensor
    constants: tuple[Constant, ...] = ()
    batch_axis: int = 0
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, map_: Map, shape: Sequence[int]) -> Value:
        """With the map's elements in order."""
        return cls((map_,), numbers(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.index.shape)

    @property
    def fills_map(self) -> bool:
        """Whether it is all of one map, in any order."""
        if len(self.maps) > 1 or self.constants or self.index.numel() != self.maps[0].size:
            return False
        return bool(torch.bincount(self.index.flatten(), minlength=self.maps[0].size).all())

    def known_as(self, batch_axis: int, dtype: torch.dtype) -> Value:
        return replace(self, batch_axis=batch_axis, dtype=dtype)

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Value:
        return replace(self, index=view(self.index))

    def axes(self, dims: Any) -> list[int]:
        """`dims` counted from the front. None of them may hold the batch."""
        found = sorted(dim % len(self.shape) for dim in ([dims] if type(dims) is int else dims))
        if self.batch_axis in found or not found:
            raise Unsupported("works across the images of a batch")
        return found


def numbers(shape: Sequence[int]) -> Tensor:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise Unsupported(f"has a tensor of more than {_MOST_ELEMENTS:,} elements for each image")
    return torch.arange(math.prod(shape), dtype=torch.int32, device="cpu").view(tuple(shape))


class Writer:
    def __init__(self) -> None:
        self.nodes: list[TracedNode] = []
        self.scores: dict[tuple[Map, ...], Any] = {}  # see `products.Scores`
        self.placeholders: dict[str, Ref] = {}
        self._returned: set[Map] = set()  # and the inputs, which no result may be
        self._takes_wide_integers = False
        self._placed: dict[Any, tuple[Tensor, Map]] = {}

    def working_on(self, traced: TracedNode, name: str, result: Any, before_product: bool) -> None:
        """The node that rules are now asked about, and what it gave for one image."""
        self.traced, self.name, self.result = traced, name, result
        self.before_product = before_product  # whether one reads it, with no layer in between

    # Nodes

    def add(self, op: str, target: str, *args: Any, like: Any = None, **rest: Any) -> Ref:
        """`like` is a tensor, or the shape of a map."""
        if isinstance(like, Tensor):
            rest["tensor"] = TracedTensor(tuple(like.shape), like.dtype)
        elif like is not None:
            rest["tensor"] = TracedTensor((1, *like), torch.float32)
        rest["kwargs"] = _refs(rest.get("kwargs", {}))
        self.nodes.append(TracedNode(op, target, _refs(args), **rest))
        return Ref(len(self.nodes) - 1)

    def emit(self, name: str, shape: Sequence[int], *args: Any, **rest: Any) -> Map:
        """A node for the operator of that name, which only a region can run."""
        target = f"{IN_REGION}{name}"
        return Map(self.add("call_function", target, *args, like=shape, **rest), tuple(shape))

    def literal(self, value: Tensor) -> Constant:
        return self.computed(partial(_literal, value))

    def computed(self, function: Callable[..., Tensor], *args: Any) -> Constant:
        """A function of constants."""
        value = function(*map_argument(lambda a: a.value if type(a) is Constant else a, args))
        ref = self.add("call_function", "convswap.call", function, *args, like=value)
        return Constant(ref, value)

    def constant(self, traced: TracedNode, value: Any, args: Any, kwargs: Any) -> Constant:
        """One of the model's own nodes, which follows from its weights."""
        tensor = None
        if isinstance(value, Tensor):
            tensor = replace(traced.tensor or TracedTensor((), value.dtype), shape=(*value.shape,))
        ref = self.add(traced.op, traced.target, *args, kwargs=kwargs, tensor=tensor)
        return Constant(ref, value)

    # The edges

    def input(self, traced: TracedNode, example: Tensor) -> Value:
        if example.is_complex() or (example.is_floating_point() and example.dtype != torch.float32):
            raise Unsupported(f"is {example.dtype}")
        ref, shape = self.add("placeholder", traced.target, like=example), as_map(example.shape[1:])
        self.placeholders[traced.target] = ref
        if example.dtype != torch.float32:
            ref = self.add("call_method", "float", ref, like=example.float())
        if example.dim() != 4:
            ref = self.add("call_method", "reshape", ref, -1, *shape, like=shape)
        self._any_map = Map(ref, shape)
        self._returned.add(self._any_map)
        # float32 does not hold every large integer, so these may only be converted to it.
        self._takes_wide_integers |= _is_wide_integer(example.dtype)
        return Value.of(self._any_map, example.shape).known_as(0, example.dtype)

    def deliver(self, value: Any) -> Ref:
        """The tensor, in memory of its own."""
        if not isinstance(value, Value) or value.batch_axis or value.shape[0] != 1:
            raise Unsupported("is not a tensor that starts with the batch")
        self.require_exact(value)
        sizes = value.shape[1:]
        map_ = self.in_order(value, as_map(sizes))
        own = self.nodes[map_.ref.index].op != "call_method" and map_ not in self._returned
        self._returned.add(map_)
        ref = map_.ref if own else self.emit("clone", map_.shape, map_).ref
        tensor = torch.empty(value.shape, dtype=torch.float32, device="meta")
        if len(sizes) != 3:
            ref = self.add("call_method", "reshape", ref, -1, *sizes, like=tensor)
        if value.dtype != torch.float32:
            ref = self.add("call_method", "to", ref, value.dtype, like=tensor.to(value.dtype))
        return ref

    def view(self, traced: TracedNode, like: Any, *args: Any) -> Ref:
        """One of the model's own, which runs in torch."""
        tensor = traced.tensor and TracedTensor(tuple(like.shape), like.dtype, shares=True)
        return self.add(traced.op, traced.target, *args, kwargs=traced.kwargs, tensor=tensor)

    def stand_in(self, like: Any) -> Any:
        """For a result that could not be computed, so that later obstacles are found too."""
        if not isinstance(like, Tensor):
            return like and tuple(map(self.stand_in, like))
        return Value.of(self.emit("unknown", (like.numel(), 1, 1)), like.shape)

    def require_exact(self, value: Value) -> None:
        if self._takes_wide_integers and _is_wide_integer(value.dtype):
            raise Unsupported("may hold integers that float32 cannot")

    # Placing values

    def value_of(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, Constant):
            operand = self.literal(torch.tensor(operand, dtype=torch.float32, device="cpu"))
        return Value((), -1 - numbers(operand.value.shape), (operand,), -1)

    def join(self, parts: Sequence[Value]) -> tuple[Value, list[Tensor]]:
        """A value with all their maps and constants, and each one's index into those."""
        if len(parts) == 1:
            return parts[0], [parts[0].index]
        maps = tuple(dict.fromkeys(each for part in parts for each in part.maps))
        starts, indices, skipped = dict(zip(maps, _starts(maps), strict=False)), [], 0
        for part in parts:
            index = part.index.where(part.index >= 0, part.index - skipped)
            for own, start in zip(part.maps, _starts(part.maps), strict=False):
                inside = (part.index >= start) & (part.index < start + own.size)
                index = index.where(~inside, part.index + (starts[own] - start))
            indices.append(index)
            skipped += sum(each.value.numel() for each in part.constants)
        return Value(maps, indices[0], tuple(c for part in parts for c in part.constants)), indices

    def place(self, value: Value, index: Tensor) -> Map:
        """A map with these elements of `value`, in the three axes of `index`."""
        index = index.contiguous()
        digest = zlib.crc32(index.numpy().data)
        key = (value.maps, tuple(c.ref for c in value.constants), index.shape, digest)
        if key not in self._placed or not torch.equal(self._placed[key][0], index):
            map_ = self._as_channels(value, index) or self._moved(value, index, digest)
            self._placed[key] = index, map_
        return self._placed[key][1]

    def reshaped(self, map_: Map, shape: Sequence[int]) -> Map:
        if map_.shape == tuple(shape):
            return map_
        return self.emit("map_rearrange", shape, map_, (), tuple(shape))

    def _as_channels(self, value: Value, index: Tensor) -> Map | None:
        """If it is a few runs of whole channels, slices and a concatenation, which copy little."""
        flat, plane = index.flatten(), index[0].numel()
        if flat.min() < 0:
            return None
        starts = _starts(value.maps)
        ends = (flat.diff() != 1) | torch.isin(flat[1:], flat.new_tensor(starts))
        if int(ends.sum()) >= _MOST_PARTS:
            return None
        cuts = [0, *(ends.nonzero().flatten() + 1).tolist(), len(flat)]
        runs = []
        for first, end in itertools.pairwise(cuts):
            number = bisect.bisect(starts, int(flat[first])) - 1
            skip = int(flat[first]) - starts[number]
            if skip % plane or (end - first) % plane or value.maps[number].size % plane:
                return None
            runs.append((value.maps[number], skip // plane, (end - first) // plane))
        parts = []
        for source, first, count in runs:
            part = self.reshaped(source, (source.size // plane, *index.shape[1:]))
            if count < part.shape[0]:
                channels = (first, first + count, None)
                part = self.emit("map_slice", (count, *part.shape[1:]), part, channels)
            parts.append(part)
        return parts[0] if len(parts) == 1 else self.emit("cat", index.shape, parts, 1)

    def _moved(self, value: Value, index: Tensor, digest: int) -> Map:
        maps = value.maps or (self._any_map,)  # a constant still needs to know the batch
        source, size = maps[0], _starts(maps)[-1]
        if len(maps) > 1:
            flat = [self.reshaped(each, (each.size, 1, 1)) for each in maps]
            source = self.emit("cat", (size, 1, 1), flat, 1)
        constant = self.computed(_end_to_end, *value.constants) if value.constants else None
        build = partial(Move, index=index, source_size=size, digest=digest)
        return self.emit("map_operation", index.shape, build, source, kwargs={"constant": constant})

    def in_order(self, value: Value, shape: Sequence[int]) -> Map:
        return self.place(value, value.index.reshape(tuple(shape)))

    def settle(self, value: Value) -> Map:
        """The one map that `value` fills. It is first copied into one if need be."""
        if not value.fills_map:
            # The axis with the longest steps is outermost, so the copy keeps its source's order.
            long = [axis for axis, size in enumerate(value.shape) if size > 1]
            long.sort(key=lambda axis: -_step(value.index, axis))
            order = [axis for axis in range(len(value.shape)) if axis not in long] + long
            sizes = [value.shape[axis] for axis in long]
            shape = (math.prod(sizes[:-2]), *sizes[-2:]) if len(sizes) > 2 else as_map(sizes)
            self.relocate(value, order, shape)
        return value.maps[0]

    def relocate(self, value: Value, order: Sequence[int], shape: Sequence[int]) -> Map:
        """Put `value` in a map of this shape, with its axes in this order, for later readers."""
        arranged = value.index.permute(*order)
        map_ = self.place(value, arranged.reshape(tuple(shape)))
        value.maps, value.constants = (map_,), ()
        value.index = numbers(arranged.shape).movedim(tuple(range(len(order))), tuple(order))
        return map_

    def features_first(self, value: Value, axis: int) -> Map:
        """A map that `value` fills, with this axis as its channels and the others as pixels."""
        order, count = [axis, *(a for a in range(len(value.shape)) if a != axis)], value.shape[axis]
        size = value.index.numel()
        alike = (each.shape for each in value.maps if (each.shape[0], each.size) == (count, size))
        return self.relocate(value, order, next(alike, (count, 1, size // count)))

    def along(self, value: Value, axes: Sequence[int]) -> tuple[Map, int]:
        """A map that `value` fills, and the axis of it that is these axes together."""
        length = math.prod(value.shape[axis] for axis in axes)
        map_ = self.settle(value)
        last = tuple(range(-len(axes), 0))
        lines = value.index.movedim(tuple(axes), last).reshape(-1, length)
        step = _step(lines, 1) if length > 1 else 1
        if step and (lines.diff() == step).all() and not (lines[:, 0] // step % length).any():
            for axis, own in enumerate(dense_steps(map_.shape)):
                if (map_.shape[axis], own) == (length, step):
                    return map_, axis + 1
            if map_.size % (length * step) == 0:
                return self.reshaped(map_, (map_.size // (length * step), length, step)), 2
        order = [*axes, *(axis for axis in range(len(value.shape)) if axis not in axes)]
        return self.relocate(value, order, (length, 1, map_.size // length)), 1


def as_map(sizes: Sequence[int]) -> tuple[int, ...]:
    """The shape of a map for an image of these sizes. Unless there are three, it has one row."""
    return tuple(sizes) if len(sizes) == 3 else (math.prod(sizes[:1]), 1, math.prod(sizes[1:]))


def _is_wide_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype.itemsize > 2


def _literal(value: Tensor) -> Tensor:
    return value


def _end_to_end(*constants: Tensor) -> Tensor:
    return torch.cat([each.flatten().float() for each in constants])


def _starts(maps: Sequence[Map]) -> list[int]:
    return [0, *itertools.accumulate(each.size for each in maps)]


def _step(index: Tensor, axis: int) -> int:
    """Between the last two elements along `axis`, as a constant is more often the first."""
    line = index.movedim(axis, -1)[(-1,) * (index.dim() - 1)]
    return abs(int(line[-1] - line[-2]))


def _refs(arguments: Any) -> Any:
    return map_argument(lambda a: a.ref if isinstance(a, Map | Constant) else a, arguments)
