"""A detector, a segmenter and an audio network, which the model libraries lack.

    convswap optimize bench/networks.py:detector --input-size 3x256x256
    python bench/peers.py bench/networks.py:unet --input-size 3x128x128
    python bench/peers.py bench/networks.py:audio --input-size 1x16000

Their weights are random, and scaled so that the input still shows in the output.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_STRIDES = (8, 16, 32)
_BINS = 16  # of each side's distance from its anchor


def conv_unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, eps=1e-3), nn.SiLU(inplace=True))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        self.convs = nn.Sequential(*(conv_unit(channels, channels, 3) for _ in range(2)))
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return x + self.convs(x) if self.shortcut else self.convs(x)


class C2f(nn.Module):
    """Half of the channels go through a chain of bottlenecks, and every link's output is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, shortcut: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.widen = conv_unit(inputs, 2 * half)
        self.chain = nn.ModuleList(Bottleneck(half, shortcut) for _ in range(depth))
        self.merge = conv_unit((2 + depth) * half, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.widen(x).chunk(2, 1))
        for link in self.chain:
            parts.append(link(parts[-1]))
        return self.merge(torch.cat(parts, 1))


class SPPF(nn.Module):
    """Three 5x5 max pools in a row, which see as far as 5x5, 9x9 and 13x13 ones."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow = conv_unit(channels, channels // 2)
        self.merge = conv_unit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.narrow(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
        return self.merge(torch.cat(parts, 1))


class DetectionHead(nn.Module):
    """Gives each anchor's box (centre and size, in pixels) and class scores, ready for NMS."""

    def __init__(self, widths: tuple[int, ...], classes: int) -> None:
        super().__init__()

        def branches(hidden: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(
                    conv_unit(width, hidden, 3),
                    conv_unit(hidden, hidden, 3),
                    nn.Conv2d(hidden, outputs, 1),
                )
                for width in widths
            )

        self.classes = classes
        self.boxes = branches(min(4 * _BINS, widths[0]), 4 * _BINS)
        self.scores = branches(max(widths[0], min(classes, 100)), classes)
        # Distribution focal loss: a distance is the expected value of its bins.
        self.expectation = nn.Conv2d(_BINS, 1, 1, bias=False).requires_grad_(False)
        self.expectation.weight.copy_(torch.arange(_BINS).view(1, _BINS, 1, 1))
        self.cached_for: torch.Size | None = None
        self.anchors, self.strides = torch.empty(0), torch.empty(0)

    def forward(self, maps: list[Tensor]) -> Tensor:
        if self.cached_for != maps[0].shape:
            self.anchors, self.strides = _anchor_grid(maps)
            self.cached_for = maps[0].shape
        batch = maps[0].shape[0]
        levels = [
            torch.cat((box(x), score(x)), 1).view(batch, 4 * _BINS + self.classes, -1)
            for x, box, score in zip(maps, self.boxes, self.scores, strict=True)
        ]
        bins, logits = torch.cat(levels, 2).split((4 * _BINS, self.classes), 1)
        odds = bins.view(batch, 4, _BINS, -1).transpose(1, 2).softmax(1)
        before, after = self.expectation(odds).view(batch, 4, -1).chunk(2, 1)
        first, last = self.anchors - before, self.anchors + after
        boxes = torch.cat(((first + last) / 2, last - first), 1) * self.strides
        return torch.cat((boxes, logits.sigmoid()), 1)


