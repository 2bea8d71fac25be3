"""Image folders and accuracy."""

import pytest
import torch
from torch import nn

from convswap.search.evaluator import PairedCounts
from convswap.support.errors import InputError
from tests.cases.pruning import Net, Stopwatch, centred_net, images, summarised, write_image


def test_strays_are_ignored_and_unreadable_files_are_named(tmp_path):
    good = write_image(tmp_path / "deep" / "good.JPG")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    (tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:-100])
    for name in ("notes.txt", "._good.jpg", "text.png"):
        (tmp_path / name).write_text("not a picture")
    _, summary = summarised(Net(blocks=1), 0.2, calibration=tmp_path)
    assert (summary.calibration, summary.calibration_images) == ("folder", 1)
    skipped = [warning for warning in summary.warnings if "unreadable" in warning]
    assert len(skipped) == 2 and "cut.jpg" in skipped[0] and "text.png" in skipped[1]


@pytest.mark.parametrize("argument", ["calibration", "eval_data"])
def test_folders_without_images_are_refused(tmp_path, argument):
    with pytest.raises(InputError, match="holds no images"):
        summarised(Net(), 0.5, **{argument: tmp_path})
    (tmp_path / "broken.png").write_text("")
    with pytest.raises(InputError, match=r"broken\.png"):
        summarised(Net(), 0.5, **{argument: tmp_path})


def test_accuracy_from_a_folder(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    nn.init.dirac_(model[0].weight)
    for name in ("0/red", "0/blue", "1/green", "2/blue"):
        write_image(tmp_path / f"{name}.png", colour=name[2:])
    write_image(tmp_path / "loose.png")
    options = {"example_inputs": images(1), "mean": 0, "std": 1, "eval_data": tmp_path}
    _, summary = summarised(model, 0.0, **options)
    accuracy = summary.accuracy
    assert (accuracy.images, accuracy.agreement, accuracy.kl_divergence) == (5, 1, 0)
    assert (accuracy.top1.before, accuracy.top1.drop, accuracy.top5) == (75, 0, None)
    assert "loose.png" in summary.warnings[0]


def test_accuracy_matches_a_direct_computation():
    model, x, labels = centred_net()
    stream = zip(x.split(10), labels.split(10), strict=True)
    pruned, summary = summarised(model, 0.9, calibration="none", eval_data=stream)
    before, after = model(x).log_softmax(1), pruned(x).log_softmax(1)
    right = (after.argmax(1) == labels).float().mean().item()
    accuracy = summary.accuracy
    assert (accuracy.top1.after / 100, accuracy.agreement) == pytest.approx((right, right))
    divergence = (before.exp() * (before - after)).sum(1).mean().item()
    assert accuracy.kl_divergence == pytest.approx(divergence, rel=1e-3)
    assert "top-1 fell from 100.0%" in summary.warnings[0]


def test_the_interval_is_paired():
    # Agresti and Min's formula by hand: 8/402 +- 1.96 * sqrt(13 - 64/402)/402.
    score = PairedCounts(both=370, lost=10, gained=2, neither=18).score()
    assert (score.before, score.after, score.drop) == (95, 93, 2)
    assert score.drop_interval == pytest.approx((0.243, 3.737), abs=0.001)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_drop": 1}, "max_drop= needs eval_data= or evaluate="),
        ({"max_drop": -1, "eval_data": images(8)}, "from 0 up"),
        ({"max_drop": 1, "amount": 0.5, "eval_data": images(8)}, "leave out prune="),
        ({"max_drop": 1, "eval_data": images(1)}, "more evaluation images"),
        ({"max_drop": 1, "evaluate": lambda _: None}, "one finite number"),
        ({"amount": 0.5, "classes": ["a"]}, "classes= needs eval_data="),
        ({"amount": 0.5, "eval_data": []}, "empty"),
        ({"amount": 0.5, "eval_data": [(images(2), torch.tensor([0, 6]))]}, "from 0 to 5"),
        ({"amount": 0.5, "eval_data": [(images(2), torch.tensor([0, 1, 2]))]}, "3 labels"),
    ],
)
def test_bad_evaluation_arguments_name_their_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        summarised(Net(), stopwatch=Stopwatch(), **options)
