"""Models by name, from timm, torchvision and Hugging Face."""

import importlib
import inspect
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock
from warnings import catch_warnings

from torch import nn

from convswap.support.errors import ConvswapError, InputError, did_you_mean, first_line, some_of

LIBRARIES = ("timm", "torchvision")
_WITHOUT_DOWNLOAD = "Pass --weights PATH, or --random-weights to try speed without them."


def from_libraries(
    name: str, libraries: Sequence[str], pretrained: bool, keys: Collection[str]
) -> nn.Module:
    """From the first of `libraries` that knows the name. `keys` are those of a checkpoint."""
    known: list[str] = []
    for library in libraries:
        known += _names_in(library)
        if name in known:
            with _fetching(f"the pretrained weights of {library}:{name}", enabled=pretrained):
                if library == "timm":
                    return _from_timm(name, pretrained)
                return _from_torchvision(name, pretrained, keys)
    # A name with a tag is compared with tagged names, and a plain one with plain ones.
    alike = [each for each in known if ("." in each) == ("." in name)]
    hint = did_you_mean(name, alike, count=3)
    raise InputError(f"no model named {name!r} in {' or '.join(libraries)}.{hint}")


def other_library_hint(name: str) -> str:
    """For a checkpoint that does not fit: the libraries give one name to different keys."""
    if all(name in _names_in(library) for library in LIBRARIES):
        return f"\nThis was timm's {name}. For torchvision's, write torchvision:{name}"
    return ""


def _names_in(library: str) -> list[str]:
    module = importlib.import_module(library)
    if library == "timm":
        return [*module.list_models(), *module.list_models(include_tags=True)]
    return module.models.list_models()


def _from_timm(name: str, pretrained: bool) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=pretrained)


def _from_torchvision(name: str, pretrained: bool, keys: Collection[str]) -> nn.Module:
    import torchvision

    builder = torchvision.models.get_model_builder(name)
    default = getattr(torchvision.models.get_model_weights(name), "DEFAULT", None)
    arguments: dict[str, Any] = {"weights": default if pretrained else None}
    if not pretrained and "weights_backbone" in inspect.signature(builder).parameters:
        arguments["weights_backbone"] = None
    if keys and default is not None:
        model: Any = _pretrained_form(builder, keys)
    else:
        # Some builders warn that their random initialisation will change.
        with catch_warnings(action="ignore", category=FutureWarning):
            model = builder(**arguments)
    if default is not None and (config := _preprocessing(default)):
        model.pretrained_cfg = config
    return model


def _pretrained_form(builder: Callable[..., nn.Module], keys: Collection[str]) -> nn.Module:
    """The model that fine-tuning starts from, without the download.

    A builder that is given weights also changes what no checkpoint records, such as Inception's
    `transform_input` and the epsilon of a detector's norms, and has no other way to ask for that.
    """
    from torchvision.models import WeightsEnum

    with (
        mock.patch.object(WeightsEnum, "get_state_dict", return_value={}),
        mock.patch.object(nn.Module, "load_state_dict"),
    ):
        model = builder(weights="DEFAULT")
    stored = {part for key in keys for part in key.split(".")}
    for name, _ in list(model.named_children()):
        if name.lower().startswith("aux") and name not in stored:  # a head only for training
            setattr(model, name, None)
    return model


def form_notes(model: nn.Module) -> list[str]:
    """For a library's model that was given a checkpoint: what the checkpoint could not say."""
    if not type(model).__module__.startswith("torchvision"):
        return []
    frozen = any(type(each).__name__ == "FrozenBatchNorm2d" for each in model.modules())
    if not frozen and not getattr(model, "transform_input", False):
        return []
    return [
        f"The model is built with {'frozen norms' if frozen else 'transform_input=True'}, as its "
        "pretrained form is. For weights that were trained from scratch, write a factory."
    ]


def _preprocessing(weights: Any) -> dict[str, Any]:
    """Where to find torchvision's preset. Detectors have none: they normalise inside."""
    preset = weights.transforms()
    if not hasattr(preset, "interpolation") or not getattr(preset, "resize_size", None):
        return {}
    side = getattr(preset, "crop_size", preset.resize_size)[0]
    return {"torchvision_weights": str(weights), "input_size": (3, side, side)}


def from_hugging_face(name: str, pretrained: bool) -> tuple[nn.Module, list[str]]:
    """From a repository or a local folder, with warnings. Code in a repository is never run."""
    with _fetching(f"the configuration of hf:{name}", advice="Check the name and the network."):
        config = json.loads(_hub_file(name, "config.json").read_text(encoding="utf-8"))
    if "architecture" in config and "model_type" not in config:  # published by timm
        scheme = "local-dir" if Path(name).is_dir() else "hf-hub"
        with _fetching(f"hf:{name}"):
            return _from_timm(f"{scheme}:{name}", pretrained), []
    try:
        import transformers
    except ImportError:
        raise InputError(f"hf:{name} needs transformers: pip install transformers") from None
    warnings = []
    try:
        _hub_file(name, "preprocessor_config.json")  # for the image processor, if offline later
    except Exception:
        warnings.append(f"hf:{name} has no readable preprocessor_config.json.")
    with _fetching(f"hf:{name}", advice=_WITHOUT_DOWNLOAD if pretrained else ""):
        settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (settings.architectures or ["AutoModel"])[0])
        if not pretrained:
            automatic = kind is transformers.AutoModel
            return (kind.from_config(settings) if automatic else kind(settings)), warnings
        model, loading = kind.from_pretrained(name, config=settings, output_loading_info=True)
    if missing := loading["missing_keys"]:
        raise InputError(f"the weights of hf:{name} lack {some_of(sorted(missing))}")
    if unused := [key for key in loading["unexpected_keys"] if "num_batches_tracked" not in key]:
        warnings.append(f"The model has no place for these weights: {some_of(sorted(unused))}.")
    return model, warnings


def _hub_file(name: str, filename: str) -> Path:
    if Path(name).is_dir():
        return (Path(name) / filename).resolve(strict=True)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, filename))


@contextmanager
def _fetching(what: str, advice: str = _WITHOUT_DOWNLOAD, enabled: bool = True) -> Iterator[None]:
    """Each library fails in its own way when a download does, so any exception counts."""
    try:
        yield
    except ConvswapError:
        raise
    except Exception as error:
        if not enabled:
            raise
        raise InputError(
            f"could not load {what} ({first_line(error)}). {advice}".strip()
        ) from error
