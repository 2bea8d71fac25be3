"""Today's detectors, segmenters and attention models, each at its usual size.

    pip install timm transformers ultralytics segmentation-models-pytorch
    python bench/peers.py bench/current.py:yolo11n

DETR and DINOv2 have their trained weights. The others' are random.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from convswap.benchmarks.comparison import enliven

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}


class Answer(nn.Module):
    """The part of a model's result that a program goes on with, which every engine must compute."""

    def __init__(self, model: nn.Module, side: int, pick: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self.pick = model, pick
        self.pretrained_cfg = {"input_size": (3, side, side)}

    def forward(self, x: Tensor) -> Any:
        return self.pick(self.model(x))


@torch.no_grad()
def _untrained(model: nn.Module, side: int, pick: Callable[[Any], Any] = lambda y: y) -> nn.Module:
    """Scales that start at zero would hide whole branches, from timing and from parity."""
    for name, parameter in model.named_parameters():
        if "bias" not in name and parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.2)
    answer = Answer(model, side, pick).eval()
    enliven(answer, torch.randn(1, 3, side, side))
    return answer


def _yolo(name: str) -> nn.Module:
    from ultralytics import YOLO

    return _untrained(YOLO(f"{name}.yaml").model, 640, lambda result: result[0])


def _timm(name: str) -> nn.Module:
    import timm

    model = timm.create_model(name)
    return _untrained(model, model.pretrained_cfg["input_size"][1])


def yolo11n() -> nn.Module:
    return _yolo("yolo11n")


def yolo26n() -> nn.Module:
    return _yolo("yolo26n")


def deeplabv3plus() -> nn.Module:
    import segmentation_models_pytorch as smp

    return _untrained(smp.DeepLabV3Plus("mobilenet_v2", encoder_weights=None, classes=3), 512)


def mobilevit_xs() -> nn.Module:
    return _timm("mobilevit_xs")


def efficientvit_b0() -> nn.Module:
    return _timm("efficientvit_b0")


def mobilenetv4_hybrid() -> nn.Module:
    return _timm("mobilenetv4_hybrid_medium")


def swin_tiny() -> nn.Module:
    return _timm("swin_tiny_patch4_window7_224")


def convnextv2_pico() -> nn.Module:
    return _timm("convnextv2_pico")


def segformer_b0() -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150))
    return _untrained(model, 512, lambda result: result.logits)


def detr() -> nn.Module:
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Answer(model, 800, lambda result: (result.logits, result.pred_boxes)).eval()


def dinov2_small() -> nn.Module:
    from transformers import Dinov2Model

    model = Dinov2Model.from_pretrained("facebook/dinov2-small")
    return Answer(model, 224, lambda result: result.last_hidden_state).eval()
