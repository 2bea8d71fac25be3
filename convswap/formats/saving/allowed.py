"""The operations that a file may name, and a bound on what each would allocate.

None of them reads a file, draws a random number, takes a function or reaches raw memory. Names may
be added, and never removed.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convswap.frontend.capture.operations import function_named
from convswap.frontend.capture.structure import flatten
from convswap.frontend.capture.trace import leaves_in, map_argument
from convswap.support.errors import InputError

Bound = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], int]

_TORCH, _METHOD, _FUNCTIONAL = "torch.", "torch.Tensor.", "torch.nn.functional."
_LARGEST_EXPONENT = 64
_LARGEST_WINDOW = 1024


def _arguments_size(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    # An empty tensor's other sizes can be anything, and a reduction would bring them out.
    return sum(math.prod(max(n, 1) for n in t.shape) for t in leaves_in((args, kwargs), Tensor))


def _broadcast_size(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    shapes = (reversed(tensor.shape) for tensor in leaves_in((args, kwargs), Tensor))
    return math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1)))


def _size_on_meta(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """Exact for any operation, but torch takes seconds to import what it needs for this."""

    def emptied(leaf: Any) -> Any:
        if isinstance(leaf, torch.device) or (
            type(leaf) is str and leaf.startswith(("cpu", "cuda"))
        ):
            return torch.device("meta")
        return leaf.to("meta") if isinstance(leaf, Tensor) else leaf

    args, kwargs = map_argument(emptied, (args, kwargs))
    with torch.device("meta"):
        return _arguments_size(None, [function(*args, **kwargs)], {})


def _size_by_empty_batch(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    try:
        x, functional = args[0], torch.nn.functional
        if function is functional.pad and len(args[1] if args[1:] else kwargs["pad"]) > 6:
            return _size_on_meta(function, args, kwargs)  # padding would fill the empty batch
        if x.dim() == 4 or (function is functional.linear and x.dim() > 1):
            return len(x) * _arguments_size(None, [function(x[:0], *args[1:], **kwargs)], {})
    except (RuntimeError, LookupError):
        pass
    return _size_on_meta(function, args, kwargs)


def _size_of_sliding(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """These become generated code, whose offsets a huge stride overflows on even a tiny map."""
    geometry = args[1:6], [value for key, value in kwargs.items() if key != "groups"]
    if any(abs(number) > _LARGEST_WINDOW for number in flatten(geometry, int)[0]):
        raise InputError("it declares an absurd size of window, stride, padding or dilation")
    return _size_by_empty_batch(function, args, kwargs)


def _size_of_indexing(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    if all(index is None or type(index) in (int, slice, type(...)) for index in indices):
        return 0  # a view, or one of a tuple's parts
    return _size_on_meta(function, args, kwargs)


def _size_of_filled(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """The value may be a tensor, which has none on the meta device."""

    def as_number(leaf: Any) -> Any:
        return leaf.item() if isinstance(leaf, Tensor) and leaf.numel() == 1 else leaf

    return _size_on_meta(function, *map_argument(as_number, (args, kwargs)))


def _size_of_view(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    return _arguments_size(None, [function(*args, **kwargs)], {})


def _size_of_parts(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """Each part is an object of some hundred bytes, however little it holds."""
    counts = [n for n in (*args[1:], *kwargs.values()) if type(n) is int and not args[0].numel()]
    return _arguments_size(None, args, kwargs) + 64 * max([*args[0].shape, *counts], default=0)


def _size_times_window(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    window = max((n for n in (*args, *kwargs.values()) if type(n) is int), default=1)
    return _arguments_size(None, args, kwargs) * window


def _size_of_number(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    if kwargs or not all(type(n) in (bool, int, float) and abs(n) <= 2**63 for n in args):
        raise InputError("it takes numbers of at most 64 bits")
    if function.__name__ in ("pow", "round") and any(abs(n) > _LARGEST_EXPONENT for n in args[1:]):
        raise InputError("its exponent is too large")
    return 0


def _named(homes: Sequence[str], words: str, bound: Bound) -> dict[str, Bound]:
    return {home + word: bound for home in homes for word in words.split()}


_EVERYWHERE = (_TORCH, _METHOD, _FUNCTIONAL)
_ELEMENTWISE = """
    abs add ceil celu clamp clamp_max clamp_min clip cos div elu eq erf exp floor floor_divide ge
    gelu gt hardshrink hardsigmoid hardswish hardtanh le leaky_relu lerp log log1p log2 logical_and
    logical_not logical_or logsigmoid lt masked_fill maximum minimum mish mul nan_to_num ne neg pow
    reciprocal relu relu6 remainder round rsqrt rsub selu sigmoid sign silu sin softplus softshrink
    softsign sqrt square sub tanh tanhshrink threshold true_divide addcmul addcdiv bitwise_and
    bitwise_not bitwise_or negative multiply divide subtract
