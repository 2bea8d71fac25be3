"""Sparse, FFT and shift convolution as differentiable functions with `F.conv2d`'s arguments."""

from collections.abc import Callable, Sequence

from torch import Tensor

from convswap.backends.torch.fft.geometry import lossy_settings as _lossy_settings
from convswap.functional import _operators, _steps
from convswap.ir.ellr import ELLR
from convswap.support.errors import InputError

__all__ = ["fft_conv2d", "shift_conv2d", "sp_conv2d"]


def sp_conv2d(
    input: Tensor,
    weight: ELLR,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv2d` with a sparse weight, multiplying only its nonzeros.

    Differentiable in `input`, `bias` and `weight.values`, so training keeps the zeros.
    """
    if not isinstance(weight, ELLR):
        raise InputError(
            f"sp_conv2d takes an ELLR weight, got {type(weight).__name__}: "
            "convert it once with convswap.ELLR.from_dense(weight)"
        )
    geometry = _steps.geometry(weight.orig_size, stride, padding, dilation, groups)
    structure = (weight.col_idx, weight.row_nnz, list(weight.orig_size))
    return _call(_operators.sp_conv2d, input, weight.values, bias, *geometry, *structure)


def shift_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv2d` as a sum of 1x1 products over shifted views of the input."""
    _steps.check_tensor("weight", weight, (4,))
    geometry = _steps.geometry(weight.shape, stride, padding, dilation, groups)
    return _call(_operators.shift_conv2d, input, weight, bias, *geometry)


def fft_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    compress_rate: float = 0,
    preserve_energy: float = 100,
    next_power2: bool = False,
) -> Tensor:
    """`F.conv2d` as a product of spectra. It is exact unless a lossy option is set.

    `compress_rate` discards that percentage of the spectrum, high frequencies first.
    `preserve_energy` keeps the lowest frequencies that hold that percentage of each sample's
    energy. `next_power2` rounds transform sizes up to powers of two.
    """
    _steps.check_tensor("weight", weight, (4,))
    geometry = _steps.geometry(weight.shape, stride, padding, dilation, groups)
    lossy = _lossy_settings({"compress_rate": compress_rate, "preserve_energy": preserve_energy})
    if not isinstance(next_power2, bool):
        raise InputError(f"next_power2 must be True or False, got {next_power2!r}")
    return _call(_operators.fft_conv2d, input, weight, bias, *geometry, *lossy, next_power2)


def _call(
    operator: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *rest: object
) -> Tensor:
    _steps.check_tensor("input", x, (3, 4))
    if bias is not None:
        _steps.check_tensor("bias", bias, (1,))
        bias = _steps.autocast(bias)
    x, weight = _steps.autocast(x), _steps.autocast(weight)
    if x.dim() == 3:
        return operator(x[None], weight, bias, *rest)[0]
    return operator(x, weight, bias, *rest)
