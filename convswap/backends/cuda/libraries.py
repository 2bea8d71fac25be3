"""Convolutions from NVIDIA's libraries: cuDNN, and cuSPARSELt for weights in the 2:4 pattern.

A tiling's "epilogue" is "cudnn" for its own fused bias, residual and ReLU, "triton" for one further
pass, or "torch" for a pass per operation.
"""

import math
import threading
import warnings
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends import cuda as gpu
from convswap.backends.cuda import launch
from convswap.backends.implementation import Implementation, Routine
from convswap.backends.torch import MEMORY_FORMATS, finish_in_place, split_padding
from convswap.ir.activations import IDENTITY
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError
from convswap.support.torch_internals import convolution_with_flags

_BENCHMARK_FLAG = threading.Lock()
_TENSOR_CORE_ALIGNMENT = 16  # bytes


class Cudnn(Implementation):
    name, method, rank = "torch", "cudnn", 0

    def decline(self, spec: ConvSpec) -> str | None:
        usable = spec.device.startswith("cuda") and torch.backends.cudnn.is_available()
        return None if usable and torch.backends.cudnn.enabled else "cuDNN needs a CUDA device"

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        has_epilogue = spec.residual or spec.activation != IDENTITY
        epilogues = ["triton" if has_epilogue and launch.decline(spec) is None else "torch"]
        if spec.activation.kind == "relu" and spec.dtype != torch.float64:
            epilogues.append("cudnn")
        layouts = ("channels_last", "nchw")
        return [{"layout": layout, "epilogue": each} for layout in layouts for each in epilogues]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        layout = MEMORY_FORMATS[str(tiling.get("layout", "nchw"))]
        weight = weight.contiguous(memory_format=layout)
        if tiling.get("epilogue") != "cudnn":  # the fused operators have a cache of their own
            weight = _apart_from_eager(weight)
        padding, pad_rest = split_padding(spec)
        geometry = (spec.stride, padding, spec.dilation)

        def prepare(x: Tensor) -> Tensor:
            return pad_rest(x).contiguous(memory_format=layout)

        def convolve(x: Tensor, added: Tensor | None) -> Tensor:
            # `F.conv2d` with the flags as arguments, so that the user's settings stay as they are.
            deterministic = _deterministic()
            flags = (not deterministic, deterministic, True, gpu.uses_tf32(spec.dtype, x.device))
            return convolution_with_flags(
                prepare(x), weight, added, *geometry, False, (0, 0), spec.groups, *flags
            )

        def separate(x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = finish_in_place(convolve(x, bias), residual, spec.activation)
            return y.contiguous(memory_format=layout)

        def fused(x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = _fused_relu(prepare(x), weight, residual, bias, *geometry, spec.groups)
            return y.contiguous(memory_format=layout)

        if tiling.get("epilogue") == "triton" and launch.decline(spec) is None:
            finish = launch.fused_epilogue(spec, bias, weight.device, layout)
            return lambda x, residual=None: finish(convolve(x, None), residual)
        if tiling.get("epilogue") == "cudnn" and spec.activation.kind == "relu":
            return _where_nan_survives(spec, weight, fused, separate)
        return separate


def _apart_from_eager(weight: Tensor) -> Tensor:
    """A copy that is aligned for tensor cores, and no further.

    torch benchmarks only problems for which it has no plan, and eager has left a guessed one. The
    plans' key lacks the benchmark flag, but has the weight's alignment up to 32 bytes.
    """
    offset = _TENSOR_CORE_ALIGNMENT // weight.itemsize
    memory = weight.new_empty(offset + weight.numel())
    return memory.as_strided(weight.shape, weight.stride(), offset).copy_(weight)


def _deterministic() -> bool:
    return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()


def _fused_relu(
    x: Tensor, weight: Tensor, residual: Tensor | None, bias: Tensor | None, *geometry: Any
) -> Tensor:
    # These two take benchmark mode only from the global flag.
    with _BENCHMARK_FLAG:
        before = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = not _deterministic()
        try:
            if residual is None:
                return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)
        finally:
            torch.backends.cudnn.benchmark = before


def _where_nan_survives(
    spec: ConvSpec, weight: Tensor, fused: Routine, separate: Routine
) -> Routine:
    """`fused` at each batch size where it puts NaN exactly where `separate` does.

    cuDNN picks an engine per problem, and torch hands it the uninitialised output as an addend.
    The second probe is likely to be given the memory that the first filled with NaN.
    """
    shapes = [spec.in_shape[1:], spec.out_shape[1:]][: 1 + spec.residual]

    def agrees(batch: int, fill: float) -> bool:
        inputs = [weight.new_zeros((batch, *shape)) for shape in shapes]
        inputs[0].fill_(fill)
        return torch.equal(fused(*inputs).isnan(), separate(*inputs).isnan())

    @lru_cache(maxsize=256)
    def choose(batch: int) -> Routine:
        return fused if batch and agrees(batch, math.nan) and agrees(batch, 0) else separate

    choose(spec.batch)
    return lambda x, *residual: choose(len(x))(x, *residual)


# cuSPARSELt takes only matrices whose sides are multiples of this.
_ALIGNMENT = 16


class SemiStructured(Implementation):
    name, method, rank = "semi_structured", "cusparselt", 2

    def decline(self, spec: ConvSpec) -> str | None:
        if not gpu.has_tensor_float(spec.device):
            return "2:4 products need a CUDA device of compute capability 8.0 or more"
        if not torch.backends.cusparselt.is_available():
            return "this build of torch has no cuSPARSELt"
        if spec.dtype not in (torch.float16, torch.bfloat16):
            return "2:4 products need float16 or bfloat16"
        if spec.kernel != (1, 1) or spec.groups != 1:
            return "only an ungrouped 1x1 layer is one matrix product"
        if spec.in_channels % _ALIGNMENT or spec.out_channels % _ALIGNMENT:
            return f"2:4 products need channels in multiples of {_ALIGNMENT}"
        return None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        return [{"layout": "channels_last"}]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        matrix = weight.flatten(1).contiguous()
        # The compressor does not check, and would drop the third nonzero of a run.
        if (matrix.view(-1, 4).count_nonzero(1) > 2).any():
            raise InputError("the weight does not have the 2:4 pattern")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The PyTorch API of SparseSemiStructuredTensor")
            sparse = torch.sparse.to_sparse_semi_structured(matrix)
        biases = weight.new_zeros(spec.out_channels) if bias is None else bias

        def step(x: Tensor, residual: Tensor | None = None) -> Tensor:
            sampled = spec.pad(x)[:, :, :: spec.stride[0], :: spec.stride[1]]
            pixels = sampled.permute(0, 2, 3, 1).flatten(0, 2)
            count = len(pixels)
            out = x.new_empty((count, spec.out_channels))
            if count:
                if count % _ALIGNMENT:
                    pixels = F.pad(pixels, (0, 0, 0, -count % _ALIGNMENT))
                product = torch.mm(sparse, pixels.contiguous().T)
                torch.add(product.T[:count], biases, out=out)
            y = out.view(len(x), *spec.out_size, spec.out_channels).permute(0, 3, 1, 2)
            return finish_in_place(y, residual, spec.activation)

        return step

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds / 2


IMPLEMENTATIONS = [Cudnn, SemiStructured]
