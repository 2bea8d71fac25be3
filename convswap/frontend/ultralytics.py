"""Takes the network out of one of Ultralytics' `YOLO` objects, and puts the optimised one back."""

import copy
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from convswap.frontend.module.wrapper import OptimizedModel, model_of, plain_copy
from convswap.support.errors import InputError

_FAST = "_convswap_fast"


def is_yolo(model: object) -> bool:
    engine = sys.modules.get("ultralytics.engine.model")
    return engine is not None and isinstance(model, engine.Model)


def network_of(yolo: Any) -> tuple[nn.Module, Tensor]:
    """A copy as `predict` and `val` set it up, so that they change nothing in it, and an input."""
    if not isinstance(yolo.model, nn.Module):
        raise InputError("this YOLO holds an exported model: load it from a .pt or .yaml file")
    twin = _holding(yolo, plain_copy(yolo.model))
    twin.callbacks = {event: [] for event in yolo.callbacks}  # these report to Ultralytics
    twin.predict(np.zeros((32, 32, 3), np.uint8), save=False, verbose=False)
    network = twin.predictor.model.model
    # Its own `forward` passes on any keyword, and so hides which values are the defaults.
    vars(network)["forward"] = network.predict
    shape = (1, network.yaml.get("channels", 3), *twin.predictor.imgsz)
    image = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return network, image.to(twin.predictor.device)


def with_network(yolo: Any, fast: OptimizedModel) -> Any:
    """A `YOLO` like the given one, which runs `fast` and has its `report`."""
    twin = _holding(yolo, model_of(fast))
    vars(twin).update({_FAST: fast, "report": fast.report})
    return twin


def optimized_in(model: nn.Module) -> nn.Module:
    """The optimised network if `model` came from `with_network`, and else `model`."""
    fast = vars(model).get(_FAST) if is_yolo(model) else None
    return fast if fast is not None and model.model is model_of(fast) else model


def _holding(yolo: Any, network: nn.Module) -> Any:
    twin = copy.copy(yolo)
    vars(twin).update(
        {key: copy.copy(each) for key, each in vars(yolo).items() if isinstance(each, dict)}
    )
    twin.model, twin.predictor = network, None
    if "channels_last" in sys.modules["ultralytics.utils"].DEFAULT_CFG_DICT:
        twin.overrides["channels_last"] = False  # generated kernels would only have to undo it
    return twin
