"""A small residual network for the GPU tests."""

import torch
from torch import nn


class SmallResidual(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Sequential(*normalised(3, width, 3, stride=2), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(*normalised(width, 16, 1), nn.SiLU(), *normalised(16, width, 1))
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.relu(x + self.block(x)).mean((2, 3)))


def normalised(in_channels, out_channels, kernel, stride=1):
    """A convolution with every other weight zero, so 2:4 as well, and a used BatchNorm."""
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    conv.weight.data.view(-1)[::2] = 0
    norm = nn.BatchNorm2d(out_channels)
    norm.running_mean.normal_(std=0.1)
    norm.running_var.uniform_(0.2, 1)
    return conv, norm
