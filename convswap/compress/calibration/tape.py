"""One forward pass as a list of tensor operations, which can be played back and paused anywhere.

Recording watches the model run, so unlike symbolic tracing it accepts any Python in `forward`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from convswap.compress.calibration.layer_calls import LAYER_CALLS, LayerCall

aten = torch.ops.aten
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Slot:
    """A tensor that the pass is given or computes. Any other tensor on a tape is a constant."""

    index: int


@dataclass
class AtenCall:
    """One recorded call of a torch operator, with slots in place of the computed tensors."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Slot | None]
    expired: list[Slot] = field(default_factory=list)  # no later call reads these

    @property
    def is_conv(self) -> bool:
        return self.operator is aten.convolution.default and not self.args[6]

    def operands(self) -> list[Any]:
        return tree_leaves((self.args, self.kwargs))


@dataclass(frozen=True)
class FunctionCall:
    """A convolution or linear layer as the model called it, before torch took it apart."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Slot
    end: int  # the position after its last call

    @property
    def weight(self) -> Any:
        return self.args[1] if len(self.args) > 1 else self.kwargs["weight"]


# Sees a layer's call. It gives the layer's result, or None to let the recorded calls compute it.
Handler = Callable[[LayerCall], Tensor | None]


class Tape:
    """The calls of `run()`, which calls `model` on `inputs` and returns the output tensors.

    A linear layer with `filters`, by the id of its weight, is recorded as a convolution with those.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[Tensor],
        run: Callable[[], list[Tensor]],
        filters: Mapping[int, Tensor] | None = None,
    ) -> None:
        recorder = _AtenRecorder()
        layers = _LayerRecorder(recorder, filters or {})
        self.inputs = [recorder.new_slot(tensor) for tensor in inputs]
        self.norms: dict[Slot, nn.Module] = {}  # by the slot that each one normalises

        def note_norm(module: nn.Module, args: tuple[Any, ...]) -> None:
            if args and isinstance(args[0], Tensor) and args[0] in recorder.slots:
                self.norms[recorder.slots[args[0]]] = module

        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(getattr(module, "running_mean", None), Tensor):
                    hooks.enter_context(module.register_forward_pre_hook(note_norm))
            with layers, recorder:
                outputs = run()
        self.outputs = [recorder.slots[output] for output in outputs if output in recorder.slots]
        self.calls = recorder.calls
        self.layer_calls = layers.calls  # by the position at which each begins
        self.shapes = recorder.shapes
        self.reusable = recorder.reusable  # whether other inputs of this shape take these calls
        self.readers: dict[Slot, list[int]] = defaultdict(list)
        self.constant_readers: dict[int, list[int]] = defaultdict(list)  # by the tensor's id
        self.births = dict.fromkeys(self.inputs, -1)
        for position, call in enumerate(self.calls):
            for operand in call.operands():
                if isinstance(operand, Slot):
                    self.readers[operand].append(position)
                elif isinstance(operand, Tensor):
                    self.constant_readers[id(operand)].append(position)
            self.births.update({slot: position for slot in call.results if slot})
        for slot in self.outputs:
            self.readers[slot].append(len(self.calls))
        for slot, birth in self.births.items():
            last = max([birth, 0, *self.readers[slot]])
            if last < len(self.calls):
                self.calls[last].expired.append(slot)
        self._bytes_at_convs = dict(self._live_bytes())

    def convolutions(self, weight: Tensor) -> list[int]:
        """Positions of the convolutions with this weight."""
        return [
            position
            for position in self.constant_readers[id(weight)]
            if self.calls[position].is_conv and self.calls[position].args[1] is weight
        ]

    def output_pixels(self, weight: Tensor) -> list[int]:
        """For each convolution with this weight, the pixels in one image of its result."""
        results = (self.calls[position].results[0] for position in self.convolutions(weight))
        return [self.shapes[slot][2:].numel() for slot in results if slot]

    def only_reader(self, slot: Slot | None) -> AtenCall | None:
        readers = self.readers[slot] if slot else []
        return self.calls[readers[0]] if len(readers) == 1 and slot not in self.outputs else None

    def multiply_adds(self, call: AtenCall) -> int:
        """Of a convolution. Other calls count for nothing."""
        if not call.is_conv or not call.results[0]:
            return 0
        weight = call.args[1]
        shape = self.shapes[weight] if isinstance(weight, Slot) else weight.shape
        return self.shapes[call.results[0]].numel() * shape[1:].numel()

    def paused_bytes(self, start: int) -> int:
        """The most memory that a playback holds when paused at any convolution from `start` on."""
        return max((size for at, size in self._bytes_at_convs.items() if at >= start), default=0)

    def _live_bytes(self) -> Iterator[tuple[int, int]]:
        live = sum(4 * self.shapes[slot].numel() for slot in self.inputs)
        for position, call in enumerate(self.calls):
            if call.is_conv:
                yield position, live
            live += sum(4 * self.shapes[slot].numel() for slot in call.results if slot)
            live -= sum(4 * self.shapes[slot].numel() for slot in call.expired)


