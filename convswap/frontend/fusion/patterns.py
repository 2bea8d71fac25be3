"""What can be said of one graph node, and how scales and shifts fold into constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from convswap.frontend.capture.flow import Flow, evaluate, operation_of, traced_tensor
from convswap.ir.activations import is_number

_ALIASES = {
    "multiply": "mul",
    "subtract": "sub",
    "rtruediv": "rdiv",
    "negative": "neg",
    **dict.fromkeys(("divide", "true_divide", "truediv"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
}


def name_of_node(node: fx.Node) -> str:
    name = operation_of(node)
    return _ALIASES.get(name, name)


def is_functional(node: fx.Node) -> bool:
    return node.meta["traced"].target.startswith("torch.nn.functional.")


def arguments(node: fx.Node, **defaults: Any) -> dict[str, Any] | None:
    """The arguments after the first, by name. None if there are others than these."""
    if not node.args or len(node.args) > len(defaults) + 1 or not set(node.kwargs) <= set(defaults):
        return None
    return {**defaults, **dict(zip(defaults, node.args[1:], strict=False)), **node.kwargs}


def shape(node: Any) -> tuple[int, ...]:
    value = traced_tensor(node)
    return () if value is None else value.shape


def is_map(node: Any, like: fx.Node, flow: Flow) -> bool:
    """Whether `node` is a batch of feature maps with the dtype of `like`, itself one."""
    value, other = traced_tensor(node), traced_tensor(like)
    if value is None or other is None or node not in flow.data:
        return False
    same = value.dtype == other.dtype and len(value.shape) == len(other.shape) == 4
    return same and value.dtype.is_floating_point and like not in flow.barriers


def is_constant(argument: Any, flow: Flow) -> bool:
    return not isinstance(argument, fx.Node) or argument in flow.constants


@dataclass(frozen=True)
class Affine:
    """`source * scale + shift` per channel, where `terms(*constants)` gives scale and shift."""

    source: fx.Node
    constants: tuple[Any, ...]
    terms: Callable[..., tuple[Any, Any]]


_ARITHMETIC_TERMS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "add": lambda c: (1, c),
    "sub": lambda c: (1, -c),
    "rsub": lambda c: (-1, c),
    "mul": lambda c: (c, 0),
    "div": lambda c: (1 / c, 0),
}


def affine_of(node: fx.Node, flow: Flow) -> Affine | None:
    name = name_of_node(node)
    if name == "batch_norm":
        return _batch_norm(node, flow)
    source: Any = node.args[0] if node.args else None
    if name == "neg" and arguments(node) == {} and is_map(source, node, flow):
        return Affine(source, (), lambda: (-1, 0))
    if name not in _ARITHMETIC_TERMS or len(node.args) != 2 or node.kwargs:
        return None
    source, constant = node.args
    if name in ("add", "mul") and is_constant(source, flow):
        source, constant = constant, source
    if not is_map(source, node, flow) or shape(source) != shape(node):
        return None
    if (is_number(constant) and (constant or name != "div")) or _per_channel(constant, flow):
        return Affine(source, (constant,), _ARITHMETIC_TERMS[name])
    return None


def _per_channel(constant: Any, flow: Flow) -> bool:
    if traced_tensor(constant) is None or not is_constant(constant, flow):
        return False
    batch, _, height, width = (1, 1, 1, 1, *shape(constant))[-4:]
    return batch == height == width == 1


def _batch_norm(node: fx.Node, flow: Flow) -> Affine | None:
    names = ("running_mean", "running_var", "weight", "bias", "training", "momentum")
    given = arguments(node, **dict.fromkeys(names), eps=1e-5)
    if given is None or not is_functional(node):
        return None
    source: Any = node.args[0]
    constant = not given["training"] and all(is_constant(each, flow) for each in given.values())
    if not (constant and is_map(source, node, flow)):
        return None
    return Affine(source, tuple(given[n] for n in (*names[:4], "eps")), _batch_norm_terms)


def _batch_norm_terms(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


@torch.no_grad()
def folded_weights(
    module: nn.Module, weight_node: fx.Node, bias_node: fx.Node | None, affines: Sequence[Affine]
) -> tuple[Tensor, Tensor | None]:
    weight, bias = evaluate((weight_node, bias_node), module)
    dtype = weight.dtype
    if affines:
        scale, shift = _compose(module, affines, weight.shape[0], weight.device)
        bias = shift if bias is None else bias * scale + shift
        weight = weight * scale.to(torch.promote_types(dtype, torch.float32)).view(-1, 1, 1, 1)
    return _flush(weight, dtype, in_place=bool(affines)), None if bias is None else _flush(
        bias, dtype
    )


@torch.no_grad()
def scale_and_shift(
    module: nn.Module,
    affines: Sequence[Affine],
    channels: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    scale, shift = _compose(module, affines, channels, device)
    return _flush(scale, dtype), _flush(shift, dtype)


def _compose(
    module: nn.Module, affines: Sequence[Affine], channels: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    def widen(constant: Any) -> Any:
        return constant.flatten().to(scale) if isinstance(constant, Tensor) else constant

    precision = torch.float32 if device.type == "mps" else torch.float64
    scale = torch.ones(channels, dtype=precision, device=device)
    shift = torch.zeros_like(scale)
    for affine in affines:
        factor, offset = affine.terms(*map(widen, evaluate(affine.constants, module)))
        scale, shift = scale * factor, shift * factor + offset
    return scale, shift


def _flush(constant: Tensor, dtype: torch.dtype, in_place: bool = False) -> Tensor:
    """Zero what is subnormal, or would make a product so: CPUs are many times slower on those."""
    limits = torch.finfo(torch.promote_types(dtype, torch.float32))
    flushed = torch.hardshrink(
        constant, limits.tiny / limits.eps, out=constant if in_place else None
    )
    return flushed.to(dtype).contiguous()
