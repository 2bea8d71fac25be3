"""The means and covariances that least squares needs of a layer's inputs and wanted outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.devices import backend_for

_ROWS_PER_PRODUCT = 2048
_PANEL = 768
_TRANSPOSED_ROWS = 64  # at a time, so that they stay in the cache


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT` for stacks of matrices."""
    if len(a) > 1 or backend_for(a.device).asynchronous or min(*a.shape[1:], b.shape[1]) < 64:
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

    def finish(self, centred: bool) -> Regression:
        """The second moments, about the means if `centred` and else about zero. Call it once."""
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
        return Regression(
            Covariance(second[:, :taps]),
            second[:, taps:],
            squares.clamp_min(0),
            mean[:, :taps],
            mean[:, taps:],
            self.count,
            centred,
        )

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


_LARGEST_SOLVED = 256


@dataclass(frozen=True)
class Covariance:
    """Exact, with a block for each group, or approximate, with one for each spatial frequency.

    A feature map's statistics are much the same everywhere, so within a patch its frequencies
    hardly correlate. Leaving that out makes a 3x3 layer's products 9 times cheaper.
    """

    blocks: Tensor
    waves: Tensor | None = None  # `[frequency, position in the kernel]`, orthonormal

    @property
    def width(self) -> int:
        return self.blocks.shape[1]

    def variances(self) -> Tensor:
        """`[group, 1, tap]`"""
        diagonals = self.blocks.diagonal(dim1=1, dim2=2).clamp_min(0).unsqueeze(1)
        if self.waves is None:
            return diagonals
        return diagonals.mean(0, keepdim=True).repeat(1, 1, len(self.waves))

    def among(self, taps: Tensor) -> Tensor:
        """`[group, tap, tap]`, for taps that are the same channels at every position."""
        if self.waves is None:
            return self.blocks[:, taps][:, :, taps]
        channels = taps[: len(taps) // len(self.waves)]
        blocks = self.blocks[:, channels][:, :, channels]
        pairs = self.waves[:, :, None] * self.waves[:, None]
        return torch.einsum("fpq,fcd->pcqd", pairs, blocks).reshape(1, len(taps), -1)

    def divided(self, scale: Tensor) -> Covariance:
        """Of the patches over `scale`, which is a function of `variances`."""
        scale = scale[:, :, : self.width]
        return replace(self, blocks=(self.blocks / scale).div_(scale.mT))

    def plus(self, variance: float) -> Covariance:
        blocks = self.blocks.clone()
        blocks.diagonal(dim1=1, dim2=2).add_(variance)
        return replace(self, blocks=blocks)

    def inverse(self) -> Covariance:
        upper = _inverted(torch.linalg.cholesky(self.blocks)).mT.contiguous()
        return replace(self, blocks=product(upper, upper))

    def times(self, rows: Tensor) -> Tensor:
        """`rows @ covariance`, for rows shaped `[group, row, tap]`."""
        if self.waves is None:
            return product(rows, self.blocks)
        bent = product(by_frequency(rows, self.waves), self.blocks)
        return (self.waves.T @ bent.transpose(0, 1)).view(rows.shape)


def _inverted(lower: Tensor) -> Tensor:
    """By halves, so that most of the work is in products. LAPACK's inverse keeps to one thread."""
    size, half = lower.shape[1], lower.shape[1] // 2
    if size <= _LARGEST_SOLVED:
        identity = torch.eye(size, dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower, identity, upper=False)
    first, second = _inverted(lower[:, :half, :half]), _inverted(lower[:, half:, half:])
    inverse = lower.new_zeros(lower.shape)
    inverse[:, :half, :half], inverse[:, half:, half:] = first, second
    inverse[:, half:, :half] = -product(second, product(first.mT, lower[:, half:, :half]))
    return inverse


def cosine_waves(height: int, width: int) -> Tensor:
    def along(size: int) -> Tensor:
        steps = torch.arange(size, dtype=torch.float32)
        return F.normalize(torch.cos(math.pi / size * steps[:, None] * (steps + 0.5)), dim=1)

    return torch.kron(along(height), along(width))


def by_frequency(rows: Tensor, waves: Tensor) -> Tensor:
    """From `[1, row, tap]` to `[frequency, row, channel]`."""
    return (waves @ rows.reshape(rows.shape[1], len(waves), -1)).transpose(0, 1)


Samples = Iterable[tuple[Tensor, Tensor]]  # inputs and targets, each `[group, sample, feature]`
_SAMPLES_PER_PRODUCT = 768


@dataclass(frozen=True)
class Regression:
    """Second moments, about the means or about zero."""

    inputs: Covariance
    cross: Tensor  # `[group, output, tap]`
    target_squares: Tensor  # `[group, output, 1]`
    input_mean: Tensor  # `[group, tap, 1]`
    target_mean: Tensor  # `[group, output, 1]`
    count: int
    centred: bool

    @classmethod
    def exact(cls, samples: Samples, centred: bool) -> Regression | None:
        """None if the samples are too few, or not finite."""
        moments = Moments()
        for inputs, targets in samples:
            moments.add(inputs.float(), targets)
        return moments.finish(centred)._if_finite() if moments.count >= 2 else None

    @classmethod
    def by_frequency(
        cls, samples: Samples, centred: bool, rows: Tensor, waves: Tensor
    ) -> Regression | None:
        """Under the approximate covariance. Only what `rows` miss of the targets is regressed on
        the samples, so that with nothing missing the best fit is still `rows`.
        """
        width = rows.shape[2] // len(waves)
        blocks, cross = rows.new_zeros(len(waves), width, width), torch.zeros_like(rows)
        moments, origin, total = Moments(), None, rows.new_zeros(())
        for inputs, targets in _joined(samples):
            own = product(inputs, rows.to(inputs.dtype)).float()
            moments.add(own.transpose(0, 2), targets.transpose(0, 2))  # each channel on its own
            if origin is None:  # sums about a rough mean keep their precision
                origin = inputs.float().mean(1, keepdim=True) * centred
            offsets = inputs - origin
            total = total + offsets.sum(1, keepdim=True)
            frequencies = by_frequency(offsets, waves)
            blocks.baddbmm_(frequencies.mT, frequencies)
            cross += (targets - own).to(inputs.dtype).mT @ offsets.to(inputs.dtype)
        if origin is None or moments.count < 2:
            return None
        outputs = moments.finish(centred)
        count, shape = outputs.count, (1, -1, 1)
        offset, target_mean = total / count, outputs.target_mean.reshape(shape)
        blocks /= count
        cross /= count
        if centred:
            frequencies = by_frequency(offset, waves)
            blocks.baddbmm_(frequencies.mT, frequencies, alpha=-1)
            cross -= (target_mean - outputs.input_mean.reshape(shape)) * offset
        covariance = Covariance(blocks, waves)
        own_cross = covariance.times(rows)
        # The targets' spread is put on the approximation's scale, by what it makes of `rows`.
        ratio = (outputs.target_squares / outputs.inputs.blocks).nan_to_num(1.0, 1.0)
        squares = ratio.reshape(shape) * (own_cross * rows).sum(2, keepdim=True)
        mean = (origin + offset).mT
        cross += own_cross
        return cls(covariance, cross, squares, mean, target_mean, count, centred)._if_finite()

    def input_moments(self, taps: Tensor) -> Tensor:
        """About zero, for taps as `Covariance.among` takes them."""
        moments, mean = self.inputs.among(taps), self.input_mean[:, taps]
        return moments.baddbmm(mean, mean.mT) if self.centred else moments

    def _if_finite(self) -> Regression | None:
        parts = (self.inputs.blocks, self.cross, self.target_squares)
        return self if all(part.sum().isfinite() for part in parts) else None


def _joined(samples: Samples) -> Iterator[list[Tensor]]:
    waiting: list[tuple[Tensor, Tensor]] = []
    for pair in samples:
        waiting.append(pair)
        if sum(inputs.shape[1] for inputs, _ in waiting) >= _SAMPLES_PER_PRODUCT:
            yield [torch.cat(parts, 1) for parts in zip(*waiting, strict=True)]
            waiting = []
    if waiting:
        yield [torch.cat(parts, 1) for parts in zip(*waiting, strict=True)]
