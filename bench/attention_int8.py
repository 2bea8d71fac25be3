"""What int8 does to pretrained DETR's detections and DINOv2's features, on held-out photographs.

python bench/attention_int8.py detr --calibration photos/ --eval val/ --side 384
"""

import argparse
from pathlib import Path

import current
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import ops, transforms

import convswap

CONFIDENT, STILL_FOUND, OVERLAP = 0.7, 0.5, 0.7


def photographs(folder: Path, side: int, count: int) -> Tensor:
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".png"))
    images = (Image.open(path).convert("RGB") for path in paths[:: max(len(paths) // count, 1)])
    return torch.stack([normalise(transforms.ToTensor()(i.resize((side, side)))) for i in images])


def detections(result: tuple[Tensor, Tensor], least: float) -> tuple[Tensor, Tensor]:
    scores, labels = result[0][0].softmax(-1)[:, :-1].max(-1)
    return labels[scores > least], ops.box_convert(result[1][0][scores > least], "cxcywh", "xyxy")


def kept(these: list, those: list) -> str:
    """The confident detections of `these` that `those` have too, with the same label."""
    found = total = 0
    for one, other in zip(these, those, strict=True):
        labels, boxes = detections(one, CONFIDENT)
        other_labels, other_boxes = detections(other, STILL_FOUND)
        same = (labels[:, None] == other_labels) & (ops.box_iou(boxes, other_boxes) > OVERLAP)
        found, total = found + int(same.any(1).sum()), total + len(labels)
    return f"{found} of {total}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["detr", "dinov2_small"])
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--eval", type=Path, required=True)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--images", type=int, default=100)
    options = parser.parse_args()
    model = getattr(current, options.model)()
    calibration = photographs(options.calibration, options.side, 72)
    images = photographs(options.eval, options.side, options.images).split(1)
    fast = convswap.optimize(model, calibration[:1], precision="int8", calibration=calibration)
    print(fast.report)
    with torch.no_grad():
        before, after = ([each(image) for image in images] for each in (model, fast))
    if options.model == "detr":
        print(f"int8 finds {kept(before, after)} of float32's detections")
        print(f"float32 finds {kept(after, before)} of int8's")
        return
    old, new = (F.normalize(torch.cat(each), dim=-1) for each in (before, after))
    cosine, nearest = (old * new).sum(-1), (new[:, 0] @ old[:, 0].T).argmax(1)
    print(f"Cosine: class token {cosine[:, 0].mean():.3f} (least {cosine[:, 0].min():.3f})")
    print(f"Cosine: patch tokens {cosine[:, 1:].mean():.3f}")
    print(f"{(nearest == torch.arange(len(old))).sum()} of {len(old)} retrieve their own image")


if __name__ == "__main__":
    main()
