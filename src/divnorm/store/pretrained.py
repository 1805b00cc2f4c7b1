"""Image models in Hugging Face's format. Only safetensors weights are read, and no code from a repository is run."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from divnorm.errors import ModelFileError
from divnorm.store.preprocessing import FrameShape, measure_preprocessing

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
