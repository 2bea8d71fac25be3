"""`F.conv2d`'s arguments, checked and put in one form."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convswap.backends.torch.common import FLOATS
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError


def check_tensor(name: str, value: object, ranks: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise InputError(f"{name} must be an ordinary dense tensor")
    if value.dim() not in ranks:
        wanted = " or ".join(f"{rank}-D" for rank in ranks)
        raise InputError(f"{name} must be {wanted}, got shape {tuple(value.shape)}")


def geometry(
    weight_shape: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[list[int], list[int], list[int], int]:
    """Stride, padding as (top, bottom, left, right), dilation and groups."""
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    if not isinstance(padding, str):
        totals = [2 * side for side in _pair("padding", padding)]
    elif padding == "valid":
        totals = [0, 0]
    elif padding != "same":
        raise InputError(f"padding must be 'valid', 'same' or integers, got {padding!r}")
    elif stride != [1, 1]:
        raise InputError(f"padding='same' needs stride 1, got {tuple(stride)}")
    else:
        totals = [(weight_shape[2 + axis] - 1) * dilation[axis] for axis in (0, 1)]
    sides = [side for total in totals for side in (total // 2, total - total // 2)]
    return stride, sides, dilation, _integer("groups", groups)


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype in which `F.conv2d` would use it here."""
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and device != "meta" and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def describe(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> ConvSpec:
    """The spec of an operator's call. Raises unless its tensors fit one another."""
    if (x.dim(), len(weight_shape), len(stride), len(padding), len(dilation)) != (4, 4, 2, 4, 2):
        raise InputError("expected a 4-D input and weight, two strides and dilations, four pads")
    if x.dtype not in FLOATS:
        raise InputError(f"input must be float16, bfloat16, float32 or float64, got {x.dtype}")
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and (other.dtype, other.device) != (x.dtype, x.device):
            raise InputError(
                f"input is {x.dtype} on {x.device} but {name} is {other.dtype} on {other.device}"
            )
    if x.shape[1] != weight_shape[1] * groups:
        raise InputError(
            f"a weight of shape {tuple(weight_shape)} with groups={groups} takes "
            f"{weight_shape[1] * groups} input channels, got {x.shape[1]}"
        )
    if bias is not None and bias.shape != (weight_shape[0],):
        raise InputError(f"bias must have shape ({weight_shape[0]},), got {tuple(bias.shape)}")
    return ConvSpec(
        batch=x.shape[0],
        in_channels=x.shape[1],
        out_channels=weight_shape[0],
        in_size=(x.shape[2], x.shape[3]),
        kernel=(weight_shape[2], weight_shape[3]),
        stride=(stride[0], stride[1]),
        padding=(padding[0], padding[1], padding[2], padding[3]),
        dilation=(dilation[0], dilation[1]),
        groups=groups,
        dtype=x.dtype,
        device=x.device.type,
    )


def _pair(name: str, value: Any) -> list[int]:
    values = value if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, 2):
        raise InputError(f"{name} must be one integer or two, got {value!r}")
    return [_integer(name, values[0]), _integer(name, values[-1])]


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be given as integers, got {value!r}")
    return operator.index(value)
