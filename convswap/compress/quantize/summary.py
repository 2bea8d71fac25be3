"""What quantising did, as plain data for the report. Its cost is in the report's steps."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerPrecision:
    name: str  # of a convolution or a linear layer
    precision: str
    note: str = ""  # why it stays in float32, if it does


@dataclass(frozen=True)
class QuantizationSummary:
    calibration: str  # "builtin", "folder" or "data"
    calibration_description: str
    seed: int
    seconds: float  # for calibrating and rounding, without planning or assessment
    layers: tuple[LayerPrecision, ...]
    warnings: tuple[str, ...] = ()
    example_error: float | None = None  # on the caller's example, over the spread of its outputs
    mismatch: str = ""  # how that example is unlike the calibration data, if it is

    def float_layers(self) -> dict[str, list[str]]:
        """Their names, by reason."""
        names: dict[str, list[str]] = {}
        for layer in self.layers:
            if layer.note:
                names.setdefault(layer.note, []).append(layer.name)
        return names
