"""The warnings that a model gives when it leaves the fast path."""

import warnings
from collections.abc import Sequence


class Notices:
    """Those of one model. Each kind is given once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, kind: str, message: str, category: type[Warning] = RuntimeWarning) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warnings.warn(message, category, stacklevel=3)

    def slow_size(self, cause: str) -> None:
        self.give(
            "size",
            f"convswap is slower than planned at this input size: {cause}. "
            "To plan a size, pass it to optimize() in shapes=[...].",
            UserWarning,
        )

    def in_float32(self, layers: Sequence[str]) -> None:
        self.give(
            "float32",
            f"convswap runs {len(layers)} int8 layers in float32, such as {layers[0]}, because "
            "their weights have changed since they were quantised, or those before them have. "
            "Optimise the model again, with its precision and calibration.",
        )

    def out_of_range(self) -> None:
        self.give(
            "range",
            "convswap computed an input again in float32, which is several times slower, because "
            "it holds NaN or takes int8 layers well outside their calibrated ranges. Check that "
            "inputs are scaled as the calibration data was, and time the model on real images "
            "rather than on torch.randn or zeros.",
        )


class Silence(Notices):
    """For a copy that is only measured. The model that is returned gives its own warnings."""

    def give(self, kind: str, message: str, category: type[Warning] = RuntimeWarning) -> None:
        pass
