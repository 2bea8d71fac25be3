"""Recognises single graph nodes as the operations that regions are made of."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from convswap.frontend.capture.flow import Flow, operation_of, traced_tensor
from convswap.ir.region import Concat, GlobalMean, Pool
from convswap.ir.spec import Activation, Padding, Pair

_PLAIN_ACTIVATIONS = ("relu", "sigmoid", "silu", "hardsigmoid", "hardswish")
ACTIVATIONS = (*_PLAIN_ACTIVATIONS, "relu6", "gelu", "leaky_relu", "hardtanh", "clamp", "clip")
_ALIASES = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}
_SPATIAL = ({2, 3}, {-1, -2}, {2, -1}, {3, -2})


def arguments(node: fx.Node, **defaults: Any) -> dict[str, Any] | None:
    """The arguments after the first, by name. None if there are others than these."""
    if not node.args or len(node.args) > len(defaults) + 1 or not set(node.kwargs) <= set(defaults):
        return None
    return {**defaults, **dict(zip(defaults, node.args[1:], strict=False)), **node.kwargs}


def shape(node: Any) -> tuple[int, ...]:
    value = traced_tensor(node)
    return () if value is None else value.shape


def pair(setting: Any) -> Pair | None:
    items = [setting] if type(setting) is int else setting
    if isinstance(items, tuple | list) and len(items) in (1, 2) and _all_ints(items):
        return items[0], items[-1]
    return None


def _all_ints(items: Any) -> bool:
    return isinstance(items, tuple | list) and all(type(item) is int for item in items)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def is_spatial_mean(dims: Any) -> bool:
    return _all_ints(dims) and set(dims) in _SPATIAL


@dataclass(frozen=True)
class Affine:
    """`source * scale + shift` per channel, where `terms(*constants)` gives scale and shift."""

    source: fx.Node
    constants: tuple[Any, ...]
    terms: Callable[..., tuple[Any, Any]]


def _batch_norm_terms(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


_ARITHMETIC_TERMS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "add": lambda c: (1, c),
    "sub": lambda c: (1, -c),
    "rsub": lambda c: (-1, c),
    "mul": lambda c: (c, 0),
    "div": lambda c: (1 / c, 0),
}


class Patterns:
    """Each method returns None for a node that is not what it looks for."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow

    def is_map(self, node: Any, like: fx.Node) -> bool:
        """Whether `node` is a batch of feature maps with the dtype of `like`, itself one."""
        value, other = traced_tensor(node), traced_tensor(like)
        if value is None or other is None or node not in self.flow.data:
            return False
        same = value.dtype == other.dtype and len(value.shape) == len(other.shape) == 4
        return same and value.dtype.is_floating_point and like not in self.flow.barriers

    def is_constant(self, argument: Any) -> bool:
        return not isinstance(argument, fx.Node) or argument in self.flow.constants

    def _unary(self, node: fx.Node) -> str:
        return operation_of(node) if node.args and self.is_map(node.args[0], node) else ""

    def activation(self, node: fx.Node) -> Activation | None:
        name = self._unary(node)
        if name in (*_PLAIN_ACTIVATIONS, "relu6") and arguments(node, inplace=False):
            return Activation("clamp", 0.0, 6.0) if name == "relu6" else Activation(name)
        if name == "gelu" and (given := arguments(node, approximate="none")):
            return Activation("gelu" if given["approximate"] == "none" else "gelu_tanh")
        if name == "leaky_relu" and (given := arguments(node, negative_slope=0.01, inplace=False)):
            slope = given["negative_slope"]
            return Activation(name, slope=float(slope)) if _is_number(slope) else None
        if name == "hardtanh" and (given := arguments(node, min_val=-1, max_val=1, inplace=False)):
            return _clamp(given["min_val"], given["max_val"])
        if name in ("clamp", "clip") and (given := arguments(node, min=None, max=None)):
            return _clamp(given["min"], given["max"])
        return None

    def affine(self, node: fx.Node) -> Affine | None:
        if self._unary(node) == "batch_norm":
            return self._batch_norm(node)
        name = _ALIASES.get(operation_of(node), operation_of(node))
        if name not in _ARITHMETIC_TERMS or len(node.args) != 2 or node.kwargs:
            return None
        source: Any
        source, constant = node.args
        if name in ("add", "mul") and self.is_constant(source):
            source, constant = constant, source
        if not self.is_map(source, node) or shape(source) != shape(node):
            return None
        if (_is_number(constant) and (constant or name != "div")) or self._per_channel(constant):
            return Affine(source, (constant,), _ARITHMETIC_TERMS[name])
        return None

    def _per_channel(self, constant: Any) -> bool:
        if traced_tensor(constant) is None or not self.is_constant(constant):
            return False
        batch, _, height, width = (1, 1, 1, 1, *shape(constant))[-4:]
        return batch == height == width == 1

    def _batch_norm(self, node: fx.Node) -> Affine | None:
        if node.meta["traced"].target != "torch.nn.functional.batch_norm":
            return None
        names = ("running_mean", "running_var", "weight", "bias", "training", "momentum")
        given = arguments(node, **dict.fromkeys(names), eps=1e-5)
        if given is None or given["training"] or not all(map(self.is_constant, given.values())):
            return None
        source: Any = node.args[0]
        return Affine(source, tuple(given[n] for n in (*names[:4], "eps")), _batch_norm_terms)

    def binary(self, node: fx.Node) -> str | None:
        """`add` or `mul` of two maps, of which one may be a single pixel."""
        name = _ALIASES.get(operation_of(node), operation_of(node))
        if name not in ("add", "mul") or len(node.args) != 2 or node.kwargs:
            return None
        a, b = map(shape, node.args)
        fits = a[:2] == b[:2] and (a == b or (1, 1) in (a[2:], b[2:]))
        return name if fits and all(self.is_map(source, node) for source in node.args) else None

    def pooling(self, node: fx.Node) -> Pool | GlobalMean | None:
        name = self._unary(node)
        if name == "adaptive_avg_pool2d" and (given := arguments(node, output_size=None)):
            return GlobalMean(()) if pair(given["output_size"]) == (1, 1) else None
        if name == "mean" and (given := arguments(node, dim=None, keepdim=False)):
            return GlobalMean(()) if is_spatial_mean(given["dim"]) else None
        window = {"kernel_size": None, "stride": None, "padding": 0}
        if name == "max_pool2d":
            given = arguments(node, **window, dilation=1, ceil_mode=False, return_indices=False)
            return _pool("max", given) if given and pair(given["dilation"]) == (1, 1) else None
        if name == "avg_pool2d":
            rest = {"ceil_mode": False, "count_include_pad": True, "divisor_override": None}
            given = arguments(node, **window, **rest)
            if given and given["divisor_override"] is None and (pool := _pool("avg", given)):
                return replace(pool, count_include_pad=bool(given["count_include_pad"]))
        return None

    def concat(self, node: fx.Node) -> Concat | None:
        given = arguments(node, dim=0) if operation_of(node) in ("cat", "concat") else None
        if given is None or given["dim"] not in (1, -3):
            return None
        parts: Any = node.args[0]
        return Concat(()) if all(self.is_map(p, node) and shape(p)[1] for p in parts) else None

    def padding(self, node: Any) -> tuple[Padding, str] | None:
        """The sides and mode of an `F.pad` that a convolution could do itself."""
        if self._unary(node) != "pad":
            return None
        given = arguments(node, pad=None, mode="constant", value=None)
        if given is None or given["value"] or not _all_ints(sides := given["pad"]):
            return None
        if min(sides, default=0) < 0 or any(sides[4:]):
            return None
        left, right, top, bottom = (*sides, 0, 0, 0, 0)[:4]
        return (top, bottom, left, right), given["mode"].replace("constant", "zeros")

    def same_padding(self, node: Any) -> tuple[Pair | None, ...] | None:
        """The kernel, stride and dilation for which a node pads with zeros as TensorFlow does."""
        if self._unary(node) != "pad_same" or node.args[4] != 0:
            return None
        return tuple(map(pair, node.args[1:4]))


def _clamp(low: Any, high: Any) -> Activation | None:
    if _is_number(low) and low == 0 and high is None:
        return Activation("relu")
    if _is_number(low) and _is_number(high) and low <= high:
        return Activation("clamp", float(low), float(high))
    return None


def _pool(kind: str, given: dict[str, Any]) -> Pool | None:
    kernel, padding = pair(given["kernel_size"]), pair(given["padding"])
    stride = pair(given["stride"]) if given["stride"] else kernel
    if kernel is None or stride is None or padding is None:
        return None
    return Pool((), kind, kernel, stride, padding, bool(given["ceil_mode"]))