"""
_OPERATORS = """
    __add__ __radd__ __iadd__ __sub__ __rsub__ __isub__ __mul__ __rmul__ __imul__ __div__ __rdiv__
    __idiv__ __truediv__ __rtruediv__ __itruediv__ __floordiv__ __rfloordiv__ __mod__ __pow__
    __rpow__ __ipow__ __neg__ __abs__ __invert__ __and__ __or__ __eq__ __ne__ __lt__ __le__ __gt__
    __ge__ copy_ fill_ zero_
"""
_NOT_GROWING = """
    amax amin argmax argmin batch_norm cat channel_shuffle clone concat concatenate contiguous
    cumsum detach flatten flip glu group_norm instance_norm layer_norm log_softmax logsumexp mean
    movedim narrow norm normalize ones_like permute pixel_shuffle pixel_unshuffle prelu prod ravel
    reshape reshape_as rms_norm roll select softmax sort squeeze squeeze_ stack std std_mean sum
    swapaxes t topk transpose tril triu unflatten unsqueeze unsqueeze_ var var_mean view view_as
    zeros_like full_like moveaxis swapdims any all tolist
"""
_TYPES_AND_SIZES = "to type_as float double half bfloat16 long int bool size dim numel"
_BATCHED = "linear adaptive_avg_pool2d adaptive_max_pool2d interpolate"
_SLIDING = "conv2d conv_transpose1d conv_transpose2d max_pool2d avg_pool2d lp_pool2d pad unfold"
_OTHERS = """
    arange linspace zeros ones full eye new_zeros new_ones new_full repeat tile gather index_select
    matmul __matmul__ mm bmm addmm baddbmm outer einsum meshgrid where conv1d conv3d max_pool1d
    avg_pool1d adaptive_avg_pool1d embedding scaled_dot_product_attention adaptive_max_pool1d
    max_pool3d avg_pool3d adaptive_avg_pool3d adaptive_max_pool3d repeat_interleave
    multi_head_attention_forward
"""
_NUMBERS = "add sub mul truediv floordiv mod pow and_ or_ eq ne lt le gt ge neg pos abs"

# Not every word exists in every home: `allowed_function` looks.
_BOUNDS: dict[str, Bound] = {
    **_named(_EVERYWHERE, f"{_ELEMENTWISE} max min", _broadcast_size),
    **_named(_EVERYWHERE, "_ ".join([*_ELEMENTWISE.split(), ""]), _broadcast_size),
    **_named([_METHOD], _OPERATORS, _broadcast_size),
    **_named(_EVERYWHERE, _NOT_GROWING, _arguments_size),
    **_named([_METHOD], _TYPES_AND_SIZES, _arguments_size),
    **_named([_METHOD, _TORCH, "torch.functional."], "chunk split unbind", _size_of_parts),
    **_named([_METHOD], "expand expand_as unfold", _size_of_view),
    **_named([_FUNCTIONAL], _BATCHED, _size_by_empty_batch),
    **_named([_FUNCTIONAL], _SLIDING, _size_of_sliding),
    **_named(_EVERYWHERE, _OTHERS, _size_on_meta),
    **_named(["torch.linalg.", "torch.functional."], "vector_norm norm", _arguments_size),
    **_named(["torch.functional."], "einsum meshgrid", _size_on_meta),
    "torch.nn.functional.local_response_norm": _size_times_window,
    **_named(["operator."], _NUMBERS, _size_of_number),
    **_named(["math."], "ceil floor trunc", _size_of_number),
    **_named(["convswap."], "expect expect_length view_attribute", _arguments_size),
    **_named([_TORCH], "tensor as_tensor", _arguments_size),
    "torch.full": _size_of_filled,
    "operator.getitem": _size_of_indexing,
    "convswap.assign": _size_of_indexing,
    "convswap.pad_same": _size_of_sliding,
    "convswap.round": _size_of_number,
    "torch._assert": _arguments_size,
}
# torch's own forms of these skip the checks that the functional ones make.
for _unchecked in ("batch_norm", "instance_norm", "embedding"):
    del _BOUNDS[_TORCH + _unchecked]


def allowed_function(name: str) -> Callable[..., Any]:
    if name not in _BOUNDS:
        raise InputError(f"the operation {name[:80]!r} is not among those that a file may hold")
    return function_named(name)


def most_elements(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """No fewer than the operation would return, found without allocating them."""
    if name.startswith(_METHOD) and not (args and isinstance(args[0], Tensor)):
        raise InputError("its first argument is not a tensor")
    return _BOUNDS[name](function_named(name), args, kwargs)
