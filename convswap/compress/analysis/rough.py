"""Playing a tape back in bfloat16, which takes half the time on a CPU that has it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from convswap.compress.analysis.spread import OutputSpread
from convswap.compress.analysis.tape import Playback, Slot, Tape, aten
from convswap.support.torch_internals import cpu_has_bfloat16

_LEAST_WORK = 10**8  # multiply-adds in a batch; below this the casts cost what they save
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
    on_cpu = all(value.device.type == "cpu" for value in values.values())
    work = sum(map(tape.multiply_adds, tape.calls))
    if not (on_cpu and cpu_has_bfloat16() and tape.reusable and work >= _LEAST_WORK):
        return False
    exact, rough = Playback(tape, values, {}), RoughPlayback(tape, values, {})
    try:
        for position in (at for at, call in enumerate(tape.calls) if call.is_conv):
            exact.advance(position)
            rough.advance(position)
            wanted = exact.run_next()
            error = (rough.run_next() - wanted).square_().mean()
            variance = (
                (wanted - wanted.mean((0, *range(2, wanted.dim())), keepdim=True)).square_().mean()
            )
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
