"""The facts about a layer that a rule can test, and the tests themselves."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from convswap.support.errors import InputError, unknown
from convswap.support.text import dtype_name

if TYPE_CHECKING:
    from convswap.ir.spec import ConvSpec

# A fact with several numbers, such as a kernel's two sides, passes when all of them do.
_NUMBERS: dict[str, Callable[[ConvSpec, float], tuple[float, ...]]] = {
    "kernel": lambda spec, _: spec.kernel,
    "kernel_height": lambda spec, _: spec.kernel[:1],
    "taps": lambda spec, _: (math.prod(spec.kernel),),
    "stride": lambda spec, _: spec.stride,
    "dilation": lambda spec, _: spec.dilation,
    "groups": lambda spec, _: (spec.groups,),
    "channels": lambda spec, _: (spec.in_channels, spec.out_channels),
    "in_channels": lambda spec, _: (spec.in_channels,),
    "out_channels": lambda spec, _: (spec.out_channels,),
    "channels_per_group": lambda spec, _: (spec.in_channels // spec.groups,),
    "map_size": lambda spec, _: spec.in_size,
    "batch": lambda spec, _: (spec.batch,),
    "sparsity": lambda _, sparsity: (sparsity,),
}
_WORDS: dict[str, Callable[[ConvSpec], str]] = {
    "dtype": lambda spec: dtype_name(spec.dtype),
    "device": lambda spec: spec.device.partition(":")[0],
    "precision": lambda spec: spec.operands,
    "depthwise": lambda spec: "true" if spec.groups == spec.in_channels > 1 else "false",
}
_ALLOWED_WORDS = {
    "dtype": ("float32", "float16", "bfloat16", "float64"),
    "device": ("cpu", "cuda"),
    "precision": ("float", "bfloat16", "int8"),
}
CONDITION_KEYS = (*_NUMBERS, *_WORDS)


@dataclass(frozen=True)
class Range:
    """Both ends are included."""

    key: str
    low: float = -math.inf
    high: float = math.inf

    def holds(self, spec: ConvSpec, sparsity: float) -> bool:
        return all(self.low <= value <= self.high for value in _NUMBERS[self.key](spec, sparsity))

    def __str__(self) -> str:
        low, high = (
            f"{end * 100:g}%" if self.key == "sparsity" else f"{end:g}"
            for end in (self.low, self.high)
        )
        if self.low == self.high:
            return f"{self.key} = {low}"
        if self.high == math.inf:
            return f"{self.key} >= {low}"
        if self.low == -math.inf:
            return f"{self.key} <= {high}"
        return f"{self.key} from {low} to {high}"


@dataclass(frozen=True)
class OneOf:
    key: str
    words: tuple[str, ...]

    def holds(self, spec: ConvSpec, sparsity: float) -> bool:
        return _WORDS[self.key](spec) in self.words

    def __str__(self) -> str:
        return f"{self.key} = {' or '.join(self.words)}"


Condition = Range | OneOf


def parse_condition(key: str, value: Any) -> Condition:
    """The condition that a rule file writes as `key = value`."""
    if key == "depthwise":
        if not isinstance(value, bool):
            raise InputError(f"depthwise must be true or false, got {value!r}")
        return OneOf(key, (str(value).lower(),))
    if key in _WORDS:
        words = value if isinstance(value, list) and value else [value]
        for word in words:
            if word not in _ALLOWED_WORDS[key]:
                raise InputError(unknown(key, str(word), _ALLOWED_WORDS[key]))
        return OneOf(key, tuple(words))
    return _parse_range(key, value)


def _parse_range(key: str, value: Any) -> Range:
    ends = value if isinstance(value, dict) and value else {"min": value, "max": value}
    for end, number in ends.items():
        if end not in ("min", "max"):
            raise InputError(f"{key}: {unknown('key', end, ('min', 'max'))}")
        if type(number) not in (int, float) or not number >= 0:
            raise InputError(
                f"{key} must be a number from 0 up, or {{ min = ..., max = ... }}, got {number!r}"
            )
        if key == "sparsity" and number > 1:
            raise InputError(f"sparsity is a fraction from 0 to 1, got {number}")
    if key == "sparsity" and not isinstance(value, dict):
        # Hardly any layer has exactly this share of zeros, so the rule would never apply.
        raise InputError(f"sparsity needs a range, such as {{ min = {value} }}")
    condition = Range(key, ends.get("min", -math.inf), ends.get("max", math.inf))
    if condition.low > condition.high:
        raise InputError(f"{key}: min {condition.low} is above max {condition.high}")
    return condition
