"""The names of the functions that a trace calls, and the few that torch does not have."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary, resolve_name

from convswap.ir.filters import to_filters
from convswap.ir.ops.conv import same_padding
from convswap.support.errors import InputError
from convswap.support.torch_internals import is_registered_operator

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
VIEW_ATTRIBUTES = ("T", "mT", "real", "imag")


class Mismatch(Exception):
    """A trace does not hold for this call. Traces have no side effects, so it can start over."""


def expect(value: object, traced: object) -> None:
    """Guard a size that Python code looked at."""
    if value != traced:
        raise Mismatch(f"a size that was {traced} is now {value}")


def expect_length(parts: Sequence[Any], length: int, exactly: bool = True) -> Sequence[Any]:
    if exactly:
        expect(len(parts), length)
    elif length:
        _ = parts[length - 1]  # raises what the model's own code would
    return parts


def assign(x: Tensor, index: Any, value: Any) -> Tensor:
    """`x[index] = value`, returning its target as other in-place operations do."""
    x[index] = value
    return x


def view_attribute(x: Tensor, name: str) -> Tensor:
    if name not in VIEW_ATTRIBUTES:
        raise InputError(f"{name!r} is not a view of a tensor")
    return getattr(x, name)


def pad_same(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int] = (1, 1),
    value: float = 0,
) -> Tensor:
    """TensorFlow's SAME padding as one operation, with the arguments of timm's `pad_same`."""
    if has_torch_function_unary(x):
        return handle_torch_function(pad_same, (x,), x, kernel_size, stride, dilation, value)
    return F.pad(x, same_sides(x.shape, kernel_size, stride, dilation), value=value)


def same_sides(shape: Sequence[int], *window: Sequence[int]) -> tuple[int, ...]:
    """In the order of `F.pad`."""
    top, bottom, left, right = same_padding(shape, *window)
    return left, right, top, bottom


def call(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return function(*args)


def only_in_a_region(*args: Any, **kwargs: Any) -> NoReturn:
    raise AssertionError("a node on maps was left outside every region")


# Before the name of an operator, as the target of a node that only a region can run.
IN_REGION = "torch.nn.functional.in_region."
_OWN: dict[str, Callable[..., Any]] = {
    f"convswap.{function.__name__}": function
    for function in (
        expect,
        expect_length,
        assign,
        view_attribute,
        pad_same,
        round,
        call,
        to_filters,
    )
}
_ROOTS = {"torch": torch, "operator": operator, "math": math}


def function_named(name: str) -> Callable[..., Any]:
    """The function behind a `call_function` target. Names from a file need an allow-list first."""
    if name in _OWN:
        return _OWN[name]
    if name.startswith(IN_REGION):
        return only_in_a_region
    root, *path = name.split(".")
    try:
        return reduce(getattr, path, _ROOTS[root])  # type: ignore[arg-type,return-value]
    except (KeyError, AttributeError):
        raise InputError(f"unknown operation {name!r}") from None


def name_of(function: Callable[..., Any]) -> str:
    """The dotted name of a function that torch dispatches on."""
    if function is pad_same:
        return "convswap.pad_same"
    if is_registered_operator(function):
        return f"torch.ops.{function}"
    if name := resolve_name(function):
        return name
    name = getattr(function, "__name__", "")
    if getattr(Tensor, name, None) is function:
        return f"torch.Tensor.{name}"
    return f"{getattr(function, '__module__', None)}.{name}"