class Playback:
    """A pass in progress. `replaced` maps the ids of constants to tensors to use in their place."""

    def __init__(
        self,
        tape: Tape,
        values: Mapping[Slot, Tensor],
        replaced: Mapping[int, Tensor],
        position: int = 0,
    ) -> None:
        self.tape, self.replaced, self.position = tape, replaced, position
        self.handlers: Mapping[int, Handler] = {}  # by the id of the layer's recorded weight
        # Calls may work in place.
        self.values = {slot: tensor.clone() for slot, tensor in values.items()}

    def fork(self) -> Playback:
        return type(self)(self.tape, self.values, self.replaced, self.position)

    def advance(self, stop: int) -> None:
        """Run every call before `stop`."""
        while self.position < stop:
            self.run_next()

    def finish(self) -> list[Tensor]:
        """Run the remaining calls, and give the outputs."""
        self.advance(len(self.tape.calls))
        return [self.values[slot] for slot in self.tape.outputs]

    def run_next(self, finish: Callable[[Any], Any] = lambda result: result) -> Any:
        """Run one call, and go on with what `finish` makes of its result."""
        if self.handlers and (handled := self._handle()) is not None:
            return handled
        call = self.tape.calls[self.position]
        kwargs = {name: self.resolve(value) for name, value in call.kwargs.items()}
        result = finish(self.compute(call.operator, self.resolve(call.args), kwargs))
        for slot, tensor in zip(call.results, tree_leaves(result), strict=True):
            if slot is not None:
                self.values[slot] = tensor
        for slot in call.expired:
            del self.values[slot]
        self.position += 1
        return result

    def _handle(self) -> Tensor | None:
        """If a layer begins here and its handler computes it, go on after that layer."""
        layer = self.tape.layer_calls.get(self.position)
        if layer is None or (handler := self.handlers.get(id(layer.weight))) is None:
            return None
        named = {name: self.resolve(value) for name, value in layer.kwargs.items()}
        shape = self.tape.shapes[layer.result]
        call = LayerCall.of(layer.function, self.resolve(layer.args), named, shape)
        if call is None or (result := handler(call)) is None:
            return None
        self.values[layer.result] = result
        for skipped in self.tape.calls[self.position : layer.end]:
            for slot in skipped.expired:
                self.values.pop(slot, None)
        self.position = layer.end
        return result

    def compute(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def resolve(self, operand: Any) -> Any:
        if isinstance(operand, Slot):
            return self.values[operand]
        if isinstance(operand, Tensor):
            return self.replaced.get(id(operand), operand)
        if isinstance(operand, list):
            return [self.resolve(item) for item in operand]
        return operand


class _LayerRecorder(TorchFunctionMode):
    def __init__(self, recorder: _AtenRecorder, filters: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._recorder, self._filters = recorder, filters
        self.calls: dict[int, FunctionCall] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Under `inference_mode`, torch calls other operators, on tensors that autograd refuses.
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.__torch_function__(func, types, args, kwargs)
        position = len(self._recorder.calls)
        result = (self._linear if func is F.linear else func)(*args, **(kwargs or {}))
        if func in LAYER_CALLS:
            refer = self._recorder.refer
            named = {name: refer(value) for name, value in (kwargs or {}).items()}
            self.calls[position] = FunctionCall(
                func, refer(args), named, refer(result), len(self._recorder.calls)
            )
        return result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if id(weight) not in self._filters or not input.numel():
            return F.linear(input, weight, bias)
        images = len(input) if input.dim() > 1 else 1
        x = input.reshape(images, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
        y = F.conv2d(x, self._filters[id(weight)], bias).permute(0, 2, 3, 1)
        return y.reshape(*input.shape[:-1], -1).contiguous()


class _AtenRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []
        self.slots = WeakIdKeyDictionary()
        self.shapes: dict[Slot, torch.Size] = {}
        self.reusable = True

    def new_slot(self, tensor: Tensor) -> Slot:
        slot = self.slots[tensor] = Slot(len(self.shapes))
        self.shapes[slot] = tensor.shape
        return slot

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = AtenCall(func, self.refer(args), {k: self.refer(v) for k, v in kwargs.items()}, [])
        # A tensor made from Python or NumPy values may have been computed from the input.
        fresh = func is aten.lift_fresh.default
        if fresh:
            call.operator, call.args = aten.clone.default, [args[0].clone()]
        if fresh or _DATA_DEPENDENT.intersection(func.tags):
            self.reusable = False
        result = func(*args, **kwargs)
        call.results = [
            self.new_slot(leaf) if isinstance(leaf, Tensor) else None
            for leaf in tree_leaves(result)
        ]
        self.calls.append(call)
        return result

    def refer(self, operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return self.slots.get(operand, operand)
        if isinstance(operand, list | tuple):
            return [self.refer(item) for item in operand]
        return operand
