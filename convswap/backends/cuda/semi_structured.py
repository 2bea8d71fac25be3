"""1x1 convolution on sparse tensor cores, for weights with two zeros in every four channels."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.cuda import device as gpu
from convswap.backends.implementation import Implementation, Routine
from convswap.backends.torch.common import finish_in_place
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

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


IMPLEMENTATIONS = [SemiStructured]
