import argparse
import collections
import os
import pickle
import random
import sys
from fractions import Fraction

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import prune

from convswap import ConvswapError
from convswap.models import load_model
from convswap.models.checkpoints import write_checkpoint
from convswap.models.matching import load_weights

SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=5, depth=1):
        super().__init__()
        self.num_classes = num_classes
        deeper = [nn.Conv2d(4, 4, 1) for _ in range(depth)]
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), *deeper)
        self.head = nn.Linear(4, num_classes)

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))

ready = Net()

def broken():
    return 1 / 0

def number():
    return 3
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") if module else ""):
            del sys.modules[name]


class Settings(dict):
    """Like Lightning's AttributeDict: a class that torch does not know."""


class Tagged(torch.Tensor):
    pass


def trained(**arguments):
    namespace = {}
    exec(SOURCE, namespace)
    model = namespace["Net"](**arguments).eval()
    model.features[1].running_var.uniform_(0.5, 2)
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def loaded_from(stored):
    torch.save(stored, "weights.pt")
    return load_model("my_net.py:Net", "weights.pt")


def assert_same(actual, expected):
    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(actual(x), expected(x))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def test_a_bare_name_goes_to_timm_first_and_a_prefix_chooses():
    assert isinstance(load_model("resnet18", random_weights=True).module, timm.models.ResNet)
    for name in ("squeezenet1_1", "torchvision:squeezenet1_1"):
        model = load_model(name, random_weights=True).module
        assert isinstance(model, torchvision.models.SqueezeNet) and not model.training
        assert model.pretrained_cfg["input_size"] == (3, 224, 224)


def test_random_weights_are_seeded_and_declared():
    first, second = (load_model("timm:test_resnet", random_weights=True) for _ in range(2))
    assert torch.equal(first.module.fc.weight, second.module.fc.weight)
    assert "random" in first.notes[0]


def test_a_failed_download_names_the_way_out(monkeypatch):
    def offline(name, pretrained):
        assert pretrained, "fell back to random weights"
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(ConvswapError, match=r"timm:resnet50 .*no route.*--random-weights"):
        load_model("resnet50")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet5O", "Did you mean .*'resnet50'"),
        ("resnet50.a1_in1", "Did you mean 'resnet50.a1_in1k'"),
        ("mobilenet_v3", "Did you mean 'mobilenet_v3_large'"),
        ("timm:alexnet", "no model named 'alexnet' in timm"),
        ("torchvison:alexnet", "Did you mean 'torchvision'"),
        ("microsoft/resnet-50", "write hf:microsoft/resnet-50"),
        ("best.pth", "--weights best.pth"),
        ("my_net.py", "my_net.py:FACTORY"),
        ("absent.py:Net", "absent.py does not exist"),
        ("my_net.py:net", "Did you mean 'Net'"),
        ("my_net.py:broken", r"my_net.py, line \d+: ZeroDivisionError"),
        ("my_net.py:number", "not a torch.nn.Module"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(ConvswapError, match=message):
        load_model(name)


@pytest.mark.parametrize("name", ["my_net.py:Net", "./my_net.py:ready", "my_net:Net"])
def test_factories(name):
    assert load_model(name).module.num_classes == 5


def test_a_file_inside_a_package_may_import_its_siblings(tmp_path):
    package = tmp_path / "src" / "my_package"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "parts.py").write_text(SOURCE)
    (package / "build.py").write_text("from .parts import Net\nmake = lambda: Net(7)")
    assert load_model("src/my_package/build.py:make").module.num_classes == 7


