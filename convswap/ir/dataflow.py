"""A region at one size, with a type for every value and conversions wherever types differ."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch
from torch import Tensor

from convswap.ir.activations import IDENTITY
from convswap.ir.ops.base import Operation
from convswap.ir.ops.conv import Conv
from convswap.ir.ops.elementwise import Convert
from convswap.ir.ops.moves import Gather
from convswap.ir.ops.pool import Pool
from convswap.ir.precision import QUAD, NarrowLayer, Quantization
from convswap.ir.region import Region
from convswap.ir.spec import Shape, shape_of
from convswap.ir.types import ImageShape, ValueType

# What a reader needs of a channels-last value: these bytes, or at least this element. None is for
# the input of a bfloat16 layer, to which anything wider is no use.
_Need = Quantization | torch.dtype | None


@dataclass(frozen=True)
class Dataflow:
    """Values keep the region's numbers, and conversions come after those."""

    region: Region
    batch: int
    operations: dict[int, Operation]  # in execution order
    outputs: tuple[int, ...]
    types: dict[int, ValueType]
    quantized: Mapping[int, NarrowLayer]
    dtype: torch.dtype  # of the model

    @classmethod
    def of(
        cls,
        region: Region,
        shapes: Sequence[Shape],
        quantized: Mapping[int, NarrowLayer] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Dataflow:
        """Types depend on no target, so that an int8 model rounds alike everywhere."""
        quantized = quantized or {}
        generated = {value: layer for value, layer in quantized.items() if not layer.planar}
        layouts = _Layouts(region, shapes, generated)
        types = _choose_elements(layouts, generated)
        for value in quantized.keys() - generated.keys():
            types[value] = replace(types[value], element=quantized[value].element)
        return cls(
            region, shapes[0][0], layouts.operations, layouts.outputs, types, quantized, dtype
        )

    def simulate(
        self,
        inputs: Sequence[Tensor],
        narrow: Callable[..., Tensor] | None = None,
        stored: Callable[[int, Tensor], Tensor] = lambda value, y: y,
    ) -> list[Tensor]:
        """The outputs in torch, exact unless the functions round.

        `narrow(value, *inputs)` computes each narrow layer, and `stored` sees each result.
        """
        values = dict(enumerate(inputs))
        last_reader = {i: value for value, each in self.operations.items() for i in each.inputs}
        for value, operation in self.operations.items():
            arguments = [values[i] for i in operation.inputs]
            compute = partial(narrow, value) if narrow and value in self.quantized else operation
            values[value] = stored(value, compute(*arguments))
            for i in set(operation.inputs) - set(self.outputs):
                if last_reader[i] == value:
                    del values[i]
        return [values[i] for i in self.outputs]

    def on_rounded(self, value: int, x: Tensor, *residual: Tensor) -> Tensor:
        """What a narrow layer computes."""
        layer, conv = self.quantized[value], self.operations[value]
        assert isinstance(conv, Conv)
        weight, bias = conv.weights()
        spec = conv.spec(shape_of(x), x.dtype, x.device.type)
        return spec.reference(layer.round_input(x), layer.round_weight(weight), bias, *residual)

    def as_stored(self, value: int, y: Tensor) -> Tensor:
        """`y`, rounded if the value is stored in half precision."""
        element = self.types[value].element
        return y.to(element).to(y.dtype) if element.itemsize == 2 else y

    @property
    def convs(self) -> dict[int, Conv]:
        """Those of the region that it runs: an export may leave some out."""
        return {
            value: conv for value, conv in self.region.convs.items() if value in self.operations
        }

    def input_shapes(self, value: int) -> list[ImageShape]:
        return [type_.shape for type_ in self.input_types(value)]

    def is_alias(self, value: int) -> bool:
        """Whether the value is only its inputs side by side, or an unbroken part of one."""
        operation, shapes = self.operations[value], self.input_shapes(value)
        starts = (operation.part_starts(shapes), operation.view_start(shapes[0]))
        return starts != (None, None)

    def last_reads(self) -> dict[int, int]:
        """The position of the last operation that needs each value; past the end for outputs."""
        last = dict.fromkeys(self.types, 0)
        for position, (value, operation) in enumerate(self.operations.items()):
            last.update(dict.fromkeys((*operation.inputs, value), position))
        return last | dict.fromkeys(self.outputs, len(self.operations))

    def live_bytes(self) -> dict[int, int]:
        """For each operation, the bytes of one image that are waiting just before it."""
        last, live, types = self.last_reads(), {}, self.types
        waiting = sum(types[value].image_bytes for value in range(self.region.input_count))
        for position, (value, operation) in enumerate(self.operations.items()):
            live[value] = waiting
            finished = {each for each in (*operation.inputs, value) if last[each] == position}
            waiting += types[value].image_bytes - sum(types[v].image_bytes for v in finished)
        return live

    def input_types(self, value: int) -> list[ValueType]:
        return [self.types[source] for source in self.operations[value].inputs]


class _Layouts:
    """Channels-last spreads from the int8 layers, through every operation that can take it."""

    def __init__(
        self, region: Region, shapes: Sequence[Shape], quantized: Mapping[int, NarrowLayer]
    ) -> None:
        self.shapes: dict[int, ImageShape] = {v: shape[1:] for v, shape in enumerate(shapes)}
        self.convs = region.convs
        self.operations: dict[int, Operation] = {}
        self.channels_last: set[int] = set()
        self._converted: dict[int, int] = {}
        operations, towards_int8 = region.at(shapes), set(quantized)
        for value, operation in reversed(operations.items()):
            towards_int8.update(operation.inputs if value in towards_int8 else ())
        for value, operation in operations.items():
            arrives = self._arrives_channels_last(operation)
            gather = self._as_gather(operation) if arrives and value in towards_int8 else None
            follows = arrives and self._follows_inputs(operation, value, value in towards_int8)
            if value in quantized or gather or follows:
                self.channels_last.add(value)
            step = gather or operation
            inputs = [self._in_layout(i, value in self.channels_last) for i in step.inputs]
            self.operations[value] = replace(step, inputs=tuple(inputs))
        self.outputs = tuple(self._in_layout(value, False) for value in region.outputs)
        self._drop_unread_gathers()

    def _arrives_channels_last(self, operation: Operation) -> bool:
        largest = max(self.shapes[i][1:] for i in operation.inputs)  # a gate is cheap to convert
        return any(
            i in self.channels_last and self.shapes[i][1:] == largest for i in operation.inputs
        )

    def _follows_inputs(self, operation: Operation, value: int, towards_int8: bool) -> bool:
        shapes = [self.shapes[i] for i in operation.inputs]
        # What must end up planar is converted before it grows.
        grows = math.prod(self.shapes[value][1:]) > max(math.prod(shape[1:]) for shape in shapes)
        return operation.takes_channels_last(shapes) and (towards_int8 or not grows)

    def _as_gather(self, operation: Operation) -> Gather | None:
        """For one that picks channels, unless they can stay where they are.

        It reads past earlier gathers, so a concatenation, a shuffle and a slice are one copy.
        """
        shapes = [self.shapes[i] for i in operation.inputs]
        earlier = {
            i: each for i in operation.inputs if isinstance(each := self.operations.get(i), Gather)
        }
        stays = operation.takes_channels_last(shapes) and not (earlier and len(shapes) == 1)
        if stays or (sources := operation.channel_sources(shapes)) is None:
            return None
        near = [(operation.inputs[position], channel) for position, channel in sources]
        far = [earlier[i].origin(channel) if i in earlier else (i, channel) for i, channel in near]
        return Gather.of(far) or Gather.of(near)

    def _drop_unread_gathers(self) -> None:
        read = set(self.outputs)
        for value, operation in reversed([*self.operations.items()]):
            if isinstance(operation, Gather) and value not in read:
                del self.operations[value]
            else:
                read.update(operation.inputs)

    def _in_layout(self, value: int, channels_last: bool) -> int:
        if (value in self.channels_last) == channels_last:
            return value
        if value not in self._converted:
            converted = self._converted[value] = len(self.shapes)
            self.shapes[converted] = self.shapes[value]
            self.operations[converted] = Convert((value,))
            if channels_last:
                self.channels_last.add(converted)
        return self._converted[value]


def _choose_elements(
    layouts: _Layouts, quantized: Mapping[int, NarrowLayer]
) -> dict[int, ValueType]:
    """From the last value to the first, the narrowest element that suits all its readers."""
    types = {value: ValueType(shape) for value, shape in layouts.shapes.items()}
    needs: dict[int, list[_Need]] = defaultdict(list)
    slots: dict[int, ValueType] = {}  # the place that a part could take in its concatenation
    read_by_vector: set[int] = set()
    wide = {value for value, layer in quantized.items() if layer.wide_maps}
    for value, operation in layouts.operations.items():
        if value not in quantized and not wide.isdisjoint(operation.inputs):
            wide.add(value)
    for value, operation in reversed(layouts.operations.items()):
        shapes = [layouts.shapes[i] for i in operation.inputs]
        if value in layouts.channels_last:
            converts = isinstance(operation, Convert)
            own = _narrowest(layouts.shapes[value], needs[value], converts or value in wide)
            few = own.element != torch.float32 and own.shape[0] <= QUAD
            if (slot := slots.get(value)) and replace(own, pitch=slot.pitch) == slot:
                own = replace(own, pitch=slot.pitch)
            elif converts and few and value not in read_by_vector:
                # An image's three colours, which narrow layers take a word at a time.
                own = replace(own, pitch=QUAD)
            types[value] = own
            starts = operation.part_starts(shapes) or ()
            for part, start, shape in zip(operation.inputs, starts, shapes, strict=False):
                slots[part] = types[value].channels(start, shape[0])[0]
        if value in quantized:
            wanted: Sequence[_Need] = [quantized[value].input, torch.bfloat16]
        elif _drops_low_values(operation, layouts) and types[value].quantization:
            wanted = [torch.bfloat16]
        else:
            wanted = _passed_on(operation, types[value], shapes)
        if value not in quantized or layouts.convs[value].groups > 1:
            read_by_vector.update(operation.inputs)
        for source, need in zip(operation.inputs, wanted, strict=False):
            needs[source].append(need)
    return types


def _drops_low_values(operation: Operation, layouts: _Layouts) -> bool:
    """A max-pool's input may lie below its result's range, which would count as clipping."""
    if not isinstance(operation, Pool):
        return False
    activation = getattr(layouts.operations.get(operation.inputs[0]), "activation", IDENTITY)
    return activation.limits is None or activation.limits[0] < 0


def _passed_on(
    operation: Operation, result: ValueType, shapes: Sequence[ImageShape]
) -> Sequence[_Need]:
    if result.quantization and (same := operation.input_quantizations(result.quantization, shapes)):
        return same
    # A mean over the map averages rounding errors away.
    pooled = result.channels_last and result.pixels == 1
    wide = result.element == torch.float32 and not pooled
    return [torch.float32 if wide else torch.bfloat16] * len(shapes)


def _narrowest(shape: ImageShape, needs: Sequence[_Need], wide: bool) -> ValueType:
    """Bytes if all readers round alike. Otherwise bfloat16, which has no range to exceed."""
    alike = [need for need in needs if isinstance(need, Quantization) and need == needs[0]]
    if needs and len(alike) == len(needs):
        return ValueType.by_pixel(shape, torch.uint8, reduce(Quantization.shared_with, alike))
    only_operand = bool(needs) and all(need is None for need in needs)
    exact = not only_operand and (wide or torch.float32 in needs or shape[1:] == (1, 1))
    return ValueType.by_pixel(shape, torch.float32 if exact else torch.bfloat16)
