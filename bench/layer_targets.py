"""Single layers against the faster of PyTorch's NCHW and channels_last convolution.

    python bench/layer_targets.py [WORD...]

Words pick the cases whose names contain one. Our side takes and returns NCHW tensors. PyTorch's
channels_last side is given its own layout, and pays for no conversion.
"""

import statistics
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from convswap.backends.cpu.backend import cpu_backend
from convswap.benchmarks.comparison import zero_smallest
from convswap.cli.bench.output import Row, print_table, shown
from convswap.ir.spec import ConvSpec
from convswap.support.timer import time_interleaved
from convswap.tuning.rules import load_rules
from convswap.tuning.trials import best_per_implementation, run_trials


@dataclass(frozen=True)
class Case:
    name: str
    specs: list[ConvSpec]
    implementation: str  # or "best", among those that the rules propose
    zeros: float = 0.0


def layer(batch, inputs, outputs, size, kernel, stride=1, groups=1) -> ConvSpec:
    geometry = ((size, size), (kernel, kernel), (stride, stride), (kernel // 2,) * 4)
    return ConvSpec(batch, inputs, outputs, *geometry, groups=groups)


def resnet50_pointwise() -> list[ConvSpec]:
    specs, inputs = [], 64
    for stage, width in enumerate((64, 128, 256, 512)):
        size, stride = 56 >> stage, 2 if stage else 1
        specs += [
            layer(1, inputs, width, size * stride, 1),
            layer(1, inputs, 4 * width, size * stride, 1, stride),
            layer(1, width, 4 * width, size, 1),
            layer(1, 4 * width, width, size, 1),
        ]
        inputs = 4 * width
    return list(dict.fromkeys(specs))


CASES = [
    Case("32, 128>128, 128x128, 3x3, 50% zeros", [layer(32, 128, 128, 128, 3)], "ellr", 0.5),
    Case("32, 128>128, 128x128, 3x3, 50% zeros", [layer(32, 128, 128, 128, 3)], "best", 0.5),
    Case("1, 64>64, 56x56, 3x3", [layer(1, 64, 64, 56, 3)], "winograd"),
    Case("1, 128>128, 28x28, 3x3", [layer(1, 128, 128, 28, 3)], "winograd"),
    Case("32, 3>64, 224x224, 7x7 stride 2", [layer(32, 3, 64, 224, 7, 2)], "shift"),
    Case("ResNet-50's 1x1 layers, geometric mean", resnet50_pointwise(), "shift"),
    Case("1, 32>32, 128x128, 15x15", [layer(1, 32, 32, 128, 15)], "fft"),
    Case("1, 128 depthwise, 56x56, 31x31", [layer(1, 128, 128, 56, 31, groups=128)], "best"),
    Case("1, 96 depthwise, 56x56, 7x7", [layer(1, 96, 96, 56, 7, groups=96)], "best"),
]


def measure(spec: ConvSpec, case: Case) -> Row:
    x, weight = torch.randn(spec.in_shape), torch.randn(spec.weight_shape)
    bias = torch.randn(spec.out_channels)
    zero_smallest(weight, case.zeros)
    names = [case.implementation]
    if case.implementation == "best":
        proposed = load_rules(None).propose("", spec, case.zeros).implementations
        names = [name for name in proposed if name != "torch"]
    trials = run_trials(spec, weight, bias, {name: {} for name in names}, in_network=False)
    choice = best_per_implementation(trials)[0].choice
    step = cpu_backend().build(choice, spec, weight, bias)
    last = [tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, weight)]
    geometry = (bias, spec.stride, spec.padding[0], 1, spec.groups)
    calls = {
        "ours": lambda: step(x).contiguous(),
        "nchw": lambda: F.conv2d(x, weight, *geometry),
        "channels_last": lambda: F.conv2d(*last, *geometry),
    }
    # Each call is timed after an untimed one, as in a loop, and not in another's wake.
    seconds = time_interleaved(calls, budget=2 / len(case.specs), lead_in=1)
    in_torch = min(seconds["nchw"], seconds["channels_last"], key=lambda spread: spread.median)
    return {
        "ran": choice.implementation,
        "torch": 1e3 * in_torch.median,
        "ours": 1e3 * seconds["ours"].median,
        "ratio": seconds["ours"].speedup_over(in_torch).median,
    }


@torch.no_grad()
def main(words: list[str]) -> None:
    torch.manual_seed(0)
    rows = []
    for case in CASES:
        if any(word in f"{case.name} {case.implementation}" for word in words or [""]):
            each = [measure(spec, case) for spec in case.specs]
            means = {
                key: statistics.geometric_mean(row[key] for row in each)
                for key in ("torch", "ours", "ratio")
            }
            rows.append({"layer": case.name, "ran": each[0]["ran"], **means})
    columns = {"batch, channels, map, kernel": shown("layer"), "implementation": shown("ran")}
    columns |= {"PyTorch ms": shown("torch", "{:.3g}"), "ours ms": shown("ours", "{:.3g}")}
    print_table(columns | {"speedup": shown("ratio", "{:.2f}x")}, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
