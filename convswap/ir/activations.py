"""Every activation that kernels can apply before they store, one row each."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.support.errors import InputError

PostOp = tuple[str, list[float], str]


@dataclass(frozen=True)
class Activation:
    """A row of the table, with its settings. ReLU6 is a `clamp`."""

    kind: str = "identity"
    low: float = 0.0
    high: float = 0.0
    slope: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in _TABLE:
            raise InputError(f"unknown activation {self.kind!r}")

    def __call__(self, x: Tensor) -> Tensor:
        return _TABLE[self.kind].in_torch(x, self)

    def overwrite(self, x: Tensor) -> Tensor:
        """In place, where torch can."""
        row = _TABLE[self.kind]
        return (row.in_place or row.in_torch)(x, self)

    def emit(self, vector: Any) -> Any:
        """On a vector of generated code. It keeps NaN, as torch does."""
        return _TABLE[self.kind].on_vector(vector, self)

    def emit_for_bytes(self, vector: Any) -> Any:
        """For a result that is rounded to a byte next, so that it need not be as exact."""
        row = _TABLE[self.kind]
        return (row.for_bytes or row.on_vector)(vector, self)

    @property
    def fuses(self) -> bool:
        return _TABLE[self.kind].fuses

    @property
    def limits(self) -> tuple[float, float] | None:
        """If it does nothing but clamp, between what."""
        limits = _TABLE[self.kind].limits
        return limits(self) if limits else None

    @property
    def post_op(self) -> PostOp | None:
        """The name, scalars and algorithm by which torch's oneDNN operators know it."""
        post_op = _TABLE[self.kind].post_op
        return post_op(self) if post_op else None


@dataclass(frozen=True)
class _Row:
    # By torch's name, a function of the arguments after the tensor, with torch's defaults. It
    # gives the settings, or None if these arguments make it another activation.
    names: Mapping[str, Callable[..., dict[str, Any] | None]]
    in_torch: Callable[[Tensor, Activation], Tensor]
    on_vector: Callable[[Any, Activation], Any]
    in_place: Callable[[Tensor, Activation], Tensor] | None = None
    post_op: Callable[[Activation], PostOp] | None = None
    limits: Callable[[Activation], tuple[float, float]] | None = None
    for_bytes: Callable[[Any, Activation], Any] | None = None
    # False for those that magnify rounding errors without bound: no epilogue could be verified.
    fuses: bool = True


def _plain(inplace: bool = False) -> dict[str, Any]:
    return {}


def _from_zero(min: Any = None, max: Any = None) -> dict[str, Any] | None:
    return {} if is_number(min) and min == 0 and max is None else None


def _between(min: Any = None, max: Any = None) -> dict[str, Any] | None:
    return {"low": min, "high": max} if is_number(min) and is_number(max) and min <= max else None


def _hard_gate(x: Any) -> Any:
    return (x + 3.0).at_least(0.0).at_most(6.0) * (1 / 6)


def _only(bound: str) -> Callable[..., dict[str, Any] | None]:
    def settings(min: Any = None, max: Any = None) -> dict[str, Any] | None:
        given = {key: n for key, n in (("low", min), ("high", max)) if n is not None}
        return given if list(given) == [bound] else None

    return settings


def _power(wanted: float) -> Callable[..., dict[str, Any] | None]:
    return lambda exponent: {} if is_number(exponent) and exponent == wanted else None


def _softplus_settings(beta: Any = 1, threshold: Any = 20) -> dict[str, Any] | None:
    return {"slope": beta} if threshold == _LINEAR_FROM and beta else None


def _above_zero(x: Any, above: Any, otherwise: Any) -> Any:
    return x.builder.select(x.compare("ogt", 0.0), above, otherwise)


def _tanh(x: Any) -> Any:
    grown = (x.at_most(_LINEAR_FROM) * 2.0).expm1()
    return grown / (grown + 2.0)


def _mish(x: Any) -> Any:
    power = x.at_most(_LINEAR_FROM).exp()
    grown = power * (power + 2.0)
    return x * (grown / (grown + 2.0))


def _softplus(x: Any, beta: float) -> Any:
    curved = (x * beta).exp().log1p() * (1 / beta)
    return _above_zero(x * beta - _LINEAR_FROM, x, curved)


