"""The study that runs experiments on adaptation, such as the oddball, on networks that were never trained for them.

It follows Lange (2023), section 3.2.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from divnorm import lab
from divnorm._hooks import probe_layouts
from divnorm.data.images import image_files
from divnorm.devices import default_device, device_of
from divnorm.errors import ArgumentError, DataError
from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.report.progress import track_items
from divnorm.stimuli import LabelledImages, QuadrantNoiseTask, read_frames, sample_photographs, scenes
from divnorm.store.files import digest
from divnorm.store.models import SHIPPED, load
from divnorm.store.pretrained import load_pretrained
from divnorm.studies import diagrams
from divnorm.studies.models import ADAPTING_MODELS, Networks, about_model
from divnorm.studies.object_study import LAYERS, ObjectOptions, ObjectStudy
from divnorm.studies.recipes import MATCHED_VARIANCE, PROBE_IMAGES
from divnorm.studies.running import StudyOptions, check_count
from divnorm.studies.scores import mean_where
from divnorm.temporal import Adapted, Additive, Sequential, adapt

_Item = TypeVar("_Item")

# These are the values of Vinken et al. (2020).
PRESET_ALPHA = 0.96
PRESET_BETA = 0.7

DEFAULT_MODEL = "microsoft/resnet-50"
DEFAULT_SIZE = 224
IMAGES = 8
MIN_IMAGES = 3
OBJECTS = 16
QUICK_OBJECTS = 4
RECORDED_LAYERS = 5
NOISE_VARIANCES = (0.003, 0.01, 0.03, MATCHED_VARIANCE)

_ACTIVATION_WORDS = ("relu", "gelu", "silu", "swish")
_CAPTIONS = {
    "duration": "An image is held. The summation exponent is 1 if the total response is proportional to the duration.",
    "repetition": "An image is shown twice, for 8 frames each time. The recovery time is in frames, and is not drawn "
    "if the gaps do not determine it.",
    "alternation": "An image follows either itself or another image, after 4 blank frames.",
    "oddball": "One image serves as the common standard, as one of several equally rare images, and as the deviant.",
    "tilt": "A drifting grating is followed by a test grating. A curve that rises through 0 means repulsion.",
    "morph": "An image is followed by its blend with another. The blend is given as the fraction of the second image.",
    "discriminability": "An even blend is followed by its neighbours. Above 1, it makes them easier to tell apart.",
}


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(StudyOptions):
    """The options of the study of pretrained networks.

    Parameters
    ----------
    model : str, path or torch.nn.Module, optional
        A Hugging Face id or folder, or a network that `dn.save` wrote. By default it is microsoft/resnet-50. From
        Python it can also be a module that takes images from 0 to 1.
    images : str or path, optional
        A folder of your own pictures, to use in place of the sample photographs.
    after : sequence of str, optional
        The names or patterns of the modules to adapt after. By default, adaptation follows every activation.
    size : int, optional
        The side of the images in pixels. By default it is the model's own, or else 224.
    bits : int, optional
        How many bits of each sample your pictures use. With 12, white is 4095.
    data : str or path, optional
        A folder that holds Fashion-MNIST, for the novel-object networks. By default the data set is downloaded,
        unless it is installed.
    """

    model: str | Path | nn.Module | None = None
    images: str | Path | None = None
    after: Sequence[str] | None = None
    size: int | None = None
    bits: int | None = None
    data: str | Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("size", self.size)
        check_count("bits", self.bits)
        if self.bits is not None and self.images is None:
            raise ArgumentError("`bits` is for your own photographs. Give their folder as `images`, or leave it out.")


class Pretrained(ObjectStudy):
    """The study that runs experiments on adaptation, such as repetition and the oddball, on trained networks.

    It tests a user's network with fixed additive adaptation added, and then the shipped novel-object networks.
    """

    options_type = PretrainedOptions
    recipe_name = "novel-object"

    def __init__(self, options: PretrainedOptions) -> None:
        super().__init__(ObjectOptions(quick=options.quick, seed=options.seed, data=options.data))
        self.quick = options.quick
        self.preset = PresetNetwork(options)

    @property
    def configuration(self) -> dict[str, Any]:
        return {
            "model": digest(self.preset.network.state_dict()),
            "images": digest({"images": self.preset.images}),
            **super().configuration,
            "quick": self.quick,
        }

    def measure(self) -> list[Findings]:
        return [self._test_preset(), *map(self._test_trained, ADAPTING_MODELS), self._test_in_noise()]

    def _test_preset(self) -> Findings:
        """Run the experiments on adaptation on the user's network, to which fixed additive adaptation was added.

        Return their section of the report.
        """
        section = Findings(
            f"{self.preset.name} with preset adaptation",
            f"Additive adaptation with α = {PRESET_ALPHA} and β = {PRESET_BETA} is added to a trained network, as in "
            "Vinken et al. (2020). Nothing is trained further. The protocols ask which signatures of adaptation in "
            "the cortex follow from that.",
            self.preset.method(),
        )
        return self._run_protocols(section, "pretrained", self.preset.network, self.preset.images, self.preset.layers)

    def _test_trained(self, name: str) -> Findings:
        """Run the experiments on adaptation on the "additive" or the "divisive" novel-object network.

        Return their section of the report.
        """
        objects = self.data.test[: QUICK_OBJECTS if self.quick else OBJECTS]
        section = Findings(
            f"The {name} novel-object network",
            "This network learned its adaptation on the novel-object task, and meets the protocols without retraining. "
            "That is the test which Lange (2023) argues for. Only its first layer adapts.",
            {
                "Images": f"The protocols show {len(objects)} test objects, at the top left and at full contrast.",
                "Budget": self.method()["Budget"],
            },
        )
        frames = scenes.still_frames(objects, scenes.TOP_LEFT, 1.0)
        return self._run_protocols(section, name, self.networks[name], frames, LAYERS)

    def _run_protocols(
        self, section: Findings, prefix: str, network: nn.Module, images: Tensor, layers: Sequence[str]
    ) -> Findings:
        """Run the seven experiments on adaptation, such as repetition and the oddball, on some layers of a network.

        Add their tables, figures and claims to `section`, under names that start with `prefix`, and return it.
        """
        partners = images.roll(1, 0)
        orientations = range(0, 180, 60 if self.quick else 30)
        protocols: dict[str, Callable[..., lab.Measurement]] = {
            "duration": partial(lab.duration, network, images),
            "repetition": partial(lab.repetition, network, images, gaps=(1, 8, 32) if self.quick else (1, 4, 16, 48)),
            "alternation": partial(lab.alternation, network, images),
            "oddball": partial(lab.oddball, network, images, deviants=2, seed=self.seed),
            "tilt": partial(lab.tilt_aftereffect, network, images.shape[1:], orientations=orientations),
            "morph": partial(lab.morph_aftereffect, network, images, partners),
            "discriminability": partial(lab.discriminability, network, images, partners),
        }
        results = {name: protocol(layers=layers) for name, protocol in track_items(protocols, prefix.capitalize())}
        indices = pd.concat(
            {name: result.indices for name, result in results.items()}, names=["protocol"]
        ).reset_index()
        section.tables[f"{prefix}-indices"] = indices
        for name, result in results.items():
            section.tables[f"{prefix}-{name}"] = result.curve.to_dataframe().reset_index()
            section.figures.append(CaptionedFigure(f"{prefix}-{name}", result.title, _CAPTIONS[name], result.plot()))
        section.claims += [replace(claim, id=f"{prefix}/{claim.id}") for claim in _protocol_claims(indices)]
        section.method["Responses"] = (
            "A response is a layer's mean, less its mean for a blank. The 95% intervals are jackknifed over images."
        )
        return section

    def _test_in_noise(self) -> Findings:
        """Test the novel-object networks on the noise task, which they were not trained on."""
        table = _noise_accuracy(self.networks, self.data.test[:PROBE_IMAGES], self.seed)
        return Findings(
            "The noise task without retraining",
            "The novel-object networks see noise, a blank, and an object in noise, all in their top left quadrant. "
            "They never met noise in training.",
            {
                "Images": f"The test shows {table.sequences.max():,} objects, at a contrast of 0.2 or 1.",
                "Budget": self.method()["Budget"],
            },
            figures=[_noise_figure(table)],
            tables={"noise-transfer": table},
            claims=[claim for model in ADAPTING_MODELS for claim in about_model(model, _noise_claims(table, model))],
        )


class PresetNetwork:
    """The user's network with additive adaptation added, and the images that the experiments will show it.

    The adaptation is not learned, but has the α and β of Vinken et al. (2020).
    """

    def __init__(self, options: PretrainedOptions) -> None:
        """Load the network and the images that the options name, add adaptation, and choose the layers to record."""
        files = sample_photographs() if options.images is None else image_files(options.images)
        if len(files) < MIN_IMAGES:
            raise DataError(f"The oddball needs {MIN_IMAGES} images, and {options.images} has {len(files)}.")
        source = DEFAULT_MODEL if options.model is None else options.model
        name = "Your network" if isinstance(source, nn.Module) else str(source)
        model, shape = _load_frame_model(source, options.size)
        chosen = _evenly_spaced(files, MIN_IMAGES if options.quick else IMAGES)
        # A stack or an animation counts as one image, its first.
        self.images = torch.stack([read_frames(file, shape, bits=options.bits)[0] for file in chosen])
        try:
            self.network = _add_preset_adaptation(model, options.after, self.images[0])
        except (ValueError, TypeError, RuntimeError) as error:
            raise ArgumentError(f"{name} cannot be adapted, for frames of shape {list(shape)}: {error}") from error
        self.layers = _evenly_spaced(list(self.network.mechanisms), RECORDED_LAYERS)
        self.name = Path(name).name if Path(name).exists() else name
        origin = "sample photographs" if options.images is None else f"images in {Path(options.images).name}"
        self._selection = f"{len(chosen)} of the {len(files)} {origin}"

    def method(self) -> dict[str, str]:
        """Return the report's account of where the network adapts and what it sees."""
        mechanisms = list(self.network.mechanisms.values())
        adaptation = f"The network adapts at {len(mechanisms)} places, of which {len(self.layers)} are recorded."
        if not mechanisms[0].rectify:
            adaptation += " Signed activations keep their sign, as pairs of on and off units."
        height, width = self.images.shape[-2:]
        return {"Adaptation": adaptation, "Images": f"The protocols show {self._selection}, at {width}×{height} px."}


