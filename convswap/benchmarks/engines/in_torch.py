"""The engines that are PyTorch modules: eager, folded, torch.compile and convswap itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from convswap.benchmarks.engines.base import Engine, Run
from convswap.frontend.capture.copying import copy_model
from convswap.frontend.module.wrapper import OptimizedModel, implementations
from convswap.pipeline.baseline import folded_baseline
from convswap.support.torch_internals import inductor_config


def _inference(model: nn.Module, x: Tensor) -> Run:
    return partial(torch.inference_mode()(model.__call__), x)


class Eager(Engine):
    name = "eager"

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def variants(self, x: Tensor) -> dict[str, Run]:
        return {"as given": _inference(self._model, x)}


class Folded(Eager):
    name = "folded"

    def variants(self, x: Tensor) -> dict[str, Run]:
        return {"BatchNorm folded, channels_last": _inference(folded_baseline(self._model, x), x)}


class TorchCompile(Eager):
    name = "torch.compile"

    def variants(self, x: Tensor) -> dict[str, Run]:
        config = inductor_config()

        # Past its limit of recompilations, torch.compile would quietly run eagerly.
        torch.compiler.reset()
        model = copy_model(self._model)
        for conv in model.modules():
            if isinstance(conv, nn.Conv2d):
                conv.weight.data = conv.weight.contiguous(memory_format=torch.channels_last)
        compiled = torch.compile(model, dynamic=False)

        @torch.no_grad()
        def run() -> object:
            return compiled(x.contiguous(memory_format=torch.channels_last))

        with config.patch(freezing=True):
            run()
        # A later recompilation would lose the freezing.
        with torch.compiler.set_stance("fail_on_recompile"):
            run()
        return {"freezing, channels_last": run}


class Convswap(Engine):
    is_peer = False

    def __init__(
        self, name: str, optimized_for: Callable[[Tensor], OptimizedModel], lossy: bool = False
    ) -> None:
        self.name, self.lossy, self._optimized_for = name, lossy, optimized_for

    def variants(self, x: Tensor) -> dict[str, Run]:
        self._model = self._optimized_for(x)
        return {"planned": _inference(self._model, x)}

    def details(self, x: Tensor) -> dict[str, object]:
        with torch.inference_mode():
            ran = Counter(name for _, name in implementations(self._model, x))
        kept_original = self._model.report.kept_original
        details: dict[str, object] = {"implementations": dict(ran.most_common())}
        return details | ({"kept_original": kept_original} if kept_original else {})
