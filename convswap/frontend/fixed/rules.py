"""What each torch operation that computes something becomes. A rule has torch's own signature."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from convswap.frontend.capture.operations import CONVOLUTIONS, same_sides
from convswap.frontend.fixed import products
from convswap.frontend.fixed.layers import combine, linear, reduce, unary
from convswap.frontend.fixed.maps import Constant, Map, Value, Writer, as_map
from convswap.frontend.fusion.canonical.maps import Unsupported
from convswap.ir.activations import ACTIVATION_NAMES, activation_called
from convswap.ir.ops.pool import REDUCTIONS

_LARGEST_INDEX = 2**22  # up to which division and its floor are exact
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "rdiv", "maximum", "minimum")
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}


def _require_real(w: Writer) -> None:
    if not w.result.is_floating_point():
        raise Unsupported("has no kernel for integers")


def _activation(w: Writer, x: Value, *args: Any, **kwargs: Any) -> Value:
    _require_real(w)
    name = w.name
    if name == "neg" or activation_called(name, args, kwargs):
        return unary(w, name, x, *args, **kwargs)
    if name == "pow" and args == (3,):
        return combine(w, "mul", unary(w, "square", x), x)
    raise Unsupported("has no kernel for its arguments")


def _arithmetic(w: Writer, a: Any, b: Any, *, alpha: float = 1, rounding_mode: Any = None) -> Any:
    if rounding_mode == "floor":
        return _divide_whole(w, a, b)
    _require_real(w)
    if rounding_mode is not None or alpha != 1:
        raise Unsupported("has no kernel for its arguments")
    return products.adjusted(w, w.name, a, b, combine(w, w.name, a, b))


def _divide_whole(w: Writer, a: Value, b: int) -> Value:
    w.require_exact(a)
    if a.dtype.is_floating_point or type(b := _in_dtype_of(a, b)) is not int or b < 1:
        raise Unsupported("has a kernel only for indices over a positive whole number")
    quotient = combine(w, "map_floor_divide", a, b)
    rest = w.name in ("remainder", "mod")
    return combine(w, "sub", a, combine(w, "mul", quotient, b)) if rest else quotient


def _in_dtype_of(x: Value, number: Any) -> Any:
    """Beside a tensor of integers, torch wraps a whole number round to that tensor's range."""
    if type(number) is not int or x.dtype.is_floating_point or x.dtype == torch.bool:
        return number
    return int(torch.tensor(number, device="cpu").to(x.dtype))


def _compare(w: Writer, a: Any, b: Any) -> Value:
    name = w.name
    if not isinstance(a, Value):
        name, a, b = _MIRRORED[name], b, a
    for each in (each for each in (a, b) if isinstance(each, Value)):
        w.require_exact(each)
    b = _in_dtype_of(a, b)
    # In the tensor's own order, in which parity compares what a choice was made from.
    w.relocate(a, range(len(a.shape)), (math.prod(a.shape[:-2]), *(1, *a.shape)[-2:]))
    return combine(w, f"map_{name}", a, b, first_leads=True)


def _logic(w: Writer, a: Value, b: Any = None) -> Value:
    if w.result.dtype != torch.bool or a.dtype != torch.bool:
        raise Unsupported("has a kernel only for bool")
    if b is None:
        return combine(w, "rsub", a, 1)
    return combine(w, "minimum" if "and" in w.name else "maximum", a, b)


def _where(w: Writer, condition: Any, chosen: Any, otherwise: Any) -> Value:
    if w.traced.op == "call_method" and w.name == "where":
        condition, chosen = chosen, condition
    _require_real(w)
    truth = w.value_of(condition)
    first = combine(w, "map_if", w.value_of(chosen), truth)
    return combine(w, "add", first, combine(w, "map_unless", w.value_of(otherwise), truth))


def _masked_fill(w: Writer, x: Any, mask: Any, value: Any) -> Value:
    return _where(w, mask, value, x)


