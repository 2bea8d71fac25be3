"""Models by name, from timm, torchvision and Hugging Face."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings

from torch import nn

from convswap.support.errors import ConvswapError, InputError
from convswap.support.suggest import did_you_mean, first_line, some_of

_WITHOUT_DOWNLOAD = "Pass --weights PATH, or --random-weights to try speed without them."


class Library(NamedTuple):
    names: Callable[[], list[str]]
    build: Callable[[str, bool], nn.Module]


def from_libraries(name: str, libraries: list[str], pretrained: bool) -> nn.Module:
    """From the first of `libraries` that knows the name."""
    known: list[str] = []
    for library in libraries:
        known += LIBRARIES[library].names()
        if name in known:
            with _fetching(f"the pretrained weights of {library}:{name}", enabled=pretrained):
                return LIBRARIES[library].build(name, pretrained)
    # A name with a tag is compared with tagged names, and a plain one with plain ones.
    alike = [each for each in known if ("." in each) == ("." in name)]
    hint = did_you_mean(name, alike, count=3)
    raise InputError(f"no model named {name!r} in {' or '.join(libraries)}.{hint}")


def other_library_hint(name: str) -> str:
    """For a checkpoint that does not fit: the libraries give one name to different keys."""
    if all(name in library.names() for library in LIBRARIES.values()):
        return f"\nThis was timm's {name}. For torchvision's, write torchvision:{name}"
    return ""


def _timm_names() -> list[str]:
    import timm

    return [*timm.list_models(), *timm.list_models(include_tags=True)]


def _from_timm(name: str, pretrained: bool) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=pretrained)


def _torchvision_names() -> list[str]:
    import torchvision

    return torchvision.models.list_models()


def _from_torchvision(name: str, pretrained: bool) -> nn.Module:
    import torchvision

    builder = torchvision.models.get_model_builder(name)
    default = getattr(torchvision.models.get_model_weights(name), "DEFAULT", None)
    arguments: dict[str, Any] = {"weights": default if pretrained else None}
    if not pretrained and "weights_backbone" in inspect.signature(builder).parameters:
        arguments["weights_backbone"] = None
    # Some builders warn that their random initialisation will change.
    with catch_warnings(action="ignore", category=FutureWarning):
        model: Any = builder(**arguments)
    if default is not None and (config := _preprocessing(default.transforms())):
        model.pretrained_cfg = config
    return model


def _preprocessing(transforms: Any) -> dict[str, Any]:
    """torchvision's preset in timm's words. Detectors have none: they normalise inside."""
    if not hasattr(transforms, "mean") or not getattr(transforms, "resize_size", None):
        return {}
    resize = transforms.resize_size[0]
    crop = getattr(transforms, "crop_size", [resize])[0]
    return {
        "mean": tuple(transforms.mean),
        "std": tuple(transforms.std),
        "input_size": (3, crop, crop),
        "crop_pct": crop / resize,
        "interpolation": transforms.interpolation.value,
    }


LIBRARIES = {
    "timm": Library(_timm_names, _from_timm),
    "torchvision": Library(_torchvision_names, _from_torchvision),
}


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
        _hub_file(name, "preprocessor_config.json")  # pruning reads it from the local cache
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
