"""The operators `torch.ops.convswap.*`, with their shapes and gradients.

Each takes input, weight (for ELLR its values), bias, stride, padding as (top, bottom, left, right),
dilation and groups, and then its own arguments.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convswap.backends.torch import split_padding
from convswap.backends.torch.fft import FftOps
from convswap.backends.torch.fft.pipeline import pipeline_for
from convswap.functional._steps import describe, fft_tiling, run
from convswap.ir.ellr import check_indices, check_layout, scatter_rows, stored_slots
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

_COMMON = (
    "Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    "int groups"
)
_FFT_OPTIONS = "float compress_rate, float preserve_energy, bool next_power2"
_GEOMETRY = 4  # arguments from stride to groups


def _operator(name: str, schema: str) -> Any:
    # Comparing the weights with their packed copy waits for the device, which a capture forbids.
    tags = (torch.Tag.cudagraph_unsafe,)
    return torch.library.custom_op(f"convswap::{name}", mutates_args=(), schema=schema, tags=tags)


def _dense_spec(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> ConvSpec:
    return describe(x, weight, bias, weight.shape, *rest[:_GEOMETRY])


def _sparse_spec(x: Tensor, values: Tensor, bias: Tensor | None, *rest: Any) -> ConvSpec:
    col_idx, row_nnz, size = rest[_GEOMETRY:]
    spec = describe(x, values, bias, size, *rest[:_GEOMETRY])
    check_layout(values, col_idx, row_nnz, size)
    return spec


def _fft_options(compress_rate: float, preserve_energy: float, next_power2: bool) -> Tiling:
    """Only those that are set, so that methods without them stay eligible."""
    given = {
        "compress_rate": (compress_rate, 0),
        "preserve_energy": (preserve_energy, 100),
        "next_power2": (next_power2, False),
    }
    return {name: value for name, (value, default) in given.items() if value != default}


@_operator("shift_conv2d", f"({_COMMON}) -> Tensor")
def shift_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    return run("shift", _dense_spec(x, weight, bias, *rest), {}, x, [weight], bias)


@_operator("sp_conv2d", f"({_COMMON}, Tensor col_idx, Tensor row_nnz, int[] size) -> Tensor")
def sp_conv2d(x: Tensor, values: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    spec = _sparse_spec(x, values, bias, *rest)

    def to_dense(values: Tensor, col_idx: Tensor, row_nnz: Tensor) -> Tensor:
        check_indices(col_idx, row_nnz, spec.weight_shape)
        return scatter_rows(values, col_idx, row_nnz, spec.weight_shape)

    return run("ellr", spec, {}, x, [values, *rest[_GEOMETRY:-1]], bias, to_dense)


@_operator("fft_conv2d", f"({_COMMON}, {_FFT_OPTIONS}) -> Tensor")
def fft_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    options = _fft_options(*rest[_GEOMETRY:])
    return run("fft", _dense_spec(x, weight, bias, *rest), options, x, [weight], bias)


@_operator("_fft_conv2d_backward", f"(Tensor grad, {_COMMON}, {_FFT_OPTIONS}) -> (Tensor, Tensor)")
def _fft_gradients(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    spec = _dense_spec(x, weight, *rest)
    tiling = fft_tiling(spec, _fft_options(*rest[1 + _GEOMETRY :]))
    with torch.autocast(spec.device, enabled=False):
        if tiling is not None:
            return pipeline_for(spec, tiling, x.device).gradients(grad, x, weight)
        # The forward pass fitted the memory bound with another method, so it was exact.
        grad_x, grad_weight = _direct_gradients(spec, grad, x, weight, (True, True))
    return grad_x.contiguous(), grad_weight.contiguous()


def _direct_gradients(
    spec: ConvSpec, grad: Tensor, x: Tensor, weight: Tensor, needed: Sequence[bool]
) -> tuple[Any, Any]:
    """Input and weight gradients by torch's own kernels; None where not `needed`."""
    padding, pad_rest = split_padding(spec)
    geometry = (spec.stride, padding, spec.dilation, False, (0, 0), spec.groups)
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, pad_rest(x), weight, None, *geometry, (*needed, False)
    )
    if needed[0]:
        top, left = spec.padding[0] - padding[0], spec.padding[2] - padding[1]
        grad_x = grad_x.narrow(2, top, x.shape[2]).narrow(3, left, x.shape[3])
    return grad_x if needed[0] else None, grad_weight if needed[1] else None


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors = [each for each in inputs[3:] if isinstance(each, Tensor)]
    ctx.save_for_backward(*inputs[:2], *tensors)
    ctx.settings = [each for each in inputs[3:] if not isinstance(each, Tensor)]


def _with_bias(ctx: Any, grad: Tensor, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_bias = grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
    return (*grads, grad_bias, *[None] * (len(ctx.needs_input_grad) - 3))


def _shift_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    spec = _dense_spec(x, weight, None, *ctx.settings)
    return _with_bias(
        ctx, grad, *_direct_gradients(spec, grad, x, weight, ctx.needs_input_grad[:2])
    )


def _sparse_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values, col_idx, row_nnz = ctx.saved_tensors
    weight = scatter_rows(values, col_idx, row_nnz, ctx.settings[-1])
    spec = _dense_spec(x, weight, None, *ctx.settings)
    grad_x, grad_values = _direct_gradients(spec, grad, x, weight, ctx.needs_input_grad[:2])
    if grad_values is not None:
        stored = stored_slots(row_nnz, values.shape[1])
        columns = col_idx.where(stored, 0).long()
        grad_values = grad_values.flatten(1).gather(1, columns).where(stored, 0)
    return _with_bias(ctx, grad, grad_x, grad_values)


def _fft_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    if not any(ctx.needs_input_grad[:2]):
        return _with_bias(ctx, grad, None, None)
    if not torch.is_grad_enabled():
        return _with_bias(ctx, grad, *_fft_gradients(grad, x, weight, None, *ctx.settings))
    # A second derivative is wanted, which torch's own gradient kernels have.
    if _fft_options(*ctx.settings[_GEOMETRY:]).keys() & FftOps.lossy_options:
        raise InputError("a lossy fft_conv2d has no second derivative: use create_graph=False")
    return _shift_backward(ctx, grad)


def _dense_shape(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(_dense_spec(x, *rest).out_shape)


shift_conv2d.register_fake(_dense_shape)
fft_conv2d.register_fake(_dense_shape)
sp_conv2d.register_fake(lambda x, *rest: x.new_empty(_sparse_spec(x, *rest).out_shape))
_fft_gradients.register_fake(lambda _, x, w, *rest: (x.new_empty(x.shape), w.new_empty(w.shape)))
shift_conv2d.register_autograd(_shift_backward, setup_context=_remember)
sp_conv2d.register_autograd(_sparse_backward, setup_context=_remember)
fft_conv2d.register_autograd(_fft_backward, setup_context=_remember)
