"""bench/networks.py, loaded as the command line does."""

import pytest
import torch

from convswap.cli.workload import prepare
from tests.cases.repository import NETWORKS


@pytest.mark.parametrize(
    ("name", "size", "output"),
    [
        ("detector", "3x64x32", (2, 84, 42)),
        ("unet", "16", (2, 2, 16, 16)),
        ("audio", "1x2000", (2, 35)),
        ("audio", "2000", (2, 35)),
    ],
)
@torch.no_grad()
def test_each_runs_and_its_input_shows_in_its_output(name, size, output):
    workload = prepare(f"{NETWORKS}:{name}", None, False, [size], 2, "cpu")
    y = workload.example.run(workload.loaded.module)
    assert y.shape == output
    assert (y[0] - y[1]).abs().max() > 1e-3 * y.abs().max()
