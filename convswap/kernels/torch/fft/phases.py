"""The time that each phase of an FFT convolution takes."""

from __future__ import annotations

from functools import partial

import numpy as np
from torch import Tensor

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.torch.fft.small_maps import pipeline_for
from convswap.support.timer import Spread, time_interleaved


def time_phases(
    spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling, x: Tensor, rounds: int = 5
) -> dict[str, Spread]:
    """Seconds for the whole batch. The bias belongs to the epilogue, which is no phase."""
    pipeline = pipeline_for(spec, tiling, weight.device)
    packed = pipeline.pack(weight.detach())
    totals: dict[str, np.ndarray] = {}
    for images, band in pipeline.pieces(len(x)):
        value, calls = x[images], {}
        for name, phase in pipeline.phases(band, packed).items():
            calls[name] = partial(phase, value)
            value = phase(value)
        timed = time_interleaved(calls, min_rounds=rounds, max_rounds=rounds, device=spec.device)
        for name, spread in timed.items():
            totals[name] = totals.get(name, 0) + np.array(spread.samples)
    return {name: Spread(tuple(seconds.tolist())) for name, seconds in totals.items()}
