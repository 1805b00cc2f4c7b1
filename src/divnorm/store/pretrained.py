"""Image models in Hugging Face's format. Only safetensors weights are read, and no code from a repository is run."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from divnorm.errors import ModelFileError


@dataclass
class Standardize:
    """A hook, so that the model's layers keep their names."""

    mean: Any
    deviation: Any

    def __call__(self, _: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        images = arguments[0] if arguments else options.pop("pixel_values")
        mean, deviation = (images.new_tensor(x).view(-1, 1, 1) for x in (self.mean, self.deviation))
        return ((images - mean) / deviation, *arguments[1:]), options


def load_pretrained(source: str | PathLike[str]) -> tuple[nn.Module, tuple[int, int, int]]:
    """A model from the Hub or a folder, made to take images from 0 to 1, and the shape of one such image."""
    try:
        import transformers
    except ImportError as error:
        raise ModelFileError(
            'Pretrained models need transformers. In divnorm\'s checkout, run: pip install ".[pretrained]"'
        ) from error
    name = str(Path(source).expanduser()) if Path(source).expanduser().exists() else str(source)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        classifies = any(x.endswith("ForImageClassification") for x in config.architectures or ())
        kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        model = kind.from_pretrained(name, use_safetensors=True, trust_remote_code=False).float().eval()
        if model.main_input_name != "pixel_values":
            raise ValueError(f"it takes {model.main_input_name}, not images")
        steps = json.loads(Path(transformers.utils.cached_file(name, "preprocessor_config.json") or "").read_bytes())
    except (OSError, ValueError) as error:
        raise ModelFileError(
            f"{source} cannot be loaded: {str(error).splitlines()[0].rstrip('.')}. Give the id or the folder of an "
            "image model with safetensors weights and a preprocessor_config.json."
        ) from error

    if steps.get("do_normalize", True) and "image_mean" in steps:
        model.register_forward_pre_hook(Standardize(steps["image_mean"], steps["image_std"]), with_kwargs=True)
    size = (steps.get("do_center_crop") and steps.get("crop_size")) or steps.get("size") or 224
    sides: Any = size if isinstance(size, dict) else {"shortest_edge": size}
    height, width = (sides.get(side, sides.get("shortest_edge", 224)) for side in ("height", "width"))
    return model, (getattr(config, "num_channels", 3), height, width)
