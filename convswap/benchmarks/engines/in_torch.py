"""The engines that are PyTorch modules: eager, folded, torch.compile and convswap itself."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from convswap.api import follow
from convswap.benchmarks.engines import Engine, Run, timed_quantizing
from convswap.compiler.timing import folded_baseline
from convswap.frontend.capture.copying import copy_model
from convswap.frontend.module.wrapper import OptimizedModel, implementations, plain_copy
from convswap.recipe import Recipe
from convswap.runtime.runner import building_at_once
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
        run = _inference(self._model, x)
        with building_at_once():  # a saved file may have no plan for this size
            run()
        return {"planned": run}

    def details(self, x: Tensor) -> dict[str, object]:
        with torch.inference_mode():
            ran = Counter(name for _, name in implementations(self._model, x))
        kept_original = self._model.report.kept_original
        details: dict[str, object] = {"implementations": dict(ran.most_common())}
        return details | ({"kept_original": kept_original} if kept_original else {})


class CompressedConvswap(Convswap):
    """From one lossy call of `optimize`, which plans for every batch size."""

    def __init__(self, model: nn.Module, batch_sizes: Sequence[int], recipe: Recipe) -> None:
        super().__init__("convswap", self._compressed, lossy=True)
        self.precision = recipe.precision
        self._original, self._batch_sizes, self._recipe = model, batch_sizes, recipe
        self._fast: OptimizedModel | None = None

    def _compressed(self, x: Tensor) -> OptimizedModel:
        if self._fast is None:
            shapes = [(batch, *x.shape[1:]) for batch in self._batch_sizes if batch != len(x)]
            with timed_quantizing() as self._times:
                self._fast = follow(self._recipe, self._original, x, shapes)
        return self._fast

    def details(self, x: Tensor) -> dict[str, object]:
        sparsity = conv_sparsity(plain_copy(self._model, share_parameters=True))
        details = super().details(x) | self._times | {"sparsity": sparsity}
        if summary := self._compressed(x).report.quantization:
            details["quantize_seconds_without_planning"] = summary.seconds
            details["float32_layers"] = sum(map(len, summary.float_layers().values()))
        return details


def conv_sparsity(model: nn.Module) -> float:
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Conv2d)]
    total = sum(weight.numel() for weight in weights)
    return sum(int((weight == 0).sum()) for weight in weights) / max(total, 1)
