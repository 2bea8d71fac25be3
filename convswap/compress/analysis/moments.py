"""Running means and covariances of a layer's input patches and the outputs it should produce."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS_PER_PRODUCT = 2048
_PANEL = 768
_TRANSPOSED_ROWS = 64  # at a time, so that they stay in the cache


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT` for stacks of matrices."""
    if len(a) > 1 or a.device.type != "cpu" or min(*a.shape[1:], b.shape[1]) < 64:
        return a @ b.mT
    if b.shape[1] > 2 * a.shape[1]:  # each call repacks the filters, so they should be the smaller
        return product(b, a).mT.contiguous()
    # As a 1x1 convolution this goes to oneDNN, which on AMD is up to twice as fast as MKL.
    pixels = a.contiguous().unsqueeze(2).permute(0, 3, 1, 2)
    return F.conv2d(pixels, b[0, :, :, None, None]).permute(0, 2, 3, 1).squeeze(2)


class Moments:
    """Accumulates samples shaped `[group, sample, feature]`."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: list[Tensor] = []
        self._origin: Tensor | None = None

    def add(self, patches: Tensor, targets: Tensor) -> None:
        self._taps = patches.shape[2]
        self._waiting.append(torch.cat([patches, targets], dim=2))
        self.count += patches.shape[1]
        if sum(samples.shape[1] for samples in self._waiting) >= _ROWS_PER_PRODUCT:
            self._flush()

    def finish(self, centred: bool) -> None:
        """Set the results: second moments are about the means if `centred`, else about zero."""
        self._flush()
        assert self._origin is not None
        taps, offset = self._taps, self._sum / self.count
        mean = self._origin + offset
        for start in range(_PANEL, taps, _PANEL):
            panel = slice(start, min(start + _PANEL, taps))
            self._products[:, :start, panel] = self._products[:, panel, :start].mT
        second = self._products.div_(self.count).baddbmm_(offset, offset[:, :taps].mT, alpha=-1)
        squares = self._squares / self.count - offset[:, taps:] ** 2
        if not centred:
            second.baddbmm_(mean, mean[:, :taps].mT)
            squares += mean[:, taps:] ** 2
        self.inputs = second[:, :taps]  # [group, tap, tap]
        self.cross = second[:, taps:]  # [group, output, tap]
        self.target_squares = squares.clamp_min(0)  # [group, output, 1]
        self.input_mean, self.target_mean = mean[:, :taps], mean[:, taps:]
        del self._products

    def _flush(self) -> None:
        if not self._waiting:
            return
        chunks = (chunk for part in self._waiting for chunk in part.split(_TRANSPOSED_ROWS, dim=1))
        samples = torch.cat([chunk.mT for chunk in chunks], dim=2)
        self._waiting, taps = [], self._taps
        if self._origin is None:
            # Sums about a rough mean keep their precision in float32.
            self._origin = samples.mean(2, keepdim=True)
            self._sum = torch.zeros_like(self._origin)
            self._squares = torch.zeros_like(self._origin[:, taps:])
            self._products = samples.new_zeros(*samples.shape[:2], taps)
        samples -= self._origin
        self._sum += samples.sum(2, keepdim=True)
        self._squares += samples[:, taps:].square().sum(2, keepdim=True)
        # The input block is symmetric, so panels above its diagonal are skipped.
        for start in range(0, taps, _PANEL):
            panel = slice(start, min(start + _PANEL, taps))
            self._products[:, start:, panel] += product(samples[:, start:], samples[:, panel])
