"""The user's network, with the preset adaptation, and the images that it will see."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from divnorm._hooks import probing
from divnorm.data.photographs import image_files
from divnorm.devices import default_device, device_of
from divnorm.errors import DataError, RunError
from divnorm.stimuli import read_frames, sample_photographs
from divnorm.store.files import digest
from divnorm.store.models import SHIPPED, load
from divnorm.store.pretrained import load_pretrained
from divnorm.studies import Options
from divnorm.temporal import Adapted, Additive, Sequential, adapt

PRESET = {"alpha": 0.96, "beta": 0.7}  # Vinken et al. (2020)
DEFAULT_MODEL = "microsoft/resnet-50"
_IMAGES, _QUICK_IMAGES, _FEWEST_IMAGES, _LAYERS = 8, 3, 3, 5
_ACTIVATIONS = ("relu", "gelu", "silu", "swish")


@dataclass
class Subject:
    name: str
    network: Adapted
    images: Tensor
    source: str
    """Where the images are from."""

    @staticmethod
    def prepare(options: Options) -> "Subject":
        files = sample_photographs() if options.images is None else image_files(options.images)
        if len(files) < _FEWEST_IMAGES:
            raise DataError(f"The oddball needs {_FEWEST_IMAGES} images, and {options.images} has {len(files)}.")
        name = "Your network" if isinstance(options.model, nn.Module) else str(options.model or DEFAULT_MODEL)
        model, shape = _model(options.model or DEFAULT_MODEL, options.size)
        chosen = _spread(files, _QUICK_IMAGES if options.quick else _IMAGES)
        images = read_frames(chosen, shape, bits=options.bits)
        example = images[None, :1].to(device_of(model))
        try:
            activations = {} if options.after else _activations(model, example[0, 0])
            if not (after := options.after or list(activations)):
                raise RunError(f"{name} has no activation modules. Name those to adapt after with --after.")
            # Behind a ReLU nothing is negative, and half the state will do.
            kinds = options.after or activations.values()
            signed = any(not isinstance(x, type) or not issubclass(x, nn.ReLU | nn.ReLU6) for x in kinds)
            network = adapt(model, Additive(**PRESET), after=after, example=example, rectify=not signed)  # type: ignore[arg-type]
        except (ValueError, TypeError, RuntimeError) as error:
            raise RunError(f"{name} cannot be adapted, for frames of shape {list(shape)}: {error}") from error
        where = "sample photographs" if options.images is None else f"images in {Path(options.images).name}"
        return Subject(
            Path(name).name if Path(name).exists() else name,
            network.to(default_device() if example.is_cpu else example.device),
            images,
            f"{len(chosen)} of the {len(files)} {where}",
        )

    @property
    def layers(self) -> list[str]:
        return _spread(list(self.network.mechanisms), _LAYERS)

    @property
    def configuration(self) -> dict[str, Any]:
        return {"model": digest(self.network.state_dict()), "images": digest({"images": self.images})}

    @property
    def method(self) -> dict[str, str]:
        mechanisms = list(self.network.mechanisms.values())
        sign = "" if mechanisms[0].rectify else " Signed activations keep their sign, as pairs of on and off units."
        return {
            "Adaptation": f"At {len(mechanisms)} places, of which {len(self.layers)} are recorded.{sign}",
            "Images": f"{self.source}, brought to {self.images.shape[-1]}×{self.images.shape[-2]}",
        }


def _activations(model: nn.Module, frame: Tensor) -> dict[str, type]:
    """Return the class of each activation module that runs for a frame, by its name."""
    calls = probing.survey(model, frame).layers
    leaves = {name: type(x) for name, x in model.named_modules() if calls[name] and not list(x.children())}
    return {name: kind for name, kind in leaves.items() if any(x in kind.__name__.lower() for x in _ACTIVATIONS)}


def _model(given: Any, size: int | None) -> tuple[nn.Module, tuple[int, ...]]:
    """A network for single frames, and the shape of one."""
    if not isinstance(given, nn.Module) and given not in SHIPPED and not Path(given).expanduser().is_file():
        model, shape = load_pretrained(given)
        return model, shape if size is None or shape[1:] == (size, size) else (shape[0], size, size)
    model = given if isinstance(given, nn.Module) else load(given)
    if type(model) is Sequential:
        model = nn.Sequential(*model)
    first = next((x for x in model.modules() if isinstance(x, nn.Conv2d)), None)
    return model, (3 if first is None else first.in_channels, size or 224, size or 224)


def _spread(items: list[Any], most: int) -> list[Any]:
    """At most so many, evenly spaced from the first to the last."""
    return [items[x] for x in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
