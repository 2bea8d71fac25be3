"""Turning a picture into the tensor that a model was trained on."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from convswap.support.errors import InputError

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop_pct": 0.875}


@dataclass(frozen=True)
class Preprocessing:
    channels: int
    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    known: bool  # False if nothing says how the model's inputs are normalised
    crop: float = 1.0  # the share of the resized picture's side that is used
    squash: bool = False  # whether resizing ignores the aspect ratio
    resampling: Image.Resampling = Image.Resampling.BILINEAR

    def centre(self, picture: Image.Image) -> Tensor:
        """The view that the model is evaluated on."""
        width, height = int(self.width / self.crop), int(self.height / self.crop)
        if not self.squash:
            zoom = max(width / picture.width, height / picture.height)
            width = max(width, int(picture.width * zoom))
            height = max(height, int(picture.height * zoom))
        left, top = round((width - self.width) / 2), round((height - self.height) / 2)
        resized = picture.resize((width, height), self.resampling)
        return self._normalise(resized.crop((left, top, left + self.width, top + self.height)))

    def random_view(self, picture: Image.Image, rng: random.Random, least_area: float) -> Tensor:
        """A crop of random size, shape and place, mirrored half of the time."""
        aspect = self.width / self.height * math.exp(rng.uniform(-0.25, 0.25))
        width = min(picture.width, picture.height * aspect) * rng.uniform(least_area, 1) ** 0.5
        height = min(width / aspect, picture.height)
        left, top = rng.uniform(0, picture.width - width), rng.uniform(0, picture.height - height)
        box = (left, top, min(left + width, picture.width), min(top + height, picture.height))
        view = self._normalise(picture.resize((self.width, self.height), self.resampling, box))
        return view.flip(2) if rng.random() < 0.5 else view

    def _normalise(self, picture: Image.Image) -> Tensor:
        pixels = np.array(picture.convert("RGB" if self.channels == 3 else "L"), dtype=np.float32)
        scaled = torch.from_numpy(np.atleast_3d(pixels)) / 255
        return ((scaled - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(2, 0, 1)


def find_preprocessing(
    model: nn.Module, shape: Sequence[int], mean: Any, std: Any
) -> Preprocessing | None:
    """The user's figures, else the model's own. None if inputs of this shape are not pictures."""
    if (mean is None) != (std is None):
        raise InputError("give mean and std together")
    if len(shape) not in (3, 4) or shape[-3] not in (1, 3):
        return None
    channels, height, width = shape[-3:]
    config = _configuration(model)
    if mean is not None:
        mean, std = _per_channel(mean, "mean", channels), _per_channel(std, "std", channels)
        if min(std) <= 0:
            raise InputError(f"std must be positive, got {std}")
    elif len(config.get("mean") or ()) == len(config.get("std") or ()) == channels:
        mean, std = tuple(config["mean"]), tuple(config["std"])
    method = str(config.get("interpolation", "")).upper()
    return Preprocessing(
        channels,
        height,
        width,
        mean or (0.0,),
        std or (1.0,),
        known=mean is not None,
        crop=min(config.get("crop_pct") or 1.0, 1.0),
        squash=config.get("crop_mode") == "squash",
        resampling=Image.Resampling.__members__.get(method, Image.Resampling.BILINEAR),
    )


def _per_channel(values: Any, name: str, channels: int) -> tuple[float, ...]:
    try:
        numbers = torch.as_tensor(values, dtype=torch.float64).flatten()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be numbers, got {values!r}") from error
    if len(numbers) not in (1, channels) or not numbers.isfinite().all():
        raise InputError(
            f"{name} must be one finite number, or one for each of {channels} input channels; "
            f"got {values!r}"
        )
    return tuple(numbers.tolist())


def _configuration(model: nn.Module) -> Mapping[str, Any]:
    """The model's preprocessing, in the keys of timm's `pretrained_cfg`."""
    for attribute in ("pretrained_cfg", "default_cfg"):
        if isinstance(config := getattr(model, attribute, None), Mapping) and config:
            return config
    home = type(model).__module__
    if home.startswith("torchvision.models.detection"):
        return {"mean": (0.0,) * 3, "std": (1.0,) * 3}  # these normalise their inputs themselves
    if home.startswith("torchvision.models"):
        return _IMAGENET
    return _hugging_face_configuration(getattr(model, "name_or_path", None))


def _hugging_face_configuration(source: Any) -> Mapping[str, Any]:
    if not source or not isinstance(source, str):
        return {}
    file_name = "preprocessor_config.json"
    try:
        path = Path(source, file_name)
        if not Path(source).is_dir():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(source, file_name))
        config = json.loads(path.read_text(encoding="utf-8"))
    except Exception:  # offline, or no such file: the preprocessing is unknown
        return {}
    normalises = config.get("do_normalize", True)
    return {
        "mean": config.get("image_mean") if normalises else (0.0,) * 3,
        "std": config.get("image_std") if normalises else (1.0,) * 3,
        "crop_pct": config.get("crop_pct"),
        "interpolation": "bicubic" if config.get("resample") == 3 else "bilinear",
    }