def _cast(w: Writer, x: Any, *_: Any, **__: Any) -> Any:
    given, wanted = x.dtype, w.result.dtype
    if wanted == torch.bool and given != torch.bool:
        return combine(w, "map_ne", x, 0)
    fits = not given.is_floating_point and torch.promote_types(given, wanted) == wanted
    if not (wanted == torch.float32 or fits):
        raise Unsupported(f"has no kernel from {given} to {wanted}")
    return x


# Along axes


def _reduction(w: Writer, x: Value, dim: Any = (), keepdim: bool = False, **rest: Any) -> Value:
    _require_real(w)
    return reduce(w, w.name, x, rest.get("axis", dim), rest.get("keepdims", keepdim))


def _variance(
    w: Writer,
    x: Value,
    dim: Any = (),
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Value:
    count = math.prod(x.shape[axis] for axis in x.axes(dim))
    gaps = combine(w, "sub", x, reduce(w, "mean", x, dim, True)).known_as(x.batch_axis, x.dtype)
    total = reduce(w, "sum", unary(w, "square", gaps), dim, keepdim)
    lost = int(unbiased) if correction is None else correction
    variance = combine(w, "div", total, count - lost)
    return variance if w.name == "var" else unary(w, "sqrt", variance)


def _norm(
    w: Writer, x: Value, p: Any = "fro", dim: Any = (), keepdim: bool = False, **rest: Any
) -> Value:
    if (p := rest.pop("ord", p)) not in (1, 2, "fro") or any(rest.values()):
        raise Unsupported("has a kernel only for p of 1 or 2")
    takes_matrices = "linalg" in w.traced.target and "vector" not in w.name
    if takes_matrices and p != "fro" and len(x.axes(dim)) > 1:
        raise Unsupported("has no kernel for a matrix norm")
    total = reduce(w, "sum", unary(w, "abs" if p == 1 else "square", x), dim, keepdim)
    return total if p == 1 else unary(w, "sqrt", total)


def _normalize(
    w: Writer, x: Value, p: Any = 2, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Value:
    return combine(w, "div", x, unary(w, "clamp_min", _norm(w, x, p, dim, True), eps))


def _softmax(w: Writer, x: Any, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
    return products.softmax(w, x, dim, w.name == "log_softmax")


def _layer_norm(w: Writer, x: Value, normalized_shape: Any, *args: Any, **kwargs: Any) -> Value:
    centred = w.name == "layer_norm"
    names = ("weight", "bias", "eps") if centred else ("weight", "eps")
    given = dict(zip(names, args, strict=False)) | kwargs
    if (eps := given.get("eps")) is None:
        eps = 1e-5 if centred else torch.finfo(torch.float32).eps
    map_, axis = w.along(x, x.axes(range(-len(normalized_shape), 0)))
    gains = (g and w.computed(torch.flatten, g) for g in map(given.get, ("weight", "bias")))
    settings = (axis, map_.shape[axis - 1], eps, centred, *gains)
    return replace(x, maps=(w.emit("map_layer_norm", map_.shape, map_, *settings),))


def _batch_norm(w: Writer, x: Value, *args: Any, **kwargs: Any) -> Value:
    map_ = w.features_first(x, x.axes(1)[0])
    return replace(x, maps=(w.emit("batch_norm", map_.shape, map_, *args, kwargs=kwargs),))


# Choices


def _rows(w: Writer, x: Value, axis: int) -> Map:
    """In the tensor's own order, with `axis` down the rows."""
    return w.in_order(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def _top_k(
    w: Writer, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    (axis,) = x.axes(dim)
    if x.shape[axis] > _LARGEST_INDEX:
        raise Unsupported(f"has no kernel for more than {_LARGEST_INDEX:,} values")
    w.require_exact(x)
    rows, shape = _rows(w, x, axis), (*x.shape[:axis], k, *x.shape[axis + 1 :])
    on_map = (rows.shape[0], k, rows.shape[2])
    indices = w.emit("map_top_k", on_map, rows, k, largest)
    values = w.emit("map_take", on_map, rows, indices)
    return Value.of(values, shape), Value.of(indices, shape)


def _extreme(w: Writer, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    kind = "max" if "max" in w.name else "min"
    if isinstance(dim, Value | Constant):
        return combine(w, f"{kind}imum", x, dim)
    _, indices = _top_k(w, x, 1, dim, kind == "max")
    indices = indices if keepdim else indices.viewed(lambda index: index.squeeze(dim))
    if w.name.startswith("arg"):
        return indices
    return reduce(w, f"a{kind}", x, dim, keepdim), indices


def _gather(w: Writer, x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Value:
    x, index = w.value_of(x), w.value_of(index)
    (axis,) = x.axes(dim)
    w.require_exact(index)
    within = tuple(slice(None if a == axis else size) for a, size in enumerate(index.shape))
    maps = _rows(w, x.viewed(lambda numbers: numbers[within]), axis), _rows(w, index, axis)
    return Value.of(w.emit("map_take", maps[1].shape, *maps), index.shape)


# Layers that take a batch of maps or sequences as it is


def _on_maps(w: Writer, x: Value, *args: Any, **kwargs: Any) -> Value:
    _require_real(w)
    given, result = x.shape[1:], tuple(w.result.shape[1:])
    if x.batch_axis or x.shape[0] != 1 or len(given) not in (2, 3):
        raise Unsupported("has a kernel only for a batch of maps or sequences")
    source: Any = w.in_order(x, as_map(given))
    if len(given) == 2:
        source = w.add("call_method", "flatten", source, 2, like=given)
    call = (w.traced.op, w.traced.target, source, *args)
    ref = w.add(*call, kwargs=kwargs, like=result, scope=w.traced.scope)
    if len(given) == 2:
        ref = w.add("call_method", "unsqueeze", ref, 2, like=as_map(result))
    return Value.of(Map(ref, as_map(result)), w.result.shape)


def _pad(
    w: Writer, x: Value, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Value:
    if not any(pad):
        return x
    plain = len(x.shape) == 4 and x.shape[0] == 1 and not x.batch_axis and not any(pad[4:])
    if mode != "constant" or (plain and min(pad) >= 0 and x.maps[0].shape == x.shape[1:]):
        w.traced = replace(w.traced, target="torch.nn.functional.pad")
        return _on_maps(w, x, pad, mode, value)
    x.axes([-1 - i // 2 for i, side in enumerate(pad) if side])
    whole, (index, fill) = w.join([x, w.value_of(value or 0.0)])
    return replace(whole, index=torch.nn.functional.pad(index, pad, value=int(fill)))


def _pad_same(
    w: Writer, x: Value, kernel_size: Any, stride: Any, dilation: Any, value: float
) -> Value:
    return _pad(w, x, same_sides(x.shape, kernel_size, stride, dilation), "constant", value)


_ON_MAPS = (
    *CONVOLUTIONS,
    *("interpolate", "pixel_shuffle", "group_norm", "instance_norm", "prelu"),
    *(f"{a}{kind}_pool{n}d" for a in ("", "adaptive_") for kind in ("max", "avg") for n in (1, 2)),
)
RULES: dict[str, Any] = {
    **dict.fromkeys((*ACTIVATION_NAMES, "neg"), _activation),
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(("floor_divide", "floordiv", "remainder", "mod"), _divide_whole),
    **dict.fromkeys(_MIRRORED, _compare),
    **dict.fromkeys(("and", "or", "invert", "logical_and", "logical_or", "logical_not"), _logic),
    **dict.fromkeys(("to", "type", "float", "long", "int", "bool"), _cast),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("var", "std"), _variance),
    **dict.fromkeys(("norm", "vector_norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), _extreme),
    **dict.fromkeys(_ON_MAPS, _on_maps),
    **products.RULES,
    "where": _where,
    "masked_fill": _masked_fill,
    "addcmul": lambda w, x, a, b: combine(w, "add", x, combine(w, "mul", a, b)),
    "normalize": _normalize,
    "batch_norm": _batch_norm,
    "linear": linear,
    "topk": _top_k,
    "gather": _gather,
    "pad": _pad,
    "pad_same": _pad_same,
}
