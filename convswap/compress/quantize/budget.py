"""Each layer's form: int8 with long runs, int8 with shorter ones, or float32."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from convswap.compress.quantize.rounding import UNBOUNDED

FLOAT32 = -1  # in place of a run
# Roughly the time of a multiply-add, by run. Only instruction sets without a dot product feel it.
_PRODUCT_TIMES = {UNBOUNDED: 1.0, 16: 1.0, 8: 1.08, 4: 1.25, 2: 1.5, 1: 1.6, FLOAT32: 4.0}
_WEIGHT_TIME = _OUTPUT_TIME = 24  # to move one as a byte, in multiply-adds
# However accurate the model, 1% more time is spent to take 1% of this off its squared error.
_FIRST_PRICE = 1.0
_LAST_PRICE = 1e-12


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

    def best(name: str, price: float) -> int:
        harm = harms[name]
        return min(harm, key=lambda form: harm[form] + price * work[name].time(form) / total)

    price = _FIRST_PRICE
    while price > _LAST_PRICE:
        forms = {name: best(name, price) for name in harms}
        if sum(harms[name][form] for name, form in forms.items()) <= most_harm:
            return forms
        price *= 0.9
    return dict.fromkeys(harms, FLOAT32)
