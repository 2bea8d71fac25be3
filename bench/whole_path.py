"""Takes a small model through optimize, save, load and export in each mode. `arm.sh` runs this."""

import platform
import runpy
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import convswap
from convswap.frontend.module.wrapper import implementations, plain_copy
from convswap.support.comparing import scaled_error

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = nn.Sequential(
    *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.SiLU(), nn.Conv2d(16, 32, 1), nn.ReLU()),
    nn.Conv2d(32, 16, 3),
).eval()
images = torch.rand(16, 3, 16, 16)
# An emulator's timings mean nothing, so only the first mode lets them choose.
MODES = {
    "timed": {},
    "exact": {"force": "shift"},
    "pruned": {"force": "ellr", "prune": 0.5, "calibration": images},
    "int8": {"force": "shift", "precision": "int8", "calibration": images},
}

print(platform.machine(), "torch", torch.__version__, flush=True)
for mode, options in MODES.items():
    fast, x = convswap.optimize(model, images[:1], **options), images[:3]
    assert fast.report.parity.passed and (mode == "timed" or implementations(fast, x))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error"):
        convswap.save(fast, Path(folder, "saved"))
        loaded = convswap.load(Path(folder, "saved"))
        convswap.export(loaded, folder)
        with runpy.run_path(f"{folder}/model.py")["Model"](2) as run:
            results = [fast(x), loaded(x), torch.from_numpy(run(x.numpy()))]
    errors = [scaled_error(result, plain_copy(fast)(x)) for result in results]
    print(mode, "optimised, loaded, exported:", *(f"{each:.1e}" for each in errors), flush=True)
    assert max(errors) < (0.05 if mode == "int8" else 1e-4)
    if mode == "int8":
        with warnings.catch_warnings(action="ignore"):
            assert scaled_error(fast(50 * x), plain_copy(fast)(50 * x)) < 1e-4
