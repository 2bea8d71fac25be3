"""Models that symbolic tracing refuses, or that use their convolutions in unusual ways."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from convswap.frontend.capture.structure import flatten
from tests.cases.pruning import Net, images, relative_error, summarised, zero_share


class Branching(Net):
    def forward(self, x):
        x = self.features(x)
        return x.view(len(x), -1) if x.mean() > 0 else -x


class ThroughNumpy(Net):
    def forward(self, x):
        return self.features(torch.from_numpy(x.detach().numpy() * 2))


class Recurrent(Net):
    def forward(self, x):
        return self.blocks(self.features(x) * 0.5)


class Pyramid(Net):
    def forward(self, x):
        return {"levels": [self.features(level) for level in (x, F.avg_pool2d(x, 2))], "n": 2}


class Selecting(Net):
    """Like a detector, it runs its second stage on a selection that pruning changes."""

    def forward(self, x):
        x = self.blocks[0](self.stem(x))
        scores = x.mean((1, 2, 3))
        self.blocks[1](x[scores > scores.mean()])
        return x


class NoGradient(Net):
    @torch.no_grad()
    def forward(self, x):
        return self.features(x.mul_(2)).sigmoid_().mul_(3)


class Frozen(Net):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.first[1] = FrozenBatchNorm2d(12)

    def forward(self, x):
        return self.features(x)


@pytest.mark.parametrize(
    "kind", [Branching, ThroughNumpy, Recurrent, Pyramid, Selecting, NoGradient, Frozen]
)
def test_reconstruction_helps_any_model(kind):
    model, x = kind().eval(), images(8)
    errors = []
    for calibration in (images(32), "none"):
        pruned, _ = summarised(model, 0.6, calibration=calibration)
        assert zero_share(pruned) >= 0.6
        actual, expected = (flatten(net(x.clone()))[0][0] for net in (pruned, model))
        errors.append(relative_error(actual, expected))
    assert errors[0] < errors[1] / 2


class Scaled(Net):
    """Like YOLO's head, it makes a tensor at its first call and keeps it."""

    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = torch.arange(1.0, 7)
        return Net.forward(self, x.mul_(2).flip(3)[:, :, 1:]).mul_(self.scale)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_forward_without_gradients_is_pruned_as_any_other(mode):
    class Decorated(Scaled):
        forward = mode()(Scaled.forward)

    plain, decorated, data = Scaled(), Decorated(), images(32)
    decorated.load_state_dict(plain.state_dict())
    expected, _ = summarised(plain, 0.5, calibration=data)
    actual, summary = summarised(decorated, 0.5, calibration=data)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert "reconstruction" in summary.method and not summary.warnings


def test_a_layer_that_never_runs_takes_only_its_share():
    model = Net()
    model.auxiliary = nn.Conv2d(12, 12, 3)
    pruned, summary = summarised(model, 0.5)
    assert zero_share(pruned) == zero_share(pruned.auxiliary) == 0.5
    assert any("auxiliary" in warning for warning in summary.warnings)


def overall_error(pruned, model, *inputs):
    actual, expected = (flatten(net(*inputs))[0][0] for net in (pruned, model))
    return (actual - expected).norm() / (expected - expected.mean()).norm()


def test_tied_weights_stay_tied():
    model = Net()
    model.blocks[1].first[0].weight = model.blocks[0].first[0].weight
    pruned, summary = summarised(model, 0.5)
    assert pruned.blocks[1].first[0].weight is pruned.blocks[0].first[0].weight
    assert summary.sparsity == 0.5 and overall_error(pruned, model, images(16)) < 0.2


def test_further_arguments_come_from_the_data_or_else_from_the_example():
    class Masked(Net):
        def forward(self, x, mask, gain=1.0):
            return self.features(x * mask * gain)

    x, mask = images(16), torch.ones(16, 1, 12, 12)
    model = Masked()
    for example, calibration in (
        ((x[:2], mask[:2]), [(x, mask)]),
        ((x[:2], mask[:2]), [(x, torch.arange(16))]),
        ({"x": x[:1], "mask": mask[:1], "gain": 2.0}, x),
        ({"x": x[:1], "mask": mask[:1]}, [{"x": x, "mask": mask, "labels": torch.arange(16)}]),
    ):
        pruned, _ = summarised(model, 0.5, example_inputs=example, calibration=calibration)
        assert zero_share(pruned) == 0.5 and overall_error(pruned, model, x, mask) < 0.15


def test_lists_of_images_of_different_sizes():
    class Listed(Net):
        def forward(self, pictures):
            return [{"map": self.features(picture[None])} for picture in pictures]

    pairs = [((images(1)[0], images(1)[0, :, :8]), ({}, {})) for _ in range(6)]
    model = Listed()
    for calibration in (pairs, "builtin"):
        pruned, summary = summarised(
            model, 0.5, example_inputs=[images(1)[0]], calibration=calibration
        )
        assert summary.sparsity == 0.5 and overall_error(pruned, model, pairs[0][0]) < 0.2


def test_a_hugging_face_model_with_its_own_preprocessing(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 32], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    model.name_or_path = str(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
    )
    example = {"pixel_values": torch.randn(1, 3, 32, 32)}
    pruned, summary = summarised(model, 0.5, example_inputs=example)
    assert zero_share(pruned) == 0.5 and summary.calibration == "builtin"
    assert summary.change.agreement is not None
