"""The last blocks of a classifier, run on their own from the one feature map that they read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.compress.analysis.tape import Playback, Slot, Tape, aten

_LARGEST_SHARE = 0.25  # of the network's multiply-adds in convolutions


@dataclass(frozen=True)
class Tail:
    tape: Tape
    start: int
    entry: Slot
    last_map: Slot

    def entry_from(self, values: Mapping[Slot, Tensor], replaced: Mapping[int, Tensor]) -> Tensor:
        playback = Playback(self.tape, values, replaced)
        playback.advance(self.start)
        return playback.values[self.entry]

    def run(self, entry: Tensor, replaced: Mapping[int, Tensor]) -> tuple[Tensor, Tensor]:
        """The last feature map and the class scores, in float32."""
        playback = Playback(self.tape, {self.entry: entry}, replaced, self.start)
        playback.advance(self.tape.births[self.last_map] + 1)
        last_map = playback.values[self.last_map].float()
        return last_map, playback.finish()[0].float()

    def owns(self, weight: Tensor) -> bool:
        """Whether only the tail reads this weight, and only to convolve with it."""
        calls = self.tape.convolutions(weight)
        only_convolved = calls == self.tape.constant_readers[id(weight)]
        return only_convolved and min(calls, default=-1) >= self.start

    def constants(self, replaced: Mapping[int, Tensor], dtype: torch.dtype) -> dict[int, Tensor]:
        """`replaced` for a run in this precision. BatchNorm's statistics stay in float32."""
        return dict(replaced) | {
            id(operand): replaced.get(id(operand), operand).to(dtype)
            for call in self.tape.calls[self.start :]
            if call.operator is not aten.native_batch_norm.default
            for operand in call.operands()
            if isinstance(operand, Tensor) and operand.is_floating_point()
        }


def find_tail(tape: Tape) -> Tail | None:
    """The longest cheap tail, if the model takes images to one row of scores each."""
    if not tape.reusable or len(tape.inputs) != 1 or len(tape.outputs) != 1:
        return None
    images, scores = tape.shapes[tape.inputs[0]][0], tape.shapes[tape.outputs[0]]
    if len(scores) != 2 or scores[0] != images or scores[1] < 3:
        return None

    def is_map(slot: Slot) -> bool:
        shape = tape.shapes[slot]
        return len(shape) == 4 and shape[0] == images and min(shape[1:]) > 1

    work = [tape.multiply_adds(call) for call in tape.calls]
    live = set(tape.inputs)
    for position, call in enumerate(tape.calls):
        if call.is_conv and len(live) == 1 and sum(work[position:]) <= _LARGEST_SHARE * sum(work):
            (entry,) = live
            maps = [slot for slot, at in tape.births.items() if at >= position and is_map(slot)]
            # A map that nothing reads, such as a pool's indices, says nothing about the scores.
            maps = [slot for slot in maps if tape.readers[slot]]
            return Tail(tape, position, entry, maps[-1]) if maps and is_map(entry) else None
        live = (live | {slot for slot in call.results if slot}) - set(call.expired)
    return None
