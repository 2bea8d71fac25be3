"""What zeros add, in float32 over the peers and in int8 over dense int8.

    python bench/sparse.py resnet50 --cache kept/

Every convolution but the stem loses its smallest weights, so the figures are of speed alone. Each
model is also timed beside one busy process.
"""

import argparse
import contextlib
import subprocess
import sys
from functools import partial
from pathlib import Path
from urllib.parse import quote

import torch
from torch import Tensor, nn

import convswap
from convswap.api import follow
from convswap.benchmarks.comparison import prune_uniformly, time_settled
from convswap.benchmarks.engines.exported import OnnxExport, OnnxRuntime, OpenVino
from convswap.models import load_model
from convswap.recipe import Recipe
from convswap.runtime.runner import clamping

# The share of zeros, the size of their blocks, and the precision.
CASES = [(share, 1, None) for share in (0, 0.7, 0.9)] + [
    (share, 4, "int8") for share in (0, 0.7, 0.9)
]


def optimized(name: str, x: Tensor, case: tuple, cache: Path) -> nn.Module:
    share, block, precision = case
    path = cache / f"{quote(name, '')}-{share}-{block}-{precision}.convswap"
    if not path.exists():
        prune_uniformly(model := load_model(name).module, share, block)
        recipe = Recipe(
            precision=precision,
            untrained=True,
            calibration=precision and torch.randn(8, *x.shape[1:]),
        )
        convswap.save(follow(recipe, model, x), path)
    return convswap.load(path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cache", type=Path, required=True, help="keeps the optimised models")
    parser.add_argument("--dense", action="store_true", help="only the exact model")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    model, x = load_model(options.model).module, torch.randn(1, 3, 224, 224)
    export = OnnxExport(model)
    peers = {
        (e.name, name): run
        for e in (OnnxRuntime(export), OpenVino(export))
        for name, run in e.variants(x).items()
    }
    cases = CASES[:1] if options.dense else CASES
    with torch.enable_grad():
        ours = {
            case: partial(optimized(options.model, x, case, options.cache), x) for case in cases
        }
    for busy in (False, True):
        with contextlib.ExitStack() as stack, clamping():
            if busy:
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            times = time_settled(peers | ours, "cpu", budget=15)
        fastest = min((times[peer] for peer in peers), key=lambda each: each.median)
        where = "Beside a busy process" if busy else "Alone"
        print(f"{where}, the faster peer takes {fastest.median * 1e3:.1f} ms")
        for share, block, precision in cases:
            own = times[share, block, precision].median
            rival = (times[0, block, precision] if precision else fastest).median
            print(
                f"  {precision or 'float32'}, {share:.0%}: {own * 1e3:.1f} ms, {rival / own:.2f}x"
            )


if __name__ == "__main__":
    main()
