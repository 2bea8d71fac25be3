"""A small model optimised in int8, whatever its timings."""

import convswap
from convswap.frontend.module.wrapper import narrow_layers
from tests.cases.pruning import images


def in_int8(model, **options):
    options = {"calibration": images(32), "force": "shift", **options}
    return convswap.optimize(model, images(1), precision="int8", **options)


def int8_names(fast):
    return {name.removesuffix(".weight") for name in narrow_layers(fast)}
