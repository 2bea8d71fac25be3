"""How costs grow: optimising time with depth, and memory with the number of input shapes seen."""

import os
import resource
import sys
import tempfile
import time
import warnings

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import convswap

CHANNELS, SIDE = 32, 16
CALLS, SHAPES = 10_000, 200


def network(convs: int) -> nn.Module:
    return nn.Sequential(*(BasicBlock(CHANNELS, CHANNELS) for _ in range(convs // 2))).eval()


def seconds_to_optimise(convs: int) -> float:
    """Kernels stay compiled from earlier runs, which favours neither depth over the other."""
    model, start = network(convs), time.perf_counter()
    convswap.optimize(model, torch.randn(1, CHANNELS, SIDE, SIDE))
    return time.perf_counter() - start


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def sweep_shapes() -> None:
    fast = convswap.optimize(network(4), torch.randn(1, CHANNELS, SIDE, SIDE), force="shift")
    shapes = [(1 + n % 4, CHANNELS, 8 + n // 20, 8 + n // 4 % 5) for n in range(SHAPES)]
    with warnings.catch_warnings(action="ignore"):
        for call in range(1, CALLS + 1):
            fast(torch.randn(shapes[call % SHAPES]))
            if call % (CALLS // 5) == 0 or call == SHAPES:
                print(f"{call:6} calls over {SHAPES} shapes: peak {peak_megabytes():.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CONVSWAP_CACHE_DIR"] = folder
        sweep_shapes()
        seconds_to_optimise(4)
        for convs in (40, 400):
            print(f"{convs:6} convolutions: optimised in {seconds_to_optimise(convs):.1f} s")


if __name__ == "__main__":
    main()
