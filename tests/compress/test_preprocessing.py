"""Pictures become what the model's own library would make of them."""

import random

import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

from convswap.compress.data.preprocessing import find_preprocessing
from convswap.models import load_model


@pytest.fixture
def picture():
    return Image.fromarray(torch.randint(256, (61, 85, 3), dtype=torch.uint8).numpy())


def centre(model, picture, height, width, mean=None, std=None):
    preprocessing = find_preprocessing(model, (1, 3, height, width), mean, std)
    assert preprocessing.known
    assert preprocessing.random_view(picture, random.Random(0), 0.3).shape == (3, height, width)
    return preprocessing.centre(picture)


@pytest.mark.parametrize("size", [(61, 45), (40, 77)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_preprocessing_is_timms_own(size, crop_mode):
    model = nn.Identity()
    model.pretrained_cfg = timm.get_pretrained_cfg("resnet50").to_dict() | {
        "input_size": (3, 32, 32),
        "crop_mode": crop_mode,
    }
    picture = Image.fromarray(torch.randint(256, (*size, 3), dtype=torch.uint8).numpy())
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(picture)
    actual = find_preprocessing(model, (1, 3, 32, 32), None, None).centre(picture)
    torch.testing.assert_close(actual, expected)


def test_preprocessing_is_torchvisions_own(picture):
    model = load_model("torchvision:shufflenet_v2_x1_5", random_weights=True).module
    preset = torchvision.models.ShuffleNet_V2_X1_5_Weights.DEFAULT.transforms
    assert centre(model, picture, 224, 224).equal(preset()(picture))
    assert centre(model, picture, 112, 112).equal(preset(crop_size=112, resize_size=116)(picture))
    expected = preset(mean=[0.5], std=[0.25])(picture)
    torch.testing.assert_close(centre(model, picture, 224, 224, 0.5, 0.25), expected)


def square(side):
    return {"height": side, "width": side}


SETTINGS = {
    "EfficientNet": lambda side: {"size": square(side), "include_top": True},
    "MobileViT": lambda side: {"size": {"shortest_edge": side * 5 // 4}, "crop_size": square(side)},
    "ConvNext": lambda side: {"size": {"shortest_edge": side}, "crop_pct": 0.8},
    "ViT": lambda side: {"size": square(side)},
    "Detr": lambda side: {"size": {"shortest_edge": side, "longest_edge": side * 2}},
}


def hugging_face(folder, family, side, **settings):
    """A stand-in for a model in `folder`, and the processor that is saved there."""
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, f"{family}ImageProcessor")
    processor = kind(**SETTINGS[family](side), **settings)
    processor.save_pretrained(folder)
    model = nn.Identity()
    model.name_or_path, model.config = str(folder), transformers.ResNetConfig()
    return model, lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]


@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize("side", [32, 64])
def test_preprocessing_is_hugging_faces_own(tmp_path, picture, family, side):
    model, _ = hugging_face(tmp_path / "saved", family, 32)
    expected = hugging_face(tmp_path / "resized", family, side)[1](picture)
    left = (expected.shape[2] - side) // 2
    torch.testing.assert_close(
        centre(model, picture, side, side), expected[..., left : left + side]
    )


def test_the_users_figures_replace_only_the_normalisation(tmp_path, picture):
    model, _ = hugging_face(tmp_path / "saved", "ConvNext", 32)
    figures = {"image_mean": [0.1] * 3, "image_std": [2.0] * 3}
    expected = hugging_face(tmp_path / "changed", "ConvNext", 32, **figures)[1](picture)
    torch.testing.assert_close(centre(model, picture, 32, 32, 0.1, 2), expected)


def test_a_processor_that_cannot_be_loaded_is_unknown(tmp_path):
    model, _ = hugging_face(tmp_path, "ViT", 32)
    (tmp_path / "preprocessor_config.json").write_text("{")
    assert not find_preprocessing(model, (1, 3, 32, 32), None, None).known


@pytest.mark.parametrize(
    ("name", "mean"), [("efficientnet_v2_l", 0.5), ("efficientnet_v2_s", 0.485)]
)
def test_torchvision_architectures_get_their_own_normalisation(name, mean):
    with torch.device("meta"):
        model = torchvision.models.get_model(name, num_classes=3)
    assert find_preprocessing(model, (1, 3, 32, 32), None, None).mean[0] == mean


def test_a_crop_above_one_pads_as_timm_does():
    model = nn.Conv2d(3, 4, 1)
    config = {"mean": (0.5,) * 3, "std": (0.2,) * 3, "crop_pct": 1.15, "interpolation": "bicubic"}
    model.pretrained_cfg = config
    picture = Image.fromarray(torch.randint(256, (50, 70, 3), dtype=torch.uint8).numpy())
    expected = timm.data.create_transform((3, 32, 32), **config)(picture)
    torch.testing.assert_close(
        find_preprocessing(model, (1, 3, 32, 32), None, None).centre(picture), expected
    )