def _load_frame_model(source: str | Path | nn.Module, size: int | None) -> tuple[nn.Module, tuple[int, ...]]:
    """Return a network that takes single frames, and the shape `[channels, height, width]` of a frame."""
    if isinstance(source, nn.Module):
        model = source
    elif source in SHIPPED or Path(source).expanduser().is_file():
        model = load(source)
    else:
        model, shape = load_pretrained(source)
        # The checkpoint's own shape carries its preprocessing, so it is kept whenever its size is right.
        return model, shape if size is None or shape[1:] == (size, size) else (shape[0], size, size)
    if type(model) is Sequential:
        model = nn.Sequential(*model)
    channels = next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), 3)
    return model, (channels, size or DEFAULT_SIZE, size or DEFAULT_SIZE)


def _add_preset_adaptation(model: nn.Module, after: Sequence[str | type[nn.Module]] | None, frame: Tensor) -> Adapted:
    """Return a copy of a network that adapts after the named modules, or else after every activation."""
    frame = frame.to(device_of(model))
    if after:
        targets = list(after)
    else:
        activations = _find_activations(model, frame)
        if not activations:
            raise ArgumentError("It has no activation modules. Name the modules to adapt after with `after`.")
        after = list(activations)
        targets = list(activations.values())
    # After a ReLU nothing is negative, so half the state is enough.
    rectify = all(isinstance(target, type) and issubclass(target, nn.ReLU | nn.ReLU6) for target in targets)
    mechanism = Additive(alpha=PRESET_ALPHA, beta=PRESET_BETA)
    network = adapt(model, mechanism, after=after, example=frame[None, None], rectify=rectify)
    return network.to(default_device() if frame.is_cpu else frame.device)


