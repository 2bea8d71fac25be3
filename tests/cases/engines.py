"""Stand-ins for the engines that benchmarks compare."""

import torch

from convswap.benchmarks.comparison import Reference, compare
from convswap.benchmarks.engines import Engine
from convswap.support.progress import silent

IMAGE = torch.randn(1, 3, 8, 8)


class Scripted(Engine):
    def __init__(self, name, is_peer=True, lossy=False, **runs):
        self.name, self.is_peer, self.lossy, self.runs = name, is_peer, lossy, runs

    def variants(self, x):
        return self.runs


def compared(*engines):
    rows = compare(engines, IMAGE, Reference([IMAGE], 1e-3), 0.01, silent)
    return {row["engine"]: row for row in rows}
