"""Small representatives of real architectures. bench/zoo.py sweeps the full-sized ones."""

from functools import partial

import pytest
import timm
import torch
import torchvision.models as tv
from timm.models import byobnet, mobilevit, nfnet
from torch import nn
from torchvision.models import detection, segmentation

import convswap
from convswap.frontend.module.wrapper import graphs_of
from tests.cases.graphs import assert_behaves, no_warnings, ran, randomised


def same_padding_efficientnet():
    return timm.create_model("test_efficientnet", pad_type="same", act_layer="silu")


def small_nfnet():
    config = nfnet._dm_nfnet_cfg(depths=(1, 1), channels=(32, 32))
    config.stem_chs, config.group_size, config.num_features = 32, 8, 32
    model = nfnet.NormFreeNet(config)
    for name, parameter in model.named_parameters():
        if "skipinit" in name:
            nn.init.ones_(parameter)
    return model


def small_mobilevit():
    attention = mobilevit._mobilevit_block(1, 16, 2, transformer_dim=16, transformer_depth=1)
    blocks = (mobilevit._inverted_residual_block(1, 16, 1, br=1.0), attention)
    return byobnet.ByobNet(byobnet.ByoModelCfg(blocks, stem_chs=16, stem_type="3x3", stem_pool=""))


def small_shufflenet():
    model = tv.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 16])
    model.stage3 = model.stage4 = nn.Identity()
    return model


def small_squeezenet():
    model = tv.squeezenet1_1(num_classes=8)
    model.features, model.classifier[1] = model.features[:6], nn.Conv2d(128, 8, 1)
    return model


def backbone():
    layers = tv.mobilenet_v3_small().features[:2]
    layers.out_channels = 16
    return layers


def small_deeplab():
    features = tv._utils.IntermediateLayerGetter(backbone(), {"1": "out"})
    return segmentation.DeepLabV3(features, segmentation.deeplabv3.ASPP(16, [2], 8))


def small_faster_rcnn():
    anchors = detection.rpn.AnchorGenerator(((8, 16),), ((1.0,),))
    sizes = {"min_size": 32, "max_size": 32, "rpn_post_nms_top_n_test": 4}
    return detection.FasterRCNN(backbone(), 3, rpn_anchor_generator=anchors, **sizes)


def resnet_config(**settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 16, "hidden_sizes": [32], "depths": [2]}
    return transformers, transformers.ResNetConfig(**sizes, **settings)


def hugging_face_resnet():
    transformers, config = resnet_config()
    return transformers.ResNetForImageClassification(config)


def hugging_face_detr():
    transformers, features = resnet_config(out_features=["stage1"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    config = transformers.DetrConfig(backbone_config=features, **sizes)
    return transformers.DetrForObjectDetection(config)


# The maker, and whether the model is one region from its stem to its classifier.
MODELS = {
    "resnet": (partial(timm.create_model, "test_resnet"), True),
    "efficientnet": (same_padding_efficientnet, True),
    "nfnet": (small_nfnet, True),
    "squeezenet": (small_squeezenet, True),
    "densenet": (partial(tv.DenseNet, 8, (2, 1), 16, 1), True),
    "hugging face resnet": (hugging_face_resnet, True),
    "convnext": (partial(timm.create_model, "test_convnext", ls_init_value=0.5), True),
    "mobilevit": (small_mobilevit, False),
    "shufflenet": (small_shufflenet, True),
    "deeplab": (small_deeplab, True),
    "faster rcnn": (small_faster_rcnn, False),
    "detr": (hugging_face_detr, False),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_convolution_is_replaced_and_the_result_is_the_same(name):
    make, one_region = MODELS[name]
    model, x = randomised(make()), torch.randn(1, 3, 32, 32)
    fast = convswap.optimize(model, x, force="shift")
    # `force` raises beyond the tolerance. Kernels round otherwise than torch, so 0 means none ran.
    assert 0 < fast.report.parity.max_error < 1e-4
    assert fast.report.parity.inputs == 3
    convs = sum(isinstance(module, nn.Conv2d) for module in model.modules())
    convs += sum(row.operation == "linear" for row in fast.report.layers)
    for batch in (x, torch.randn(3, 3, 32, 32)):
        with no_warnings():
            assert_behaves(fast, model, batch)
        assert ran(fast, batch) == ["shift"] * convs
    if one_region:
        ((graph, regions),) = [(graph, len(graph.plans)) for graph in graphs_of(fast)]
        assert (graph.trace.path, regions) == ("", 1)
        assert len(graph.review().program.graph.nodes) < 10
    for attribute in ("pretrained_cfg", "num_classes", "config"):
        assert getattr(fast, attribute, None) == getattr(model, attribute, None)
