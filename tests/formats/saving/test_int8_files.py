"""int8 models in files."""

import copy

import pytest
import torch
from safetensors import safe_open

import convswap
from convswap.support.errors import InputError
from tests.cases.int8_models import in_int8, int8_names
from tests.cases.pruning import Net, images, relative_error
from tests.cases.saving import contents, rewritten

SPARSE, DENSE = "weights/blocks.0.first.0.weight", "weights/stem.0.weight"


def version(path):
    with safe_open(path, "pt") as file:
        return file.metadata()["version"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model = Net(width=32, blocks=1)
    with torch.no_grad():
        model.blocks[0].first[0].weight[:, ::2] = 0
    fast, path = in_int8(model, keep="head"), tmp_path_factory.mktemp("int8") / "model.safetensors"
    convswap.save(fast, path)
    return fast, path


@pytest.mark.parametrize("with_class", [False, True])
def test_a_file_gives_the_same_model(saved, with_class, tmp_path):
    (fast, path), x = saved, 3 * images(4)
    loaded = convswap.load(path, Net(width=32, blocks=1) if with_class else None)
    assert torch.equal(loaded(x), fast(x)) and int8_names(loaded) == int8_names(fast)
    assert loaded.report.quantization == fast.report.quantization and not loaded.report.notes
    for name, weight in fast.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], weight)
    convswap.save(loaded, tmp_path / "again")
    assert contents(tmp_path / "again")[1].keys() == contents(path)[1].keys()


def test_a_weight_takes_at_most_a_byte(saved):
    tensors = contents(saved[1])[1]
    assert tensors[DENSE].dtype == tensors[f"{SPARSE}.values"].dtype == torch.int8
    assert tensors[f"{SPARSE}.values"].numel() <= 32 * 32 * 9 / 2
    assert tensors["weights/head.weight"].dtype == torch.float32
    assert version(saved[1]) == "2"


def test_retuning_keeps_int8(saved):
    (fast, path), x = saved, 3 * images(8)
    retuned = convswap.load(path, retune=True)
    assert int8_names(retuned) == int8_names(fast) and retuned.report.parity.passed
    assert [step.kind for step in retuned.report.steps] == ["quantisation"]
    assert relative_error(retuned(x), fast(x)) < 0.05


def test_weights_that_left_their_grid_are_saved_in_float32(saved, tmp_path):
    changed, x = copy.deepcopy(saved[0]), images(2)
    with torch.no_grad():
        for weight in changed.parameters():
            weight += torch.randn_like(weight) / 100
    with pytest.warns(RuntimeWarning, match="int8 layers in float32"):
        expected = changed(x)
    with pytest.warns(UserWarning, match="weights have changed"):
        convswap.save(changed, tmp_path / "changed")
    assert version(tmp_path / "changed") == "1"
    loaded = convswap.load(tmp_path / "changed")
    torch.testing.assert_close(loaded(x), expected)
    assert not int8_names(loaded) and "3 of 4 layers" not in loaded.report.to_text()


@pytest.mark.parametrize(
    "ending, change, message",
    [
        (".step", lambda t: t[1:], "one step for each output"),
        (".step", lambda t: t * torch.nan, "one step for each output"),
        (".step", lambda t: t + 3e38, "not finite"),
        (".gain", lambda t: -t, "gains must be positive"),
        (".gain", lambda t: t.double(), "gains are missing"),
        (".zero", lambda t: t[1:], "one gain and one zero"),
        ("", lambda t: t.float(), "not integers"),
        ("", lambda t: t.fill_(-128), "out of range"),
    ],
)
def test_malformed_integers_are_refused(saved, tmp_path, ending, change, message):
    def alter(manifest, tensors):
        tensors[DENSE + ending] = change(tensors[DENSE + ending]).clone()

    with pytest.raises(InputError, match=message):
        convswap.load(rewritten(saved[1], tmp_path / "altered", alter))


def test_gains_for_other_channels_are_refused(saved, tmp_path):
    def alter(manifest, tensors):
        for key in (f"{DENSE}.gain", f"{DENSE}.zero"):
            tensors[key] = tensors[key].repeat(2)

    with pytest.raises(InputError, match="channels"):
        convswap.load(rewritten(saved[1], tmp_path / "altered", alter))
