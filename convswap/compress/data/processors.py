"""The preprocessing that a model's own library supplies, fitted to the example's size."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

# A picture as channels, height and width.
Processor = Callable[[Image.Image], Tensor]


def find_processor(
    model: nn.Module, shape: tuple[int, int, int], normalises: bool
) -> Processor | None:
    """Its results have `shape`. Unless it `normalises`, they run from 0 to 1."""
    channels, height, width = shape
    config = getattr(model, "pretrained_cfg", None)
    if isinstance(config, Mapping) and "torchvision_weights" in config:
        process = _torchvision(config["torchvision_weights"], max(height, width), normalises)
    elif isinstance(config, Mapping) and config.get("crop_mode") == "border":
        process = _timm(config, shape, normalises)
    elif getattr(model, "name_or_path", None):
        try:
            process = _hugging_face(model, shape, normalises)
        except Exception:  # offline, no processor, or one that is the repository's own code
            return None
    else:
        return None
    if len(process(_blank(shape))) != channels:
        return None
    return lambda picture: _fitted(process(picture.convert(_mode(channels))), height, width)


def _torchvision(weights: str, side: int, normalises: bool) -> Processor:
    import torchvision

    preset = torchvision.models.get_weight(weights).transforms()
    if hasattr(preset, "crop_size"):
        preset.resize_size = [round(preset.resize_size[0] * side / preset.crop_size[0])]
        preset.crop_size = [side]
    else:
        preset.resize_size = [side]
    if not normalises:
        preset.mean, preset.std = [0.0], [1.0]
    return lambda picture: preset(picture.convert("RGB"))


def _timm(config: Mapping[str, Any], shape: tuple[int, int, int], normalises: bool) -> Processor:
    from timm.data import create_transform, resolve_data_config

    settings = resolve_data_config({"input_size": shape}, config)
    transform = create_transform(**settings, normalize=normalises)
    return transform if normalises else lambda picture: transform(picture) / 255


def _hugging_face(model: Any, shape: tuple[int, int, int], normalises: bool) -> Processor:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(
        model.name_or_path, config=model.config, trust_remote_code=False
    )

    def process(picture: Image.Image) -> Tensor:
        pixels = processor(picture, return_tensors="pt")["pixel_values"][0].float()
        return pixels if normalises else pixels / 255

    if not normalises:
        if not hasattr(processor, "do_rescale"):
            raise TypeError("its scaling cannot be turned off")
        processor.do_rescale = processor.do_normalize = processor.include_top = False
    _, height, width = process(_blank(shape)).shape
    zooms = {"height": shape[1] / height, "width": shape[2] / width}
    for name in ("size", "crop_size", "pad_size"):
        if sizes := getattr(processor, name, None):
            for key, size in dict(sizes).items():
                zoom = zooms.get(key.removeprefix("max_"), max(zooms.values()))
                sizes[key] = size and round(size * zoom)
    return process


def _fitted(pixels: Tensor, height: int, width: int) -> Tensor:
    """The centre, for processors whose result has the picture's own shape."""
    zoom = max(height / pixels.shape[1], width / pixels.shape[2])
    if zoom != 1:
        size = [math.ceil(side * zoom) for side in pixels.shape[1:]]
        pixels = F.interpolate(pixels[None], size, mode="bilinear", antialias=True)[0]
    top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
    return pixels[:, top : top + height, left : left + width]


def _mode(channels: int) -> str:
    return "RGB" if channels == 3 else "L"


def _blank(shape: tuple[int, int, int]) -> Image.Image:
    return Image.new(_mode(shape[0]), (shape[2], shape[1]))
