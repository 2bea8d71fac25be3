"""A working copy of a model, which supplies a tape for each batch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from convswap.compress.analysis.matrices import as_map
from convswap.compress.analysis.outputs import float_tensors
from convswap.compress.analysis.rough import RoughPlayback, rough_playback_suits
from convswap.compress.analysis.tape import Playback, Slot, Tape
from convswap.compress.data.batches import Batch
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
        targets = _named_tensors(into)
        for name, tensor in _named_tensors(self.model).items():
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


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))
