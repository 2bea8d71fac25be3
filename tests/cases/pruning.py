"""Small models, data and image folders for the pruning tests."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from convswap.compress.job import open_job
from convswap.recipe import Recipe
from convswap.search.candidates import LayerSeconds
from convswap.search.pruning import prune_with_summary

SIDE = 12
CONFIGURATION = {"mean": (0.5,) * 3, "std": (0.25,) * 3, "input_size": (3, SIDE, SIDE)}


def conv_bn(inputs, outputs, kernel=3, **options):
    norm = nn.BatchNorm2d(outputs)
    nn.init.uniform_(norm.weight, 0.5, 1.5)
    nn.init.normal_(norm.bias, 0.2, 0.2)
    norm.running_var.uniform_(0.1, 0.3)
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(conv, norm)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = conv_bn(width, width), conv_bn(width, width, 1)

    def forward(self, x):
        y = self.second(self.first(x).relu_())
        y += x
        return y.relu_()


class Net(nn.Module):
    def __init__(self, channels=3, blocks=2, classes=6, width=12):
        super().__init__()
        self.pretrained_cfg = {**CONFIGURATION, "input_size": (channels, SIDE, SIDE)}
        self.stem = conv_bn(channels, width, stride=2)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.head = nn.Linear(width, classes)
        self.eval()

    def features(self, x):
        return self.blocks(self.stem(x).relu())

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


def images(count, channels=3):
    """Smooth noise: neighbouring pixels correlate, as they do in photographs."""
    return F.interpolate(torch.randn(count, channels, 3, 3), (SIDE, SIDE), mode="bilinear")


def convs(model):
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]


def zero_share(model):
    return torch.cat([conv.weight.flatten() == 0 for conv in convs(model)]).double().mean().item()


def relative_error(actual, expected):
    return ((actual - expected).norm() / (expected - expected.mean(0)).norm()).item()


def centred_net(count=96):
    """A classifier whose predictions depend on its input, and inputs with those predictions."""
    model, x = Net(), images(count)
    with torch.no_grad():
        model.head.bias -= model(x).mean(0)
        return model, x, model(x).argmax(1)


class Stopwatch:
    """A machine on which each weight takes a second, and `dense` layers take that share of it."""

    def __init__(self, dense=None, kinds=nn.Conv2d):
        self.dense, self.kinds = dense or {}, kinds

    def baseline(self, model):
        return model

    def layers(self, model):
        return {
            id(conv.weight): LayerSeconds(
                0.1 * conv.weight.numel() + int(conv.weight.count_nonzero()),
                self.dense.get(name, 1) * conv.weight.numel(),
            )
            for name, conv in model.named_modules()
            if isinstance(conv, self.kinds)
        }

    def layer_seconds(self, candidate):
        return self.layers(candidate.model)

    def seconds(self, candidates):
        return self.models([each.model for each in candidates])

    def models(self, models):
        return [sum(min(t.sparse, t.dense) for t in self.layers(m).values()) for m in models]


def summarised(model, amount=None, *, example_inputs=None, stopwatch=None, **options):
    """The pruned model and its summary."""
    return prune_with_summary(model, Recipe(prune=amount, **options), example_inputs, stopwatch)


def job_for(model, example_inputs=None, **options):
    lossy = {} if {"precision", "max_drop"} & options.keys() else {"prune": 0}
    return open_job(model, Recipe(**lossy | options), example_inputs)


def write_image(path, colour=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = torch.randint(256, (16, 20, 3)).numpy().astype(np.uint8)
    (Image.new("RGB", (20, 16), colour) if colour else Image.fromarray(pixels)).save(path)
    return path