def test_a_hugging_face_folder():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    original = transformers.ResNetForImageClassification(config).eval()
    original.save_pretrained("saved")
    x = torch.randn(1, 3, 16, 16)
    torch.testing.assert_close(load_model("hf:saved").module(x).logits, original(x).logits)
    assert type(load_model("hf:saved", random_weights=True).module) is type(original)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": state, "epoch": 3, "args": argparse.Namespace(lr=0.1)},
        lambda state: {"state_dict": prefixed("module.", state), "best": np.float64(0.9)},
        lambda state: {"state_dict": prefixed("model._orig_mod.", state)},
        lambda state: {"state_dict": state, "hyper_parameters": Settings(lr=Fraction(1, 10))},
        lambda state: prefixed("my_backbone.", state),
        lambda state: {k.replace("features.", "features.module."): v for k, v in state.items()},
        lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    ],
)
def test_checkpoints_as_people_save_them(wrap):
    original = trained()
    loaded = loaded_from(wrap(original.state_dict()))
    assert_same(loaded.module, original)
    assert not loaded.warnings


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("archive", [True, False])
def test_whatever_a_trainer_stores_beside_the_weights_is_skipped(protocol, archive):
    original = trained()
    state = original.state_dict(keep_vars=True)
    state["head.weight"].note = Fraction(1, 2)
    state["head.bias"] = state["head.bias"].detach().as_subclass(Tagged)
    state["features.0.weight"] = state["features.0.weight"].detach().to_sparse()
    beside = {
        "history": [np.arange(3.0), np.float16(0.5), collections.deque([torch.ones(2)])],
        "rng": (random.getstate(), np.random.get_state(), np.random.default_rng(0), 2**4000),
        "counts": collections.defaultdict(list, {Fraction(1, 3): {b"a", frozenset("b")}}),
        "file": os.stat("."),
        "teacher": nn.Conv2d(1, 1, 1),
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": archive}
    torch.save({**beside, "model": Settings(state)}, "weights.pt", **options)
    loaded = load_model("my_net.py:Net", "weights.pt")
    assert_same(loaded.module, original)
    assert not loaded.warnings


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_tensors_and_a_profilers_counts():
    original = trained()
    state = {key: value.to_sparse() for key, value in original.state_dict().items()}
    state["head.weight"] = original.head.weight.detach().to_sparse_csr()
    state |= dict.fromkeys(["total_ops", "head.total_ops", "head.total_params"], torch.zeros(1))
    loaded = loaded_from(state)
    assert_same(loaded.module, original)
    assert not loaded.warnings


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
def test_a_part_may_really_be_called_module(prefix):
    def make():
        return nn.ModuleDict(
            {"norm": nn.Linear(2, 2), "module": nn.ModuleDict({"norm": nn.Linear(2, 2)})}
        )

    model, state = make(), make().state_dict()
    assert load_weights(model, prefixed(prefix, state)) == ([], [])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_second_copy_under_module_does_not_replace_the_first():
    original = trained()
    loaded = loaded_from({**original.state_dict(), "module": trained().state_dict()})
    assert_same(loaded.module, original)


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_a_checkpoint_gets_torchvisions_pretrained_form(name):
    settings = {"transform_input": True, "aux_logits": False, "init_weights": False}
    original = torchvision.models.get_model(name, **settings).eval()
    torch.save(original.state_dict(), "weights.pt")
    loaded = load_model(f"torchvision:{name}", "weights.pt")
    assert loaded.module.transform_input and "transform_input=True" in loaded.notes[0]
    x = torch.randn(1, 3, 75, 75)
    assert loaded.module(x).equal(original(x))


def test_half_precision_and_masks():
    original = trained().half().float()
    prune.l1_unstructured(original.features[0], "weight", 0.5)
    model = loaded_from({k: v.half() for k, v in original.state_dict().items()}).module
    assert_same(model, original)
    assert (model.features[0].weight == 0).float().mean() == 0.5


def test_another_number_of_classes():
    original = trained(num_classes=2)
    loaded = loaded_from(original.state_dict())
    assert_same(loaded.module, original)
    assert loaded.module.num_classes == loaded.module.head.out_features == 2
    assert "2 outputs" in loaded.notes[0]


def test_what_is_not_read_is_named():
    original, average = trained(), trained()
    state = {**original.state_dict(), "loss.weight": torch.ones(5)}
    loaded = loaded_from({"ema": average.state_dict(), "state_dict": state})
    assert_same(loaded.module, original)
    assert "Not read: ema" in loaded.notes[0]
    assert "loss.weight" in loaded.warnings[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trained(depth=0).state_dict(), "missing: features.2.weight"),
        (lambda: trained(depth=2).state_dict(), "not in the model: features.3.weight"),
        (
            lambda: {**trained().state_dict(), "features.0.weight": torch.ones(4, 1, 3, 3)},
            r"features.0.weight \(4x1x3x3, the model has 4x3x3x3\)",
        ),
        (lambda: {"other": torch.ones(1)}, "no key matches"),
        (lambda: {k: trained().state_dict() for k in ("teacher", "student")}, "more than once"),
        (lambda: {"epoch": 3}, "no named tensors"),
        (lambda: trained().to("meta").state_dict(), "meta tensor"),
        (lambda: nn.Linear(1, 1), r"pickled torch.nn.modules.linear.Linear"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(make, message):
    with pytest.raises(ConvswapError, match=message):
        loaded_from(make())


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "weights.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(ConvswapError, match="could run code"):
        load_model("my_net.py:Net", "weights.pt")
    original = trained()
    assert_same(loaded_from({"model": original.state_dict(), "x": Payload()}).module, original)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_written_checkpoints_are_ordinary_and_damage_is_noticed(tmp_path, name):
    original, path = trained(), tmp_path / name
    write_checkpoint(original, path)
    model = trained()
    model.load_state_dict(
        torch.load(path) if name == "out.pt" else safetensors.torch.load_file(path)
    )
    assert_same(model, original)
    assert_same(load_model("my_net.py:Net", path).module, original)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ConvswapError, match="damaged"):
        load_model("my_net.py:Net", path)


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_a_full_disk_is_named_and_the_old_file_is_kept(tmp_path, name):
    resource = pytest.importorskip("resource")
    (tmp_path / name).write_text("old")
    before, limits = set(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(ConvswapError, match=f"cannot write .*{name}: File too large"):
            write_checkpoint(nn.Linear(1024, 512), tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / name).read_text() == "old" and set(tmp_path.iterdir()) == before


def test_tied_weights_may_be_stored_once():
    shared = nn.Conv2d(2, 2, 1, bias=False)
    load_weights(nn.Sequential(shared, shared), {"0.weight": torch.ones(2, 2, 1, 1)})
    assert shared.weight.eq(1).all()
