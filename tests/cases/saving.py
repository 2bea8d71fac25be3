"""Models and file surgery for the tests of save and load."""

import json

import torch
import torch.nn.functional as F
from torch import nn

from convswap.formats.saving import container


def formula(shape, salt):
    """Values that depend on no random generator, so that they are the same in every release."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) ** 2 * 31 + salt * 17) % 61 - 30).view(shape) / 64


class Keepsake(nn.Module):
    """The model in tests/data/version-1.safetensors. Never change it."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.sparse = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.gate = nn.Conv2d(8, 8, 1)
        self.head = nn.Linear(16, 4)
        self.register_buffer("mean", formula((1, 3, 1, 1), 0), persistent=False)
        with torch.no_grad():
            for salt, tensor in enumerate(self.parameters(), 1):
                tensor.copy_(formula(tensor.shape, salt))
            self.stem[1].running_mean.copy_(formula((8,), 20))
            self.sparse.weight.mul_(self.sparse.weight.abs() > 0.3)
        self.eval()

    def forward(self, x, scale=2.0):
        x = F.max_pool2d(self.stem(x - self.mean), 2)
        y = F.silu(self.sparse(x) + x)
        y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        left, right = torch.cat([x, y], 1).chunk(2, 1)
        assert left.shape[1] == 8
        y = F.adaptive_avg_pool2d(torch.cat([right, left[..., :].clamp(max=torch.inf)], 1), 1)
        return {"logits": self.head(y.view(x.size(0) * 1, -1)) * scale, "maps": (right, None)}


class Branching(nn.Module):
    """Its own forward cannot be traced."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
        self.offset = torch.randn(())

    def forward(self, x, mask):
        y = self.body(x * mask) + self.offset
        return y if y.sum() > -1e9 else -y


def contents(path):
    found = container.read(path)
    return json.loads(json.dumps(found.manifest)), {
        k: v.clone() for k, v in found.tensors().items()
    }


def rewritten(source, target, change):
    """A file with a valid checksum, as someone who knows the format would write it."""
    manifest, tensors = contents(source)
    change(manifest, tensors)
    container.write(target, manifest, tensors)
    return target
