"""Rules for products of two activations, and for attention however it is written."""

import functools
import inspect
import math
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.frontend.fixed.layers import combine, linear, reduce
from convswap.frontend.fixed.maps import Constant, Map, Value, Writer, numbers
from convswap.frontend.fusion.canonical.maps import Unsupported
from convswap.ir.ops.products import Attention, MatMul, Strided
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Scores:
    """What a map holds if it is `left @ right`, scaled, biased and perhaps softmaxed.

    If the next product takes it whole, that is attention, and the steps so far are left unread.
    """

    index: Tensor
    left: Value
    right: Value
    scale: float = 1.0
    bias: Constant | None = None
    normalised: bool = False


def matmul(w: Writer, a: Any, b: Any) -> Value:
    if isinstance(b, Constant) and b.value.dim() == 2 and isinstance(a, Value):
        return linear(w, a, w.computed(torch.t, b))
    a, b = w.value_of(a), w.value_of(b)
    if min(len(a.shape), len(b.shape)) < 2:
        raise Unsupported("has no kernel for vectors")
    for weights, values, back in ((a, b, False), (_transposed(b), _transposed(a), True)):
        if (found := w.scores.get(weights.maps)) and found.normalised and _same(weights, found):
            keys = _transposed(found.right)
            result = _attend(w, found.left, keys, values, found.scale, found.bias, zeros=False)
            return _transposed(result) if back else result
    stack = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (_stacked(each, stack) for each in (a, b))
    # The lanes go along whichever side of the result lies adjacent already, or else the longer one.
    sides = [((_strided(x) or _NOWHERE).steps[-1] == 1, x.shape[-1]) for x in (b, _transposed(a))]
    turned = sides[1] > sides[0]
    left, right = (_transposed(b), _transposed(a)) if turned else (a, b)
    operands = [_operand(w, left), _operand(w, right, adjacent=True)]
    result = _product(w, MatMul, operands, operands[1][1], left.shape[-2])
    result = _transposed(result) if turned else result
    w.scores[result.maps] = Scores(result.index, a, b)
    return result


def adjusted(w: Writer, name: str, a: Any, b: Any, result: Value) -> Value:
    """Notes if `result` is scores that have been scaled, or that have had a constant added."""
    if name in ("add", "mul") and not isinstance(a, Value):
        a, b = b, a
    found = w.scores.get(a.maps) if isinstance(a, Value) else None
    if not found or found.normalised or result.shape != a.shape:
        return result
    if torch.equal(a.index.flatten(), found.index.flatten()):  # they may have been reshaped
        shape = tuple(found.index.shape)
        found = replace(found, index=result.index.reshape(shape))
        if name in ("mul", "div") and type(b) in (int, float) and b and found.bias is None:
            factor = b if name == "mul" else 1 / b
            w.scores[result.maps] = replace(found, scale=found.scale * factor)
        elif name == "add" and isinstance(b, Constant):
            b = b if a.shape == shape else w.computed(_reshaped, b, a.shape, shape)
            bias = b if found.bias is None else w.computed(torch.add, found.bias, b)
            w.scores[result.maps] = replace(found, bias=bias)
    return result


def _reshaped(bias: Tensor, whole: Sequence[int], shape: Sequence[int]) -> Tensor:
    return bias.expand(whole).reshape(shape)


def softmax(w: Writer, x: Value, dim: int, log: bool = False) -> Value:
    found = w.scores.get(x.maps)
    over_keys = found and not found.normalised and dim in (-1, len(x.shape) - 1) and _same(x, found)
    map_, axis = w.along(x, x.axes(dim))
    result = replace(x, maps=(w.emit("map_softmax", map_.shape, map_, axis, log),))
    if found and over_keys and not log:
        w.scores[result.maps] = replace(found, index=result.index, normalised=True)
    return result


def _same(value: Value, scores: Scores) -> bool:
    return torch.equal(value.index, scores.index)


