"""What surrounds every Triton launch: who may run, checked arguments, and 32-bit offsets."""

import importlib.util
import math
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from convswap.backends.cuda import has_tensor_float, on_device
from convswap.backends.implementation import Routine
from convswap.ir.activations import Activation
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

# Half the range of int32, which leaves room for the lanes past the end of the last block.
MOST_ELEMENTS = 2**30
_MULTIPROCESSORS = 128
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The branches of `kernels._activate`.
ACTIVATIONS = (
    *("identity", "relu", "clamp", "leaky_relu", "sigmoid", "silu"),
    *("hardsigmoid", "hardswish", "gelu", "gelu_tanh"),
)

# Enqueues a kernel on the current stream, for (input, output, residual or None).
Launch = Callable[[Tensor, Tensor, Tensor | None], object]


def unavailable(device: str) -> str | None:
    """Why Triton cannot run on `device`, or None if it can."""
    if not has_tensor_float(device):
        return "the Triton kernel needs a CUDA device of compute capability 8.0 or more"
    return _missing_software()


def decline(spec: ConvSpec) -> str | None:
    if reason := unavailable(spec.device):
        return reason
    if spec.dtype not in DTYPES:
        return f"the Triton kernel does not run in {spec.dtype}"
    if spec.activation.kind not in ACTIVATIONS:
        return f"the Triton kernel has no {spec.activation.kind}"
    if max(_image_elements(spec), math.prod(spec.weight_shape)) > MOST_ELEMENTS // 2:
        return "one image or the weight is too large for 32-bit offsets"
    return None


def block_size(tiling: Tiling, key: str, allowed: Sequence[int]) -> int:
    """Tilings come from caches and saved files too, so each number is checked."""
    size = tiling.get(key)
    if not isinstance(size, int) or size not in allowed:
        raise InputError(f"the tiling's {key} must be one of {list(allowed)}, got {size!r}")
    return size


def covering_block(extent: int, least: int, most: int) -> int:
    """The first power of two that covers `extent`, kept between `least` and `most`."""
    return min(max(1 << (extent - 1).bit_length(), least), most)


def idle_share(block: tuple[int, int], extent: tuple[int, int]) -> float:
    """How much of a large GPU has no program to run when `block`s cover `extent`."""
    programs = math.prod(-(-total // size) for size, total in zip(block, extent, strict=True))
    return max(1 - programs / _MULTIPROCESSORS, 0)


def float_bias(spec: ConvSpec, bias: Tensor | None, device: torch.device) -> Tensor:
    if bias is None:
        return torch.zeros(spec.out_channels, dtype=torch.float32, device=device)
    return bias.to(device, torch.float32).contiguous()


def activation_arguments(activation: Activation) -> tuple[float, float, float]:
    return float(activation.low), float(activation.high), float(activation.slope)


def batch_slices(spec: ConvSpec, batch: int) -> Iterator[slice]:
    """Runs of images that 32-bit offsets can span."""
    images = MOST_ELEMENTS // _image_elements(spec)
    return (slice(first, first + images) for first in range(0, batch, images))


def check_tensor(tensor: Tensor, shape: Sequence[int], spec: ConvSpec, on: torch.device) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (tuple(shape), spec.dtype, on):
        raise InputError(
            f"expected a {spec.dtype} tensor of shape {tuple(shape)} on {on}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


def launching_routine(
    spec: ConvSpec, device: torch.device, layout: torch.memory_format, launch: Launch
) -> Routine:
    """The step around `launch`. It compiles now, so that a failure is the builder's to report."""
    in_shape, out_shape = spec.in_shape[1:], spec.out_shape[1:]

    def step(x: Tensor, residual: Tensor | None = None) -> Tensor:
        check_tensor(x, (len(x), *in_shape), spec, device)
        x = x.contiguous(memory_format=layout)
        shape = (len(x), *out_shape)
        if residual is not None:
            check_tensor(residual, shape, spec, device)
            residual = residual.contiguous(memory_format=layout)
        out = torch.empty(shape, dtype=spec.dtype, device=device, memory_format=layout)
        with on_device(device):
            for images in batch_slices(spec, len(x)):
                launch(x[images], out[images], None if residual is None else residual[images])
        return out

    shapes = [in_shape, out_shape][: 1 + spec.residual]
    step(*(torch.zeros((1, *shape), dtype=spec.dtype, device=device) for shape in shapes))
    return step


def _image_elements(spec: ConvSpec) -> int:
    return max(spec.in_channels * math.prod(spec.padded_size), math.prod(spec.out_shape[1:]))


@cache
def _missing_software() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs gcc or clang to build its launcher"
    # Triton looks in this one folder, and takes Debian's own scheme for the usual one.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_path("include", scheme), "Python.h").is_file():
        return "Triton needs Python.h (python3-dev) to build its launcher"
    return None


_BLOCK = 1024


def fused_epilogue(
    spec: ConvSpec, bias: Tensor | None, device: torch.device, layout: torch.memory_format
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """A function of the unbiased output, which it may overwrite, and the residual."""
    from convswap.backends.cuda._triton import epilogue

    biases = float_bias(spec, bias, device)
    plane = 1 if layout == torch.channels_last else math.prod(spec.out_size)
    scalars = (spec.out_channels, plane, *activation_arguments(spec.activation))

    def finish(y: Tensor, residual: Tensor | None) -> Tensor:
        check_tensor(y, (len(y), *spec.out_shape[1:]), spec, device)
        y = y.contiguous(memory_format=layout)
        if residual is not None:
            check_tensor(residual, y.shape, spec, device)
            residual = residual.contiguous(memory_format=layout)
        with on_device(device):
            for images in batch_slices(spec, len(y)):
                part, addend = y[images], None if residual is None else residual[images]
                count = part.numel()
                grid = (-(-count // _BLOCK),)
                epilogue[grid](part, addend, biases, count, *scalars, spec.activation.kind, _BLOCK)
        return y

    # Compiled now, so that a failure is the builder's to report.
    zeros = torch.zeros((1, *spec.out_shape[1:]), dtype=spec.dtype, device=device)
    finish(zeros.clone(), zeros if spec.residual else None)
    return finish
