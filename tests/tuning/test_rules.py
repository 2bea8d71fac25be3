from dataclasses import replace

import pytest
import torch

from convswap import ConvswapError
from convswap.ir.spec import ConvSpec
from convswap.tuning.rules import implementation_names, load_rules
from convswap.tuning.rules.reading import _OPTIONS
from tests.cases.implementations import implementations

DENSE = ConvSpec(1, 64, 64, (56, 56), (3, 3))
DEPTHWISE = replace(DENSE, groups=64)
SAMPLE = """version = 1
exclude = ["conv1"]

[[pin]]
layers = ["layer4", "layer3.*.conv2"]
implementation = "fft"
options = { compress_rate = 50 }

[[rule]]
implementation = "ellr"
sparsity = { min = 0.7 }
"""


@pytest.fixture
def rules_from(tmp_path):
    def load(text, encoding="utf-8"):
        path = tmp_path / "my.toml"
        path.write_bytes(text.encode(encoding))
        return load_rules(path)

    return load


def test_every_implementation_has_a_rule_file():
    assert {each.name for each in implementations()} == set(implementation_names())
    for rule in load_rules().rules:
        assert rule.source.stem == rule.implementation
        assert rule.why


def test_every_option_in_rule_files_reaches_an_implementation():
    for name, options in _OPTIONS.items():
        methods = [each for each in implementations() if each.name == name]
        assert any(set(options) <= set(each.options) for each in methods)


@pytest.mark.parametrize(
    ("spec", "sparsity", "wanted", "unwanted"),
    [
        (DENSE, 0.0, {"torch", "shift", "winograd"}, {"ellr", "depthwise", "picker"}),
        (replace(DENSE, kernel=(1, 1)), 0.9, {"torch", "ellr"}, {"winograd", "fft"}),
        (replace(DENSE, kernel=(15, 15)), 0.0, {"fft"}, {"winograd"}),
        (DEPTHWISE, 0.0, {"torch", "depthwise"}, {"shift", "winograd", "fft"}),
    ],
)
def test_builtin_rules(spec, sparsity, wanted, unwanted):
    proposal = load_rules().propose("conv", spec, sparsity)
    assert wanted <= set(proposal.implementations)
    assert unwanted <= set(proposal.ruled_out)
    assert sorted([*proposal.implementations, *proposal.ruled_out]) == implementation_names()


@pytest.mark.parametrize(
    ("condition", "meets", "fails"),
    [
        ("kernel = 3", {}, {"kernel": (3, 1)}),
        ("kernel = { max = 3 }", {"kernel": (1, 3)}, {"kernel": (3, 4)}),
        ("taps = { min = 21 }", {"kernel": (1, 21)}, {"kernel": (4, 5)}),
        ("stride = 1", {}, {"stride": (1, 2)}),
        ("dilation = { min = 2 }", {"dilation": (2, 2)}, {}),
        ("groups = { min = 2, max = 4 }", {"groups": 4}, {"groups": 8}),
        ("channels = { min = 64 }", {}, {"out_channels": 63}),
        ("in_channels = 64", {"out_channels": 8}, {"in_channels": 8}),
        ("out_channels = 64", {"in_channels": 8}, {"out_channels": 8}),
        ("channels_per_group = 16", {"groups": 4}, {"groups": 2}),
        ("map_size = { min = 56 }", {}, {"in_size": (56, 55)}),
        ("batch = { min = 8 }", {"batch": 8}, {}),
        ('dtype = ["float16", "bfloat16"]', {"dtype": torch.bfloat16}, {}),
        ('device = "cuda"', {"device": "cuda:1"}, {}),
        ("depthwise = true", {"groups": 64, "out_channels": 128}, {"in_channels": 1}),
    ],
)
def test_conditions(rules_from, condition, meets, fails):
    rules = rules_from(f'[[rule]]\nimplementation = "picker"\n{condition}')
    assert "picker" in rules.propose("conv", replace(DENSE, **meets), 0).implementations
    reason = rules.propose("conv", replace(DENSE, **fails), 0).ruled_out["picker"]
    assert condition.split()[0] in reason


