"""A working copy of a model, which supplies a tape for each batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from convswap.backends.devices import backend_for
from convswap.compress.calibration.layer_calls import as_map
from convswap.compress.calibration.outputs import OutputSpread, comparable, float_tensors
from convswap.compress.calibration.tape import Handler, Playback, Slot, Tape, aten
from convswap.compress.data.batches import Batch
from convswap.frontend.capture.state import named_tensors
from convswap.frontend.capture.structure import flatten
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import InputError


class RecordedModel:
    """In float32 and, if the model allows it, in the faster channels_last format.

    With `linear`, linear layers are recorded as 1x1 convolutions, so that they can be pruned.
    """

    def __init__(self, model: nn.Module, example: Batch, linear: bool = False) -> None:
        self.model = plain_copy(model).float().requires_grad_(False)
        weights = (each.weight for each in self.model.modules() if isinstance(each, nn.Linear))
        self._filters = {id(weight): as_map(weight) for weight in weights} if linear else {}
        self._tapes: dict[str, Tape] = {}
        self._example, self._rough = example, False
        for layout in (torch.channels_last, torch.contiguous_format):
            for conv in self.model.modules():
                if isinstance(conv, nn.Conv2d):
                    conv.weight.data = conv.weight.data.clone(memory_format=layout)
            try:
                self.tape, _ = self.start(example)
                break
            except InputError:
                if layout is torch.contiguous_format:
                    raise

    def weight(self, layer_name: str) -> Tensor:
        weight: Any = self.model.get_submodule(layer_name).weight
        return self._filters.get(id(weight), weight)

    def write(self, replaced: Mapping[int, Tensor], into: nn.Module) -> None:
        """Put a playback's replacements into another copy of the model, in its precision."""
        targets = dict(named_tensors(into))
        for name, tensor in named_tensors(self.model):
            if (key := id(self._filters.get(id(tensor), tensor))) in replaced:
                targets[name].copy_(replaced[key].reshape(tensor.shape))

    def allow_rough_playback(self) -> None:
        """For a step whose own errors will be far larger than those of bfloat16."""
        self._rough = rough_playback_suits(*self.start(self._example))

    def playback(
        self, tape: Tape, values: Mapping[Slot, Tensor], replaced: Mapping[int, Tensor]
    ) -> Playback:
        rough = self._rough and tape is self.tape
        return (RoughPlayback if rough else Playback)(tape, values, replaced)

    def outputs(self, batch: Batch, handlers: Mapping[int, Handler] | None = None) -> list[Tensor]:
        """Of one whole pass, made `comparable`. `handlers` are by the id of a layer's weight."""
        playback = self.playback(*self.start(batch), {})
        playback.handlers = handlers or {}
        return comparable(playback.finish())

    @torch.no_grad()
    def start(self, batch: Batch) -> tuple[Tape, dict[Slot, Tensor]]:
        """The tape that this batch follows, and the values it starts from."""
        batch = batch.matching(self.model)
        leaves, structure = flatten((batch.args, batch.kwargs))
        key = repr((structure, [(leaf.shape, leaf.stride(), leaf.dtype) for leaf in leaves]))
        tape = self._tapes.get(key)
        if tape is None:
            scratch = batch.map(Tensor.clone)
            tape = Tape(
                self.model,
                scratch.tensors,
                lambda: float_tensors(scratch.call(self.model)),
                self._filters,
            )
            if tape.reusable:
                self._tapes[key] = tape
        return tape, dict(zip(tape.inputs, batch.tensors, strict=True))


LEAST_WORK = 10**8  # multiply-adds in a batch; below this the casts cost what they save
_MATRIX_PRODUCTS = (aten.addmm.default, aten.mm.default, aten.bmm.default)
# Of each output's variance. Those of pruning half the weights are ten times larger.
_MOST_ERROR = 0.015


class RoughPlayback(Playback):
    """Convolutions give bfloat16, and what follows keeps it up to the next matrix product."""

    def compute(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if operator is aten.convolution.default:
            args = _cast(args, torch.bfloat16)
        elif operator in _MATRIX_PRODUCTS:
            args = _cast(args, torch.float32)
        return operator(*args, **kwargs)

    def finish(self) -> list[Tensor]:
        return _cast(super().finish(), torch.float32)


def rough_playback_suits(tape: Tape, values: dict[Slot, Tensor]) -> bool:
    """Whether it is faster here, and on this batch close to float32 at every convolution."""
    fast = all(backend_for(value.device).torch_gains_from_bfloat16 for value in values.values())
    work = sum(map(tape.multiply_adds, tape.calls))
    if not (fast and tape.reusable and work >= LEAST_WORK):
        return False
    exact, rough = Playback(tape, values, {}), RoughPlayback(tape, values, {})
    try:
        for position in (at for at, call in enumerate(tape.calls) if call.is_conv):
            exact.advance(position)
            rough.advance(position)
            wanted = exact.run_next()
            error = (rough.run_next() - wanted).square_().mean()
            mean = wanted.mean((0, *range(2, wanted.dim())), keepdim=True)
            variance = (wanted - mean).square_().mean()
            if not error <= _MOST_ERROR * variance:
                return False
        spread = OutputSpread()
        spread.add(len(values[tape.inputs[0]]), exact.finish(), rough.finish())
    except RuntimeError:  # an operator that refuses bfloat16, or a mix of precisions
        return False
    change = spread.relative_error()
    return change is not None and change**2 <= _MOST_ERROR


def _cast(operands: list[Any], dtype: torch.dtype) -> list[Any]:
    return [each.to(dtype) if isinstance(each, Tensor) else each for each in operands]
