"""Compiles the kernels for a GPU that is not there, with the arguments of real launches.

Usage: python triton_compile.py CAPABILITY. Prints one JSON record per kernel.
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from convswap.backends import cuda as gpu
from convswap.backends.cuda import launch
from convswap.backends.cuda.backend import CudaBackend
from convswap.ir.activations import Activation
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.norms import GroupNorm, LayerNorm
from convswap.ir.ops.pool import Pool
from convswap.ir.region import Region
from convswap.ir.spec import ConvSpec
from tests.cases.convs import RELU, padded, random_layer
from tests.cases.implementations import find

POINTWISE = ConvSpec(1, 128, 128, (8, 8), (1, 1), residual=True, activation=RELU)
SPATIAL = ConvSpec(1, 64, 128, (7, 7), (3, 3), padding=padded(1))
STEM = ConvSpec(1, 3, 64, (16, 16), (7, 7), stride=(2, 2), padding=padded(3), activation=RELU)
# Layer, dtype, TF32 and the tiling's place in the list, where the largest blocks come last.
LAUNCHES = [
    (POINTWISE, torch.float32, True, 2),
    (SPATIAL, torch.float16, False, 1),
    (STEM, torch.bfloat16, False, 0),
    (POINTWISE, torch.float32, False, 1),
]


def compile_instead_of_launching(capability, compiled):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **keywords):
        compiled.append(run(self, *arguments, warmup=True, **keywords))

    triton.JITFunction.run = compile_only
    launch.unavailable = lambda device: None


def describe(kernel, spec, tf32):
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "dtype": str(spec.dtype),
        "tf32": tf32,
        "aligned": spec.in_channels % 16 == 0 and spec.kernel == (1, 1),
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "cubin_bytes": len(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma." in ptx or "wgmma" in ptx,
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4|cp\.async\S* .*, 0x10", ptx)),
    }


def main(capability):
    compiled = []
    compile_instead_of_launching(capability, compiled)

    def build(implementation, spec, tiling, tf32=False):
        gpu.uses_tf32 = lambda dtype, device: tf32
        implementation.build(spec, *random_layer(spec)[:2], tiling)
        print(json.dumps(describe(compiled.pop(), spec, tf32)))

    for layer, dtype, tf32, place in LAUNCHES:
        spec = replace(layer, dtype=dtype)
        for kernel in (find("shift", "triton"), find("ellr", "triton")):
            build(kernel, spec, kernel.tilings(spec, 0.5)[place], tf32)
    for kind in launch.ACTIVATIONS:
        spec = replace(POINTWISE, activation=Activation(kind, high=6))
        tiling = {"layout": "channels_last", "epilogue": "triton"}
        build(find("torch", "cudnn"), spec, tiling)
    for operator in (Pool, LayerNorm, GroupNorm):
        operation, (shape,) = operator.examples()[0]
        region = Region(1, (operation,), (1,))
        flow = Dataflow.of(region, region.shapes([shape]))
        CudaBackend(torch.device("cpu")).operator_kernels(flow, 1)["triton"]()(torch.zeros(shape))
        print(json.dumps(describe(compiled.pop(), STEM, False)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