def test_a_users_rule_replaces_only_that_implementations_rules(rules_from):
    rules = rules_from(SAMPLE)
    assert rules.propose("a", DENSE, 0.69).ruled_out["ellr"] == "its rule needs sparsity >= 70%"
    assert {"ellr", "torch"} <= set(rules.propose("a", DENSE, 0.7).implementations)
    assert "winograd" in rules.propose("a", DENSE, 0).implementations


def test_the_reason_comes_from_the_rule_for_that_kind_of_layer(rules_from):
    rules = rules_from(
        'rule = [{implementation = "fft", depthwise = false},\n'
        '{implementation = "fft", depthwise = true, kernel = {min = 11}}]'
    )
    assert rules.propose("a", DEPTHWISE, 0).ruled_out["fft"] == "its rule needs kernel >= 11"


def test_the_first_matching_rule_gives_the_options(rules_from):
    rules = rules_from(
        'rule = [{implementation = "fft", kernel = 3, options = {next_power2 = true}},\n'
        '{implementation = "fft"}, {implementation = "shift", enabled = false}]'
    )
    assert rules.propose("a", DENSE, 0).implementations["fft"] == {"next_power2": True}
    assert rules.propose("a", replace(DENSE, kernel=(1, 1)), 0).implementations["fft"] == {}
    assert "shift" in rules.propose("a", DENSE, 0).ruled_out


def test_pins_and_exclusions_match_layers_and_the_modules_around_them(rules_from):
    rules = rules_from(SAMPLE)
    for name in ("layer4.0.conv1", "layer3.5.conv2"):
        proposal = rules.propose(name, DENSE, 0)
        assert (proposal.pinned, proposal.implementations) == (
            "fft",
            {"fft": {"compress_rate": 50}},
        )
    for name in ("layer40.conv1", "layer3.5.conv1", "conv10"):
        proposal = rules.propose(name, DENSE, 0)
        assert not proposal.pinned and not proposal.excluded
    assert rules.propose("conv1", DENSE, 0.9).implementations == {"torch": {}}
    assert rules.unmatched(["conv1", "layer4.0.conv1"]) == ["layer3.*.conv2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_read_the_same(rules_from, encoding, newline):
    text = SAMPLE.replace("conv1", "entrée")
    assert rules_from(text.replace("\n", newline), encoding) == rules_from(text)
    assert rules_from(newline, encoding) == rules_from("") == load_rules()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sparsity =", "sparsty =", "rule 1: unknown key 'sparsty'. Did you mean 'sparsity'"),
        ('"ellr"', '"elr"', "unknown implementation 'elr'. Did you mean 'ellr'"),
        ('"ellr"', '"torch"', "torch always competes"),
        ("[[pin]]", "[[pins]]", "unknown key 'pins'. Did you mean 'pin'"),
        ("[[rule]]", "[rule]", "double brackets"),
        ("compress_rate", "compres_rate", "pin 1: .*Did you mean 'compress_rate'"),
        ("= 50", "= 100", "compress_rate is a percentage"),
        ('"fft"', '"shift"', "shift takes no options"),
        ("min = 0.7", "min = 70", "fraction from 0 to 1"),
        ("min = 0.7", "min = nan", "must be a number"),
        ("min = 0.7", "min = true", "must be a number"),
        ("min = 0.7", "mim = 0.7", "Did you mean 'min'"),
        ("min = 0.7", "min = 0.7, max = 0.2", "above max"),
        ("{ min = 0.7 }", "0.7", "needs a range"),
        ("{ min = 0.7 }", '{ min = 0.7 }\nexclude = ["a"]', "belongs at the top"),
        ("sparsity = { min = 0.7 }", 'dtype = "float"', "unknown dtype"),
        ('["conv1"]', "[1]", "layer names in quotes"),
        ("version = 1", "version = 2", "reads version 1, not 2"),
        ("version = 1", "version 1", "not valid TOML.*line 1"),
    ],
)
def test_mistakes_are_named(rules_from, old, new, message):
    with pytest.raises(ConvswapError, match=f"my.toml: .*{message}"):
        rules_from(SAMPLE.replace(old, new))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConvswapError, match=r"absent\.toml: No such file"):
        load_rules(tmp_path / "absent.toml")
