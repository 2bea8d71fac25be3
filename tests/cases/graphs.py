"""Helpers for the tests of capture and of the optimised module."""

import copy
import warnings
from contextlib import contextmanager

import torch
from torch import nn

import convswap
from convswap.compiler.inventory import RegionInventory
from convswap.frontend.capture.inputs import example_for
from convswap.frontend.capture.structure import flatten
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.wrapper import implementations, noting_runs
from convswap.support.comparing import scaled_error

CHANNELS = 8


def image(batch=2, height=10, width=10):
    return torch.randn(batch, CHANNELS, height, width)


def conv(kind=nn.Conv2d, **settings):
    """The same shape everywhere, so that compiled kernels and timings are shared between tests."""
    return kind(CHANNELS, CHANNELS, 3, **{"padding": 1, "bias": False, **settings})


def block():
    return nn.Sequential(conv(), nn.BatchNorm2d(CHANNELS), nn.ReLU())


class Net(nn.Module):
    """A model from a function of itself and its inputs, and named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, *rest, **keywords):
        return self.function(self, x, *rest, **keywords)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_classes = 5
        self.temperature, self.settings = 1.0, {"offset": 0.0}
        self.stem, self.body = block(), block()
        self.dropout = nn.Dropout(0.5)
        self.fc = nn.Linear(CHANNELS, self.num_classes)

    def forward(self, x):
        x = self.stem(x)
        pooled = (x + self.body(x)).mean((-2, -1))
        return self.fc(self.dropout(pooled)) / self.temperature + self.settings["offset"]


@torch.no_grad()
def randomised(model):
    """Default BatchNorm statistics are the identity, and would hide a wrong fold."""
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 1.5)
        if "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None:
            module.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(module.weight).sign())
            module.bias.normal_(0, 0.3)
    return model.eval()


def forced(model, example=None, force="shift", **options):
    example = image() if example is None else example
    return convswap.optimize(model, example, force=force, **options)


def assert_same(actual, expected, tolerance=1e-4):
    (ours, our_structure), (theirs, their_structure) = flatten(actual), flatten(expected)
    assert our_structure == their_structure
    assert theirs
    for a, b in zip(ours, theirs, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert scaled_error(a, b) <= tolerance


@torch.no_grad()
def assert_agrees(fast, model, *args, **kwargs):
    """The same result and the same effect on the arguments, by whatever path."""
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    assert_same(fast(*ours[0], **ours[1]), model(*theirs[0], **theirs[1]))
    for a, b in zip(flatten(ours)[0], flatten(theirs)[0], strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def assert_behaves(fast, model, *args, **kwargs):
    """It agrees, and on the fast path."""
    with noting_runs() as runs:
        assert_agrees(fast, model, *args, **kwargs)
    assert runs, "the original computation ran"


def assert_falls_back(fast, model, *args, **kwargs):
    """It agrees, because the original computation ran."""
    with noting_runs() as runs:
        assert_agrees(fast, model, *args, **kwargs)
    assert not runs


def ran(fast, *args, **kwargs):
    """The implementation of each convolution that a region ran."""
    return [implementation for _, implementation in implementations(fast, *args, **kwargs)]


def skipped(fast):
    return {each.name: each.reason for each in fast.report.skipped}


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "convswap")
        yield


def in_regions(model, x):
    """Runs regions through their references, which compiles nothing."""
    example = example_for(model, x)
    traces = capture(model, example).traces
    return RegionInventory(model, traces, [example]).in_torch(model, example, range(len(traces)))
