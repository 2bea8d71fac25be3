"""What surrounds every Triton launch: who may run, checked arguments, and 32-bit offsets."""

import importlib.util
import math
import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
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
_BLOCK = 1024  # elements for each program of the epilogue
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The branches of `_triton._activate`.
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


def launching_routine(
    spec: ConvSpec,
    device: torch.device,
    layout: torch.memory_format,
    launch: Launch,
    *,
    in_place: bool = False,
) -> Routine:
    """The routine around `launch`. It compiles now, so that a failure is the builder's to report.

    An `in_place` routine takes maps of the output's shape, and may overwrite them.
    """
    out_shape = spec.out_shape[1:]
    in_shape = out_shape if in_place else spec.in_shape[1:]
    most_images = MOST_ELEMENTS // _image_elements(spec)  # that 32-bit offsets can span

    def checked(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, spec.dtype, device):
            raise InputError(
                f"expected a {spec.dtype} tensor of shape {shape} on {device}, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )
        return tensor.contiguous(memory_format=layout)

    def step(x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = x = checked(x, (len(x), *in_shape))
        shape = (len(x), *out_shape)
        if residual is not None:
            residual = checked(residual, shape)
        if not in_place:
            out = torch.empty(shape, dtype=spec.dtype, device=device, memory_format=layout)
        with on_device(device):
            for first in range(0, len(x), most_images):
                images = slice(first, first + most_images)
                part, addend = x[images], None if residual is None else residual[images]
                launch(part, part if in_place else out[images], addend)
        return out

    shapes = [in_shape, out_shape][: 1 + spec.residual]
    step(*(torch.zeros((1, *shape), dtype=spec.dtype, device=device) for shape in shapes))
    return step


def fused_epilogue(
    spec: ConvSpec, bias: Tensor | None, device: torch.device, layout: torch.memory_format
) -> Routine:
    """A function of the unbiased output, which it may overwrite, and the residual."""
    from convswap.backends.cuda._triton import epilogue

    biases = float_bias(spec, bias, device)
    plane = 1 if layout == torch.channels_last else math.prod(spec.out_size)
    scalars = (spec.out_channels, plane, *activation_arguments(spec.activation))

    def run(_: Tensor, out: Tensor, residual: Tensor | None) -> None:
        count = out.numel()
        grid = (-(-count // _BLOCK),)
        epilogue[grid](out, residual, biases, count, *scalars, spec.activation.kind, _BLOCK)

    return launching_routine(spec, device, layout, run, in_place=True)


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