def _polynomial_gelu(x: Any) -> Any:
    floored = x.at_least(-_CDF_REACH)
    near = floored.at_most(_CDF_REACH)
    return floored * (near * (near * near).polynomial(_CDF_TERMS) + 0.5)


def _unfused(names: Mapping[str, Any], in_torch: Any, on_vector: Any) -> _Row:
    return _Row(names, lambda x, _: in_torch(x), lambda x, _: on_vector(x), fuses=False)


_LINEAR_FROM = 20.0  # where softplus(x) is x, and tanh(x) is 1
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_GELU_SCALE = -2 * math.sqrt(2 / math.pi)
# The normal distribution function is 1/2 + x * P(x * x) to 3.2e-5 within this reach. The fit is
# minimax, and ends at 0 and 1.
_CDF_REACH = 4.0
_CDF_TERMS = (
    *(0.398805201, -0.0660632104, 0.00958074816, -0.00102084386),
    *(7.61578558e-05, -3.70686371e-06, 1.04324215e-07, -1.27595601e-09),
)

_TABLE = {
    "identity": _Row(
        {},
        lambda x, _: x,
        lambda x, _: x,
        post_op=lambda _: ("none", [], ""),
        limits=lambda _: (-math.inf, math.inf),
    ),
    "relu": _Row(
        {"relu": _plain, "clamp": _from_zero, "clip": _from_zero},
        in_torch=lambda x, _: F.relu(x),
        on_vector=lambda x, _: x.at_least(0.0),
        in_place=lambda x, _: x.relu_(),
        post_op=lambda _: ("relu", [], ""),
        limits=lambda _: (0, math.inf),
    ),
    "clamp": _Row(
        {
            "clamp": _between,
            "clip": _between,
            "relu6": lambda inplace=False: _between(0, 6),
            "hardtanh": lambda min_val=-1, max_val=1, inplace=False: _between(min_val, max_val),
        },
        in_torch=lambda x, a: x.clamp(a.low, a.high),
        on_vector=lambda x, a: x.at_least(a.low).at_most(a.high),
        in_place=lambda x, a: x.clamp_(a.low, a.high),
        post_op=lambda a: ("hardtanh", [a.low, a.high], ""),
        limits=lambda a: (a.low, a.high),
    ),
    "leaky_relu": _Row(
        {"leaky_relu": lambda negative_slope=0.01, inplace=False: {"slope": negative_slope}},
        in_torch=lambda x, a: F.leaky_relu(x, a.slope),
        on_vector=lambda x, a: _above_zero(x, x, x * a.slope),
        in_place=lambda x, a: F.leaky_relu_(x, a.slope),
        post_op=lambda a: ("leaky_relu", [a.slope], ""),
    ),
    "sigmoid": _Row(
        {"sigmoid": _plain},
        in_torch=lambda x, _: torch.sigmoid(x),
        on_vector=lambda x, _: 1.0 / (1.0 + (-x).exp()),
        in_place=lambda x, _: x.sigmoid_(),
        post_op=lambda _: ("sigmoid", [], ""),
    ),
    "silu": _Row(
        {"silu": _plain},
        in_torch=lambda x, _: F.silu(x),
        on_vector=lambda x, _: x / (1.0 + (-x).exp()),
        in_place=lambda x, _: F.silu(x, inplace=True),
        post_op=lambda _: ("swish", [], ""),
    ),
    "hardsigmoid": _Row(
        {"hardsigmoid": _plain},
        in_torch=lambda x, _: F.hardsigmoid(x),
        on_vector=lambda x, _: _hard_gate(x),
        in_place=lambda x, _: F.hardsigmoid(x, inplace=True),
        post_op=lambda _: ("hardsigmoid", [], ""),
    ),
    "hardswish": _Row(
        {"hardswish": _plain},
        in_torch=lambda x, _: F.hardswish(x),
        on_vector=lambda x, _: x * _hard_gate(x),
        in_place=lambda x, _: F.hardswish(x, inplace=True),
        post_op=lambda _: ("hardswish", [], ""),
    ),
    "gelu": _Row(
        {"gelu": lambda approximate="none": {} if approximate == "none" else None},
        in_torch=lambda x, _: F.gelu(x),
        on_vector=lambda x, _: x * x.normal_cdf(),
        post_op=lambda _: ("gelu", [], "none"),
        for_bytes=lambda x, _: _polynomial_gelu(x),
    ),
    "gelu_tanh": _Row(
        {"gelu": lambda approximate="none": {} if approximate == "tanh" else None},
        in_torch=lambda x, _: F.gelu(x, approximate="tanh"),
        on_vector=lambda x, _: (
            x / (1.0 + (x * (x * x * (0.044715 * _GELU_SCALE) + _GELU_SCALE)).exp())
        ),
        post_op=lambda _: ("gelu", [], "tanh"),
    ),
    "at_least": _Row(
        {"clamp": _only("low"), "clip": _only("low"), "clamp_min": lambda min: {"low": min}},
        in_torch=lambda x, a: x.clamp(min=a.low),
        on_vector=lambda x, a: x.at_least(a.low),
        limits=lambda a: (a.low, math.inf),
    ),
    "at_most": _Row(
        {"clamp": _only("high"), "clip": _only("high"), "clamp_max": lambda max: {"high": max}},
        in_torch=lambda x, a: x.clamp(max=a.high),
        on_vector=lambda x, a: x.at_most(a.high),
        limits=lambda a: (-math.inf, a.high),
    ),
    "tanh": _Row({"tanh": _plain}, lambda x, _: torch.tanh(x), lambda x, _: _tanh(x)),
    "mish": _Row({"mish": _plain}, lambda x, _: F.mish(x), lambda x, _: _mish(x)),
    "elu": _Row(
        {"elu": lambda alpha=1, *, inplace=False: {"slope": alpha}},
        in_torch=lambda x, a: F.elu(x, a.slope),
        on_vector=lambda x, a: _above_zero(x, x, x.expm1() * a.slope),
    ),
    "celu": _Row(
        {"celu": lambda alpha=1, *, inplace=False: {"slope": alpha} if alpha else None},
        in_torch=lambda x, a: F.celu(x, a.slope),
        on_vector=lambda x, a: _above_zero(x, x, (x * (1 / a.slope)).expm1() * a.slope),
    ),
    "selu": _Row(
        {"selu": _plain},
        in_torch=lambda x, _: F.selu(x),
        on_vector=lambda x, _: _above_zero(x, x, x.expm1() * _SELU_ALPHA) * _SELU_SCALE,
    ),
    "softplus": _Row(
        {"softplus": _softplus_settings},
        in_torch=lambda x, a: F.softplus(x, a.slope),
        on_vector=lambda x, a: _softplus(x, a.slope),
    ),
    "softsign": _Row(
        {"softsign": _plain}, lambda x, _: F.softsign(x), lambda x, _: x / (abs(x) + 1.0)
    ),
    "abs": _Row({"abs": _plain}, lambda x, _: x.abs(), lambda x, _: abs(x)),
    "square": _unfused({"square": _plain, "pow": _power(2)}, torch.square, lambda x: x * x),
    "sqrt": _unfused({"sqrt": _plain, "pow": _power(0.5)}, torch.sqrt, lambda x: x.sqrt()),
    "rsqrt": _unfused({"rsqrt": _plain, "pow": _power(-0.5)}, torch.rsqrt, lambda x: 1 / x.sqrt()),
    "reciprocal": _unfused({"reciprocal": _plain}, torch.reciprocal, lambda x: 1.0 / x),
    "exp": _unfused({"exp": _plain}, torch.exp, lambda x: (half := (x * 0.5).exp()) * half),
    "log": _unfused({"log": _plain}, torch.log, lambda x: x.log()),
}
EVERY_KIND = tuple(_TABLE)
ACTIVATION_KINDS = tuple(kind for kind, row in _TABLE.items() if row.fuses)
ACTIVATION_NAMES = frozenset(name for row in _TABLE.values() for name in row.names)
IDENTITY = Activation()


def activation_called(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Activation | None:
    """What torch's function `name` computes, given these arguments after its tensor."""
    for kind, row in _TABLE.items():
        with contextlib.suppress(TypeError):  # arguments that the name does not take
            settings = row.names[name](*args, **kwargs) if name in row.names else None
            if settings is not None and all(map(is_number, settings.values())):
                return Activation(kind, **{key: float(n) for key, n in settings.items()})
    return None


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
