"""Numbers that stand for tensor sizes while tracing, so that a trace holds for any size."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from convswap.frontend.capture.trace import Ref

if TYPE_CHECKING:
    from convswap.frontend.capture.recorder import Recorder

_REFLECTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Symbol:
    """A number with the node that computes it. Arithmetic on it is recorded.

    Subclassing `int` would let `range(n)` and its like read the value unnoticed. Here every way to
    the value goes through `Recorder.pin`.
    """

    def __init__(self, recorder: Recorder, ref: Ref, value: Any, steady: bool) -> None:
        self.recorder, self.ref, self.value = recorder, ref, value
        self.steady = steady  # it depends on channel counts alone, which seldom vary

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for the model's own isinstance checks

    @property
    def node(self) -> Any:
        """What torch reads when it uses a symbolic size without dispatching."""
        return self.recorder.refuse("it uses a tensor's size where tracing cannot follow")

    def derive(self, target: str, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(operand, int | float) for operand in operands):
            return NotImplemented
        symbols = [operand for operand in operands if isinstance(operand, Symbol)]
        value = function(*(o.value if isinstance(o, Symbol) else o for o in operands))
        ref = self.recorder.call(target, *self.recorder.argument(operands))
        return symbol(self.recorder, ref, value, all(each.steady for each in symbols))

    def __round__(self, *digits: int) -> Any:
        return self.derive("convswap.round", round, self, *digits)

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __deepcopy__(self, memo: dict[int, Any]) -> Symbol:
        return self


def _record(name: str, home: Any, reflected: bool = False) -> None:
    def method(self: Symbol, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        return self.derive(f"{home.__name__}.{name}", getattr(home, name), *operands)

    setattr(Symbol, f"__{'r' * reflected}{name.rstrip('_')}__", method)


def _reveal(convert: Callable[..., Any], name: str) -> None:
    def method(self: Symbol, *rest: Any) -> Any:
        return convert(self.recorder.pin(self, for_text=convert in (format, str, repr)), *rest)

    setattr(Symbol, f"__{name}__", method)


for _name in (*_REFLECTED, *_COMPARISONS, "neg", "pos", "abs"):
    _record(_name, operator)
for _name in _REFLECTED:
    _record(_name, operator, reflected=True)
for _name in ("ceil", "floor", "trunc"):
    _record(_name, math)
for _convert in (bool, int, float, operator.index, hash, format, str, repr):
    _reveal(_convert, _convert.__name__)  # type: ignore[arg-type]


# torch's argument parser takes its own symbolic types wherever it takes a number.
class _Int(Symbol, torch.SymInt): ...  # type: ignore[misc,override]


class _Float(Symbol, torch.SymFloat): ...  # type: ignore[misc,override]


class _Bool(Symbol, torch.SymBool): ...  # type: ignore[misc,override]


def symbol(recorder: Recorder, ref: Ref, value: Any, steady: bool = False) -> Symbol:
    kind = _Bool if isinstance(value, bool) else _Int if isinstance(value, int) else _Float
    return kind(recorder, ref, value, steady)
