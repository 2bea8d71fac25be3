"""Turns a picture into the tensor that a model was trained on, by its own library's rules."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from convswap.support.errors import InputError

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


_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop_pct": 0.875}


@dataclass(frozen=True)
class Preprocessing:
    channels: int
    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    known: bool  # False if nothing says how the model's inputs are normalised
    crop: float = 1.0  # the share of the resized picture's side that is used; above 1, it is padded
    squash: bool = False  # whether resizing ignores the aspect ratio
    resampling: Image.Resampling = Image.Resampling.BILINEAR
    # The model's own, in place of the three above. `mean` and `std` apply to its result.
    processor: Processor | None = None

    def centre(self, picture: Image.Image) -> Tensor:
        """The view that the model is evaluated on."""
        if self.processor:
            return self._normalise(self.processor(picture).permute(1, 2, 0))
        width, height = int(self.width / self.crop), int(self.height / self.crop)
        if not self.squash:
            zoom = max(width / picture.width, height / picture.height)
            width = max(width, int(picture.width * zoom))
            height = max(height, int(picture.height * zoom))
        # As torchvision's CenterCrop, which puts the odd pixel of padding last.
        spare = (width - self.width, height - self.height)
        left, top = (round(each / 2) if each >= 0 else -(-each // 2) for each in spare)
        resized = picture.resize((width, height), self.resampling)
        return self._tensor(resized.crop((left, top, left + self.width, top + self.height)))

    def random_view(self, picture: Image.Image, rng: random.Random, least_area: float) -> Tensor:
        """A crop of random size, shape and place, mirrored half of the time."""
        aspect = self.width / self.height * math.exp(rng.uniform(-0.25, 0.25))
        width = min(picture.width, picture.height * aspect) * rng.uniform(least_area, 1) ** 0.5
        height = min(width / aspect, picture.height)
        left, top = rng.uniform(0, picture.width - width), rng.uniform(0, picture.height - height)
        box = (left, top, min(left + width, picture.width), min(top + height, picture.height))
        if self.processor:
            right, bottom = map(math.ceil, box[2:])
            view = self.centre(picture.crop((int(left), int(top), right, bottom)))
        else:
            view = self._tensor(picture.resize((self.width, self.height), self.resampling, box))
        return view.flip(2) if rng.random() < 0.5 else view

    def _tensor(self, picture: Image.Image) -> Tensor:
        pixels = np.array(picture.convert(_mode(self.channels)), dtype=np.float32)
        return self._normalise(torch.from_numpy(np.atleast_3d(pixels)) / 255)

    def _normalise(self, pixels: Tensor) -> Tensor:
        """From height, width and channels."""
        return ((pixels - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(2, 0, 1)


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
    processor = find_processor(model, (channels, height, width), normalises=mean is None)
    if mean is not None:
        mean, std = _per_channel(mean, "mean", channels), _per_channel(std, "std", channels)
        if min(std) <= 0:
            raise InputError(f"std must be positive, got {std}")
    elif processor:
        mean, std = (0.0,), (1.0,)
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
        crop=config.get("crop_pct") or 1.0,
        squash=config.get("crop_mode") == "squash",
        resampling=Image.Resampling.__members__.get(method, Image.Resampling.BILINEAR),
        processor=processor,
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
    return _IMAGENET | _own_normalisation(model) if home.startswith("torchvision.models") else {}


def _own_normalisation(model: nn.Module) -> dict[str, Any]:
    """Of the torchvision architecture with this model's convolutions, if it is not ImageNet's."""
    import torchvision

    def shapes(module: nn.Module) -> list[torch.Size]:
        return [each.weight.shape for each in module.modules() if isinstance(each, nn.Conv2d)]

    for name in torchvision.models.list_models(torchvision.models):
        builder = torchvision.models.get_model_builder(name)
        if builder.__module__ != type(model).__module__:
            continue
        preset = torchvision.models.get_model_weights(name).DEFAULT.transforms()
        if tuple(preset.mean) != _IMAGENET["mean"]:
            with torch.device("meta"):
                if shapes(builder()) == shapes(model):
                    return {"mean": preset.mean, "std": preset.std}
    return {}