def _scaled_dot_product(
    w: Writer,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    query, key, value = map(w.value_of, (query, key, value))
    if dropout_p or enable_gqa:
        raise Unsupported("has no kernel for its arguments")
    for each in (query, key, value):
        each.axes((-2, -1))
    if is_causal:
        attn_mask = w.literal(torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril())
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if not isinstance(attn_mask, Value):
        bias = attn_mask and w.computed(_as_bias, attn_mask)
        return _attend(w, query, key, value, scale, bias, zeros=True)
    if not attn_mask.dtype.is_floating_point:
        raise Unsupported("has no kernel for a mask that depends on the input")
    scores = combine(w, "mul", matmul(w, query, _transposed(key)), scale)
    biased = combine(w, "add", scores, attn_mask).known_as(-1, torch.float32)
    return matmul(w, softmax(w, biased, -1), value)


def _as_bias(mask: Tensor, hides: bool = False) -> Tensor:
    return torch.where(mask != hides, 0.0, -math.inf) if mask.dtype == torch.bool else mask


def _multi_head(w: Writer, *args: Any, **kwargs: Any) -> tuple[Value, Value | None]:
    """`nn.MultiheadAttention`, whose tensors are `[token, image, feature]`."""
    bound = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    inputs = [w.value_of(each) for each in (given.query, given.key, given.value)]
    extras = (given.bias_k, given.add_zero_attn, given.static_k, given.static_v)
    masks = (given.attn_mask, given.key_padding_mask)
    constant = not any(isinstance(mask, Value) for mask in masks)
    batched = all(x.batch_axis in (1, -1) and len(x.shape) == 3 for x in inputs)
    if any(extras) or (given.training and given.dropout_p) or not (constant and batched):
        raise Unsupported("has no kernel for its arguments")
    heads, split = given.num_heads, []
    for part, x in enumerate(inputs):
        own = (given.q_proj_weight, given.k_proj_weight, given.v_proj_weight)[part]
        weight = given.in_proj_weight and w.computed(_third, given.in_proj_weight, part)
        bias = given.in_proj_bias and w.computed(_third, given.in_proj_bias, part)
        y = linear(w, x.viewed(lambda index: index.transpose(0, 1)), weight or own, bias)
        split.append(y.viewed(lambda index: index.unflatten(2, (heads, -1)).transpose(1, 2)))
    query, key, value = split
    bias = w.computed(_both_masks, *masks, heads) if any(masks) else None
    scale = query.shape[-1] ** -0.5
    attended = _attend(w, query, key, value, scale, bias, zeros=not given.need_weights)
    joined = attended.viewed(lambda index: index.transpose(1, 2).flatten(2))
    result = linear(w, joined, given.out_proj_weight, given.out_proj_bias)
    weights = None
    if given.need_weights:  # which is the default, though they are seldom read
        scores = combine(w, "mul", matmul(w, query, _transposed(key)), scale)
        weights = softmax(w, combine(w, "add", scores, bias) if bias else scores, -1)
        weights = reduce(w, "mean", weights, 1, False) if given.average_attn_weights else weights
    return result.viewed(lambda index: index.transpose(0, 1)), weights


def _third(joined: Tensor, part: int) -> Tensor:
    return joined.chunk(3)[part]


def _both_masks(pairs: Tensor | None, keys: Tensor | None, heads: int) -> Tensor:
    parts = [] if keys is None else [keys[:, None, None]]
    if pairs is not None:
        parts.append(pairs.unflatten(0, (-1, heads)) if pairs.dim() == 3 else pairs)
    return functools.reduce(torch.add, (_as_bias(each, hides=True) for each in parts))


def _einsum(w: Writer, equation: str, *operands: Any) -> Value:
    """Of two tensors, as a matrix product."""
    first, second = map(w.value_of, operands[0] if len(operands) == 1 else operands)
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        raise Unsupported("has a kernel only for an equation with ->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)

    def named(letters: str, rank: int) -> str:
        return letters.replace("...", spare[: rank - len(letters) + 3][::-1])

    a, b = map(named, terms.split(","), (len(first.shape), len(second.shape)))
    result = named(result, w.result.dim())
    stack, rows, columns = (
        [c for c in result if (c in a, c in b) == own] for own in ((1, 1), (1, 0), (0, 1))
    )
    summed = [letter for letter in a if letter not in result]
    if sorted(a) != sorted(stack + rows + summed) or sorted(b) != sorted(stack + summed + columns):
        raise Unsupported("has a kernel only for a matrix product")

    def matrices(x: Value, letters: str, down: list[str], across: list[str]) -> Value:
        index = x.index.permute(*map(letters.index, stack + down + across))
        lead, rest = index.shape[: len(stack)], index.shape[len(stack) :]
        return replace(x, index=index.reshape(*lead, math.prod(rest[: len(down)]), -1))

    product = matmul(w, matrices(first, a, rows, summed), matrices(second, b, summed, columns))
    order = stack + rows + columns
    sizes = [w.result.shape[result.index(letter)] for letter in order]
    return product.viewed(lambda index: index.reshape(sizes).permute(*map(order.index, result)))


def _attend(
    w: Writer, q: Value, k: Value, v: Value, scale: float, bias: Constant | None, zeros: bool
) -> Value:
    stack = torch.broadcast_shapes(*(each.shape[:-2] for each in (q, k, v)))
    q, k, v = (_transposed(_stacked(each, stack)) for each in (q, k, v))
    operands = [_operand(w, q, adjacent=True), _operand(w, k), _operand(w, v)]
    by_key = bias and w.computed(_by_key, bias)
    build = partial(Attention, scale=scale, zeros_if_masked=zeros)
    return _transposed(_product(w, build, operands, operands[0][1], v.shape[-2], bias=by_key))


def _by_key(bias: Tensor) -> Tensor:
    return torch.atleast_2d(bias).mT.contiguous()


def _product(
    w: Writer,
    kind: Callable[..., Any],
    operands: Sequence[tuple[Map, Strided]],
    like: Strided,
    rows: int,
    **constants: Constant | None,
) -> Value:
    """The result's axes lie in the order of those of `like`, which the next layer will expect."""
    sizes = (*like.sizes[:-2], rows, like.sizes[-1])
    last = len(sizes) - 1
    order = [*sorted(range(last), key=lambda axis: -(like.steps[axis] or math.inf)), last]
    index = numbers([sizes[axis] for axis in order]).movedim(tuple(range(len(order))), tuple(order))
    pixels = math.prod(sizes[axis] for axis in order[order.index(last - 1) + 1 :])
    shape = (index.numel() // pixels, 1, pixels)
    maps, views = zip(*operands, strict=True)
    build = partial(kind, operands=views, result=Strided(sizes, index.stride()), shape=shape)
    return Value((w.emit("map_operation", shape, build, *maps, kwargs=constants),), index)


def _operand(w: Writer, x: Value, adjacent: bool = False) -> tuple[Map, Strided]:
    """Where it lies, or else a dense copy. With `adjacent`, its columns must be."""
    view = _strided(x)
    if view is None or (adjacent and view.steps[-1] != 1):
        x = replace(x)
        w.relocate(x, range(len(x.shape)), (math.prod(x.shape[:-1]), 1, x.shape[-1]))
        return x.maps[0], Strided.dense(*x.shape)
    return x.maps[0], view


def _strided(x: Value) -> Strided | None:
    if len(x.maps) != 1 or x.constants:
        return None
    corner = (0,) * len(x.shape)
    start = int(x.index[corner])
    nexts = (x.index.narrow(axis, min(1, n - 1), 1)[corner] for axis, n in enumerate(x.shape))
    steps = [int(each) - start for each in nexts]
    view = Strided(x.shape, (*steps[:-1], steps[-1] if x.shape[-1] > 1 else 1), start)
    try:
        view.check((1, x.maps[0].size, 1, 1))
    except InputError:
        return None
    return view if torch.equal(view.of(numbers((1, x.maps[0].size)))[0], x.index) else None


def _transposed(x: Value) -> Value:
    return x.viewed(lambda index: index.mT)


def _stacked(x: Value, stack: Sequence[int]) -> Value:
    return x.viewed(lambda index: index.expand(*stack, -1, -1))


_NOWHERE = Strided((1,), (0,))
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("matmul", "bmm", "mm"), matmul),
    "einsum": _einsum,
    "scaled_dot_product_attention": _scaled_dot_product,
    "multi_head_attention_forward": _multi_head,
}