def _anchor_grid(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The centre of every cell of every map, in cells, and the cell's side in pixels."""
    centres, strides = [], []
    for x, stride in zip(maps, _STRIDES, strict=True):
        rows, columns = (torch.arange(n, dtype=x.dtype, device=x.device) + 0.5 for n in x.shape[2:])
        down, across = torch.meshgrid(rows, columns, indexing="ij")
        centres.append(torch.stack((across, down)).view(1, 2, -1))
        strides.append(x.new_full((1, 1, x.shape[2] * x.shape[3]), stride))
    return torch.cat(centres, 2), torch.cat(strides, 2)


class Detector(nn.Module):
    """Laid out like YOLOv8, whose n size has width 16. Image sides are multiples of 32."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        w1, w2, w3, w4, w5 = (width << level for level in range(5))

        def stage(inputs: int, outputs: int, depth: int) -> nn.Sequential:
            return nn.Sequential(
                conv_unit(inputs, outputs, 3, 2), C2f(outputs, outputs, depth, shortcut=True)
            )

        self.to_8 = nn.Sequential(conv_unit(3, w1, 3, 2), stage(w1, w2, 1), stage(w2, w3, 2))
        self.to_16 = stage(w3, w4, 2)
        self.to_32 = nn.Sequential(stage(w4, w5, 1), SPPF(w5))
        self.upsample = nn.Upsample(scale_factor=2)
        self.up_16, self.up_8 = C2f(w5 + w4, w4), C2f(w4 + w3, w3)
        self.shrink_8, self.down_16 = conv_unit(w3, w3, 3, 2), C2f(w3 + w4, w4)
        self.shrink_16, self.down_32 = conv_unit(w4, w4, 3, 2), C2f(w4 + w5, w5)
        self.head = DetectionHead((w3, w4, w5), classes)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.to_8(x)
        middle = self.to_16(fine)
        coarse = self.to_32(middle)
        middle = self.up_16(torch.cat((self.upsample(coarse), middle), 1))
        fine = self.up_8(torch.cat((self.upsample(middle), fine), 1))
        middle = self.down_16(torch.cat((self.shrink_8(fine), middle), 1))
        coarse = self.down_32(torch.cat((self.shrink_16(middle), coarse), 1))
        return self.head([fine, middle, coarse])


class UNet(nn.Module):
    """Four levels, GroupNorm and transposed convolutions. Image sides are multiples of 8."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()

        def two_convs(inputs: int, outputs: int) -> nn.Sequential:
            layers: list[nn.Module] = []
            for channels in (inputs, outputs):
                conv = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
                layers += [conv, nn.GroupNorm(8, outputs), nn.ReLU(inplace=True)]
            return nn.Sequential(*layers)

        widths = [width << level for level in range(4)]
        rising = list(pairwise(reversed(widths)))
        self.stem = two_convs(3, width)
        self.down = nn.ModuleList(two_convs(*pair) for pair in pairwise(widths))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in rising)
        self.up = nn.ModuleList(two_convs(*pair) for pair in rising)
        self.classify = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skipped = self.stem(x), []
        for down in self.down:
            skipped.append(x)
            x = down(F.max_pool2d(x, 2))
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat((skipped.pop(), enlarge(x)), 1))
        return self.classify(x)


class DilatedBlock(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation, bias=False),
            nn.BatchNorm1d(channels),
            nn.ReLU(inplace=True),
            nn.Conv1d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm1d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.convs(x))


class AudioNet(nn.Module):
    """Classifies a mono waveform, such as one second at 16 kHz: 1x16000."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()

        def strided(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
            conv = nn.Conv1d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
            return [conv, nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]

        layers = [*strided(1, width, 80, 4), nn.MaxPool1d(4)]
        for inputs, outputs in pairwise(width << level for level in range(4)):
            layers += [DilatedBlock(inputs, 1), DilatedBlock(inputs, 3)]
            layers += strided(inputs, outputs, 5, 2)
        self.features = nn.Sequential(*layers)
        self.classify = nn.Linear(8 * width, classes)

    def forward(self, waveform: Tensor) -> Tensor:
        return self.classify(self.features(waveform).mean(2))


def _initialised(model: nn.Module) -> nn.Module:
    """Under torch's default weights the signal fades with depth, and only biases come out."""
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d) and module.weight.requires_grad:
            nn.init.kaiming_normal_(module.weight)
    return model.eval()


def detector(width: int = 16, classes: int = 80) -> nn.Module:
    return _initialised(Detector(width, classes))


def unet(width: int = 32, classes: int = 2) -> nn.Module:
    return _initialised(UNet(width, classes))


def audio(width: int = 64, classes: int = 35) -> nn.Module:
    return _initialised(AudioNet(width, classes))
