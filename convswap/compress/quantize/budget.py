"""Each layer's form: int8 with long runs, int8 with shorter ones, or float32."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from convswap.compress.quantize.rounding import UNBOUNDED

FLOAT32 = -1  # in place of a run
# Roughly the time of a multiply-add, by run. Only instruction sets without a dot product feel it.
_PRODUCT_TIMES = {UNBOUNDED: 1.0, 16: 1.0, 8: 1.08, 4: 1.25, 2: 1.5, 1: 1.6, FLOAT32: 4.0}
_WEIGHT_TIME = _OUTPUT_TIME = 24  # to move one as a byte, in multiply-adds
# A price is the squared error that the model's whole time is worth. Shorter runs are cheap, and are
# bought at this price however accurate the model. float32 is bought only to stay within the limit.
_RUN_PRICE = 0.25
_PRICES = [*(0.9**power for power in range(-200, 260)), 0.0]


@dataclass(frozen=True)
class Work:
    """What a layer does for one image."""

    products: float
    traffic: float

    @classmethod
    def of(cls, weight: Tensor, pixels: float) -> Work:
        traffic = _WEIGHT_TIME * weight.numel() + _OUTPUT_TIME * pixels * len(weight)
        return cls(pixels * weight.numel(), traffic)

    def time(self, form: int) -> float:
        return self.products * _PRODUCT_TIMES[form] + self.traffic * (4 if form == FLOAT32 else 1)


def choose_forms(
    harms: Mapping[str, Mapping[int, float]], work: Mapping[str, Work], most_harm: float
) -> dict[str, int]:
    """The fastest choice within `most_harm`, given each layer's harm in each of its forms."""
    total = sum(each.time(UNBOUNDED) for each in work.values())

    def cost(name: str, form: int, price: float) -> float:
        return harms[name][form] + price * work[name].time(form) / total

    def best(name: str, price: float) -> int:
        runs = (form for form in harms[name] if form != FLOAT32)
        run = min(runs, key=lambda run: cost(name, run, min(price, _RUN_PRICE)))
        return min(run, FLOAT32, key=lambda form: cost(name, form, price))

    def fits(price: float) -> bool:
        return sum(harms[name][best(name, price)] for name in harms) <= most_harm

    price = _PRICES[bisect.bisect_left(_PRICES, True, hi=len(_PRICES) - 1, key=fits)]
    return {name: best(name, price) for name in harms}
