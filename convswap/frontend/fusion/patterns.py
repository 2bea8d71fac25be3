"""What can be said of one graph node, and how scales and shifts fold into constants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from convswap.frontend.capture.flow import evaluate, operation_of, traced_tensor
from convswap.ir.activations import is_number
from convswap.ir.ops.base import Chain

_ALIASES = {
    "multiply": "mul",
    "subtract": "sub",
    "rtruediv": "rdiv",
    "negative": "neg",
    **dict.fromkeys(("divide", "true_divide", "truediv"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # which torch also takes


def name_of_node(node: fx.Node) -> str:
    name = operation_of(node)
    return _ALIASES.get(name, name)


def is_functional(node: fx.Node) -> bool:
    return node.meta["traced"].target.startswith("torch.nn.functional.")


def arguments(node: fx.Node, **defaults: Any) -> dict[str, Any] | None:
    """The arguments after the first, by name. None if there are others than these."""
    named = {_NUMPY_KEYWORDS.get(name, name): value for name, value in node.kwargs.items()}
    if not node.args or len(node.args) > len(defaults) + 1 or not set(named) <= set(defaults):
        return None
    return {**defaults, **dict(zip(defaults, node.args[1:], strict=False)), **named}


def shape(node: Any) -> tuple[int, ...]:
    value = traced_tensor(node)
    return () if value is None else value.shape


def size_read(node: Any) -> tuple[fx.Node, int] | None:
    """The tensor and the axis, if the node is `tensor.size(axis)`."""
    if not isinstance(node, fx.Node) or (node.op, node.target) != ("call_method", "size"):
        return None
    return node.args if len(node.args) == 2 else None  # type: ignore[return-value]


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


def affine_of(chain: Chain) -> Affine | None:
    name, args = chain.name, chain.args
    if name == "batch_norm":
        return _batch_norm(chain)
    if name == "neg" and chain.unary() is not None:
        return Affine(args[0], (), lambda: (-1, 0))
    if name not in _ARITHMETIC_TERMS or len(args) != 2 or chain.kwargs:
        return None
    source, constant = args[::-1] if name in ("add", "mul") and chain.is_constant(args[0]) else args
    if not (chain.is_map(source) and chain.is_constant(constant)):
        return None
    if traced_tensor(constant):
        fits = (1, 1, 1, 1, *shape(constant))[-4:] in ((1, 1, 1, 1), (1, shape(source)[1], 1, 1))
    else:
        fits = is_number(constant) and (constant or name != "div")
    return Affine(source, (constant,), _ARITHMETIC_TERMS[name]) if fits else None


def _batch_norm(chain: Chain) -> Affine | None:
    names = ("running_mean", "running_var", "weight", "bias", "training", "momentum")
    given = chain.unary(**dict.fromkeys(names), eps=1e-5) if chain.is_functional else None
    if given is None or given["training"] or not all(map(chain.is_constant, given.values())):
        return None
    return Affine(chain.args[0], tuple(given[n] for n in (*names[:4], "eps")), _batch_norm_terms)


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
    weight = _flush(weight, dtype, in_place=bool(affines))
    return weight, None if bias is None else _flush(bias, dtype)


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
    out = constant if in_place else None
    return torch.hardshrink(constant, limits.tiny / limits.eps, out=out).to(dtype).contiguous()