def _find_activations(model: nn.Module, frame: Tensor) -> dict[str, type[nn.Module]]:
    """Return the class of each activation module that runs when the model sees a frame, under the module's name."""
    calls = probe_layouts(model, frame).layers
    leaves = {name: type(layer) for name, layer in model.named_modules() if calls[name] and not list(layer.children())}
    return {name: cls for name, cls in leaves.items() if any(x in cls.__name__.lower() for x in _ACTIVATION_WORDS)}


def _evenly_spaced(items: Sequence[_Item], count: int) -> list[_Item]:
    """Return at most `count` items, evenly spaced from the first to the last."""
    return [items[i] for i in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def _protocol_claims(indices: pd.DataFrame) -> Iterator[Claim]:
    """Yield the claims that a network's last layer adapts as the cortex does, from the experiments' `indices`.

    A claim about one index uses the less favourable end of its 95% interval.
    """
    last_layer = indices.drop_duplicates("index", keep="last").set_index("index")
    statement = "Responses sum less than linearly over time."
    exponent = last_layer.high["summation_exponent"]
    yield Claim("subadditive", statement, "Last layer's exponent, upper end", exponent, high=0.99)
    statements = {
        "repetition_index": "A repeated image evokes less than an alternating one.",
        "ssa_index": "A deviant evokes more than a standard.",
        "deviance_detection": "A deviant evokes more than its equiprobable control.",
        "enhancement": "Images near the adapter become easier to tell apart.",
    }
    for index, statement in statements.items():
        yield Claim(
            index.replace("_", "-"), statement, "Last layer's index, lower end", last_layer.low[index], low=0.001
        )
    for protocol in "tilt", "morph":
        statement = f"The {protocol} aftereffect is repulsive."
        repulsion = indices[indices.protocol == protocol].low.iloc[-1]
        yield Claim(protocol, statement, "Last layer's repulsion, lower end", repulsion, low=0.001)
    by_layer = indices[indices["index"] == "repetition_index"].value
    growth = by_layer.iloc[-1] - by_layer.iloc[0]
    statement = "Repetition suppression grows with depth."
    yield Claim("depth", statement, "Last layer's index less the first's", growth, low=0.001)


def _noise_accuracy(networks: Networks, images: LabelledImages, seed: int) -> pd.DataFrame:
    """Return each network's accuracy in percent, in recurring and in fresh Gaussian noise of each variance."""
    rows = []
    for name, fresh, variance in product(networks, (False, True), (0.0, *NOISE_VARIANCES)):
        score = lab.accuracy(networks[name], QuadrantNoiseTask(images, variance=variance, fresh=fresh), seed)
        rows.append((name, variance, fresh, 100 * score.accuracy, 100 * score.low, 100 * score.high, score.sequences))
    return pd.DataFrame(rows, columns=["model", "variance", "fresh", "percent", "low", "high", "sequences"])


def _noise_claims(table: pd.DataFrame, model: str) -> Iterator[Claim]:
    """Yield the claims that a model gains from recurring noise, on average over the variances."""
    noisy = table[table.variance > 0]
    recurring = mean_where(noisy, model=model, fresh=False)
    gain = recurring - mean_where(noisy, model="none", fresh=False)
    yield Claim("noise-gain", "beats the one without adaptation in recurring noise.", "Mean gain, points", gain, low=2)
    lead = recurring - mean_where(noisy, model=model, fresh=True)
    yield Claim("noise-repeated", "does better in recurring than in fresh noise.", "Mean lead, points", lead, low=2)


def _noise_figure(table: pd.DataFrame) -> CaptionedFigure:
    """Draw each network's accuracy against the strength of the noise."""
    figure, (axes,) = plots.panels(1, 1, height=3.6)
    table = table.assign(deviation=table.variance**0.5)
    diagrams.plot_by_model(axes, table[~table.fresh], "deviation", marker="o")
    diagrams.plot_by_model(axes, table[table.fresh], "deviation", linestyle="--", label=None)
    diagrams.format_accuracy_axes(axes, "", "Standard deviation of the noise")
    axes.locator_params("x", integer=False)
    plots.legend(figure, axes)
    caption = "Solid lines are recurring noise, and dashed lines are fresh noise. Bands are 95% intervals."
    return CaptionedFigure("noise-transfer", "Accuracy in Gaussian noise", caption, figure)
