"""A checkpoint's preprocessing, measured from its own image processor.

Each class of processor has defaults and steps of its own, so its settings alone do not tell what it does.
"""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from divnorm._kernels import is_eager
from divnorm.errors import ModelFileError

_BRIGHTEST = 255
_MOST_OVERSHOOT = 16  # added noise may take an image past 1, but not so far


@dataclass
class Standardize:
    """Scales images from 0 to 1 for a model. It is a hook, so that the model's layers keep their names."""

    mean: list[float]
    deviation: list[float]
    reverses_channels: bool = False
    """Whether the model takes BGR. The mean and the deviation are in the model's order."""

    def __call__(self, _: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        images = arguments[0] if arguments else options.pop("pixel_values")
        return (self.apply(images), *arguments[1:]), options

    def apply(self, images: Tensor) -> Tensor:
        if not images.is_floating_point():
            raise TypeError(
                f"This model takes floating-point images from 0 to 1, not {images.dtype}. Divide 8-bit images by 255."
            )
        # A GPU is not asked, since the host would have to wait for it.
        if images.is_cpu and is_eager(images) and (largest := float(images.detach().max())) > _MOST_OVERSHOOT:
            raise ValueError(f"This model takes images from 0 to 1, but these reach {largest:.4g}. Divide them by 255.")
        mean, deviation = self._constants(images)
        return ((images.flip(-3) if self.reverses_channels else images) - mean) / deviation

    def undo(self, values: Tensor) -> Tensor:
        mean, deviation = self._constants(values)
        images = values * deviation + mean
        return images.flip(-3) if self.reverses_channels else images

    def _constants(self, like: Tensor) -> Tensor:
        return like.new_tensor([self.mean, self.deviation])[..., None, None]


class FrameShape(tuple[int, int, int]):
    """The (channels, height, width) of a checkpoint's images, which also knows how an image is brought to that size."""

    processor: Any
    standardize: Standardize

    def fit(self, image: Tensor) -> Tensor:
        """Resize and crop [channels, height, width], from 0 to 1, as the processor does. It works in 8 bits."""
        pixels = (_BRIGHTEST * image).round().to(torch.uint8).numpy()
        values = _process(self.processor, pixels)
        if list(values.shape) != list(self):  # the processor keeps an image's proportions
            side = min(pixels.shape[1:])
            top, left = ((extent - side) // 2 for extent in pixels.shape[1:])
            values = _process(self.processor, pixels[:, top : top + side, left : left + side])
        if list(values.shape) != list(self):  # it does not resize at all
            values = nn.functional.interpolate(values[None], self[1:], mode="bilinear", antialias=True)[0]
        return self.standardize.undo(values).clamp(0, 1)


def measure_preprocessing(processor: Any, channels: int, side: int) -> FrameShape:
    """Show the processor squares of one colour, and return the shape and the scaling that it gives them."""

    def process(colour: Any) -> Tensor:
        values = _process(processor, np.full((side, side, channels), colour, np.uint8).transpose(2, 0, 1))
        if values.dim() != 3 or len(values) != channels:
            raise ValueError(f"its processor makes {list(values.shape)} of an image, not [{channels}, height, width]")
        return values

    def middle(colour: Any) -> Tensor:
        values = process(colour)
        return values[:, values.shape[1] // 2, values.shape[2] // 2].double()

    black = middle(0)
    deviation = 1 / (middle(_BRIGHTEST) - black)
    colour = np.linspace(40, 190, channels).round()
    expected = middle(colour)
    for reverses_channels in False, True:
        standardize = Standardize((-black * deviation).tolist(), deviation.tolist(), reverses_channels)
        found = standardize.undo(expected[:, None, None]).flatten()
        if np.allclose(found, colour / _BRIGHTEST, rtol=0, atol=1e-5):
            shape = FrameShape(process(0).shape)
            shape.processor = processor
            shape.standardize = standardize
            return shape
    raise ValueError("its processor does more to colours than to scale each channel")


def _process(processor: Any, pixels: np.ndarray) -> Tensor:
    output = processor(images=pixels, input_data_format="channels_first", return_tensors="pt")
    values: Tensor = output["pixel_values"][0]
    return values.float()


_OLDEST_TRANSFORMERS = (5, 5)  # older ones can run a repository's code although they are told not to
_USUAL_SIDE = 224


def load_pretrained(source: str | PathLike[str]) -> tuple[nn.Module, FrameShape]:
    """Load a model from the Hub or a folder, and return it with the shape of one image.

    The model takes floating-point RGB images from 0 to 1, and scales them as the checkpoint's own processor does.
    Given the shape, `read_frames` resizes and crops as that processor does.
    """
    transformers = _import_transformers()
    name = str(Path(source).expanduser()) if Path(source).expanduser().exists() else str(source)
    try:
        if transformers.PreTrainedConfig.get_config_dict(name)[0].get("model_type") == "timm_wrapper":
            raise ModelFileError(
                f"{source} is in timm's format, which is not read. Give a checkpoint for transformers, such as "
                "microsoft/resnet-50. Or build the model with timm.create_model, and pass that to dn.adapt."
            )
        with torch.random.fork_rng([]):
            model = _load_model(transformers, name)
        processor = _load_processor(name)
        side = getattr(model.config, "image_size", None)
        channels = getattr(model.config, "num_channels", 3)
        shape = measure_preprocessing(processor, channels, side if isinstance(side, int) else _USUAL_SIDE)
    except ModelFileError:
        raise
    except Exception as error:  # transformers, the Hub's client and safetensors each fail in ways of their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise ModelFileError(
            f"{source} cannot be loaded: {cause}. Give the id or the folder of an image model with all its weights "
            "in safetensors, and a preprocessor_config.json."
        ) from error
    model.register_forward_pre_hook(shape.standardize, with_kwargs=True)
    return model, shape


def _import_transformers() -> Any:
    advice = 'In divnorm\'s checkout, run: pip install ".[pretrained]"'
    try:
        import transformers
    except ImportError as error:
        raise ModelFileError(f"Pretrained models need transformers. {advice}") from error
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        raise ModelFileError(
            f"transformers {transformers.__version__} can run code from a model's repository, so version "
            f"{'.'.join(map(str, _OLDEST_TRANSFORMERS))} or later is needed. {advice}"
        )
    return transformers


def _load_processor(name: str) -> Any:
    # In transformers 5.5, the same class at the top level refuses to work without torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    load: Any = AutoImageProcessor.from_pretrained
    return load(name, backend="pil", trust_remote_code=False)


def _load_model(transformers: Any, name: str, **options: Any) -> Any:
    """Load the classifier, or else the backbone, with no weight that the checkpoint does not hold."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    classifies = any("ForImageClassification" in x for x in config.architectures or ())
    kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    model, report = kind.from_pretrained(
        name,
        use_safetensors=True,
        trust_remote_code=False,
        attn_implementation=None,  # the checkpoint's choice may name a repository of kernels
        ignore_mismatched_sizes=True,  # so that the report names them
        output_loading_info=True,
        **options,
    )
    if model.main_input_name != "pixel_values":
        raise ValueError(f"it takes {model.main_input_name}, not images")
    unfilled = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    unfilled = sorted(key for key in unfilled if not key.endswith("num_batches_tracked"))
    if unfilled and not options and all(key.startswith("pooler.dense.") for key in unfilled):
        return _load_model(transformers, name, add_pooling_layer=False)  # the backbone was trained without one
    if unfilled:
        raise ValueError(f"{len(unfilled)} of its weights are missing or have the wrong shape, such as {unfilled[0]}")
    return model.float().eval()
