"""What the survey times. Each entry takes a multiple n of its small input, and returns the call."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import divnorm as dn
from divnorm import lab, stimuli

_OBJECTS, _V1, _LATTICE = "novel-object-additive", "third-order-bsds500", "lattice-bsds500"


def _digits(count: int) -> Any:
    return stimuli.load_dataset("digits").train[:count]


def _scenes(count: int) -> Tensor:
    return next(stimuli.batches(stimuli.NovelObjectTask(_digits(count)), count)).frames


def _patches(count: int, size: int = 21) -> Tensor:
    return stimuli.random_patches(stimuli.sample_photographs(), count, size)


def _coefficients(count: int) -> Tensor:
    return dn.load(_V1).filters.observe(_patches(count))


def _pictures(count: int) -> Tensor:
    return _patches(count, 56)[:, None]


def _strip(count: int) -> Tensor:
    return stimuli.read_image(stimuli.sample_photographs()[2])[100:200, 200:300].repeat(1, count)


def _cnn(depth: int) -> nn.Module:
    return nn.Sequential(*(x for _ in range(depth) for x in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())))


def _ring(size: int) -> Any:
    return dn.Graph(size, {(i, (i + 1) % size, (i + 2) % size): -1.0 for i in range(size)}, dn.BaseMeasure(4))


def _recordings(samples: int, folder: Path = Path()) -> Path:
    t, cell = np.arange(samples) / samples, dn.Additive(1 - 8 / samples, 2.0, learn=False)
    steps = {f"{length} s": 1.0 * ((t > 0.1) & (t < 0.1 + length)) for length in (0.1, 0.3, 0.6)}
    pd.concat(
        pd.DataFrame({"condition": name, "time_s": t, "stimulus": x, "response": cell(torch.tensor(x)[None])[0]})
        for name, x in steps.items()
    ).to_csv(path := folder / f"cell-{samples}.csv", index=False)
    return path


def _under(intervention: Callable[[nn.Module], AbstractContextManager[Any]], count: int) -> Callable[[], object]:
    network, frames = dn.load(_OBJECTS), _scenes(count)

    def call() -> None:
        with intervention(network), torch.no_grad():
            network(frames)

    return call


def _stream(layer: Any, chunks: Tensor) -> None:
    state = None
    for chunk in chunks:
        _, state = layer.stream(chunk, dn.detach(state))


def _saved(depth: int) -> str:
    dn.save(_cnn(depth), name := f"{depth}.safetensors")
    return name


def _batch(task: Callable[[Any], Any], count: int) -> Callable[[], object]:
    return partial(task(_digits(count)).batch, np.arange(count), np.random.default_rng(0))


_CORNERS = {"first": stimuli.quadrant_mask(0, (56, 56)), "second": stimuli.quadrant_mask(3, (56, 56))}
_net, _v1 = partial(dn.load, _OBJECTS), partial(dn.load, _V1)

CALLS: dict[str, Callable[[int], Callable[[], object]]] = {
    "Sequential: 8 sequences": lambda n: partial(_net(), _scenes(8 * n)),
    "stream: 50 single frames": lambda n: partial(_stream, dn.Additive(), torch.rand(50 * n, 1, 1, 16, 12, 12)),
    "adapt: 5 layers": lambda n: partial(dn.adapt, _cnn(5 * n), dn.Additive(), example=torch.rand(1, 2, 8, 16, 16)),
    "train: 64 sequences": lambda n: partial(dn.train, _net(), stimuli.NovelObjectTask(_digits(64 * n)), epochs=1),
    "save: 20 layers": lambda n: partial(dn.save, _cnn(20 * n), "model.safetensors"),
    "load: 20 layers": lambda n: partial(dn.load, _saved(20 * n)),
    "record: 8 sequences": lambda n: partial(dn.record, _net(), _scenes(8 * n)),
    "record, by region": lambda n: partial(dn.record, _net(), _scenes(8 * n), regions=_CORNERS),
    "record, the state's means": lambda n: partial(dn.record, _net(), _scenes(8 * n), reduce="mean", state=True),
    "swap: 8 sequences": lambda n: _under(
        lambda x: lab.swap(x, "1", *(stimuli.quadrant_mask(i, (52, 52)) for i in (0, 3))), 8 * n
    ),
    "clamp": lambda n: _under(lambda x: lab.clamp(x, "1"), 8 * n),
    "freeze": lambda n: _under(lambda x: lab.freeze(x, start=5), 8 * n),
    "ablate": lambda n: _under(lambda x: lab.ablate(x, "1", channels=[0]), 8 * n),
    "accuracy: 64 sequences": lambda n: partial(lab.accuracy, _net(), stimuli.NovelObjectTask(_digits(64 * n))),
    "audit: 32 sequences": lambda n: partial(dn.audit, _net(), stimuli.NovelObjectTask(_digits(32 * n))),
    "duration: 4 images": lambda n: partial(lab.duration, _net(), _pictures(4 * n)),
    "repetition": lambda n: partial(lab.repetition, _net(), _pictures(4 * n)),
    "alternation": lambda n: partial(lab.alternation, _net(), _pictures(4 * n)),
    "oddball: 10 images": lambda n: partial(lab.oddball, _net(), _pictures(10 * n), rarity=5, deviants=2),
    "morph_aftereffect: 2 pairs": lambda n: partial(lab.morph_aftereffect, _net(), *_pictures(4 * n).chunk(2)),
    "discriminability": lambda n: partial(lab.discriminability, _net(), *_pictures(4 * n).chunk(2)),
    "tilt_aftereffect: 2 orientations": lambda n: partial(
        lab.tilt_aftereffect, _net(), (1, 56, 56), orientations=range(0, 180, 90 // n)
    ),
    "size_tuning: 4 diameters": lambda n: partial(lab.size_tuning, _v1(), diameters=np.linspace(3, 21, 4 * n).tolist()),
    "surround_orientation: 2 angles": lambda n: partial(
        lab.surround_orientation, _v1(), orientations=range(0, 180, 90 // n)
    ),
    "cross_orientation: 1 mask": lambda n: partial(
        lab.cross_orientation, _v1(), masks=np.linspace(0.1, 0.5, n).tolist()
    ),
    "fit_recordings: 3 × 100 samples": lambda n: partial(dn.fit_recordings, _recordings(100 * n), models=["delayed"]),
    "GSM.fit: 2,000 patches": lambda n: partial(dn.GSM().fit, _coefficients(2000 * n)),
    "MGSM.fit": lambda n: partial(dn.MGSM().fit, _coefficients(2000 * n)),
    "ThirdOrder.fit: 20 steps": lambda n: partial(dn.ThirdOrder().fit, _coefficients(2000), steps=20 * n),
    "ThirdOrder.respond: 100 patches": lambda n: partial(_v1().respond, _patches(100).repeat(n, 1, 1)),
    "ThirdOrder.log_prob": lambda n: partial(_v1().log_prob, _coefficients(100 * n)),
    "ThirdOrder.posterior_mean": lambda n: partial(_v1().posterior_mean, _coefficients(100 * n)),
    "ThirdOrder.posterior: 10 patches": lambda n: partial(_v1().posterior, _coefficients(10 * n)),
    "ThirdOrder.sample: 1,000 draws": lambda n: partial(_v1().sample, 1000 * n),
    "MGSM.respond: 1,000 patches": lambda n: partial(dn.load("mgsm-bsds500").respond, _patches(1000 * n)),
    "respond: 100 × 100 px, stride 10": lambda n: partial(dn.respond, _strip(n), stride=10),
    "respond, preview: 1,000 × 100 px": lambda n: partial(dn.respond, _strip(10 * n), preview=True),
    "fit_encoder: 1,000 patches": lambda n: partial(dn.fit_encoder, _v1(), patches=1000 * n),
    "Lattice.infer: 1,000 × 100 px": lambda n: partial(dn.load(_LATTICE).infer, _strip(10 * n)),
    "Lattice.fit: 20 steps": lambda n: partial(dn.Lattice().fit, _patches(100, 60), steps=20 * n),
    "ReynoldsHeeger: 8 × 100 × 100": lambda n: partial(dn.ReynoldsHeeger(), torch.rand(n, 8, 100, 100), dn.Cue(50, 50)),
    "Graph.sample: 30 variables": lambda n: _ring(30 * n).sample,
    "Graph.fit": lambda n: partial(_ring(30 * n).fit, _ring(30 * n).sample().values),
    "NoiseTask.batch: 64": lambda n: _batch(stimuli.NoiseTask, 64 * n),
    "NovelObjectTask.batch": lambda n: _batch(stimuli.NovelObjectTask, 64 * n),
    "AugmentedTask.batch": lambda n: _batch(lambda x: stimuli.AugmentedTask(stimuli.NovelObjectTask(x)), 64 * n),
    "ReplacementTask.batch": lambda n: _batch(stimuli.ReplacementTask, 64 * n),
    "random_patches: 10,000": lambda n: partial(_patches, 10_000 * n),
    "read_frames: 8 files": lambda n: partial(stimuli.read_frames, stimuli.sample_photographs() * n, (3, 224, 224)),
}

COMMANDS = (
    "--help",
    "list",
    "run --quick --out {out}",
    "run dynamics --out {out}",
    "run transistor --out {out}",
    "run attention --quick --out {out}",
    "respond photos/camera.png --preview --out {out}",
    "respond photos/camera.png --model lattice-bsds500 --out {out}",
    "respond photos/camera.png --stride 16 --out {out}",
    "fit images photos --patches 10000 --steps 250 --out {out}",
    "fit recordings cell-200.csv --models additive delayed --out {out}",
    "audit novel-object-additive --dataset digits --sequences 100",
    "sweep grid.toml --out {out}",
)


def write_inputs(folder: Path) -> None:
    """The files that the `COMMANDS` read."""
    (folder / "photos").mkdir()
    for file in stimuli.sample_photographs():
        shutil.copy(file, folder / "photos")
    _recordings(200, folder)
    (folder / "grid.toml").write_text(
        'study = "noise-suppression"\nseed = [0, 1]\ndataset = "digits"\nepochs = 1\nepoch_size = 2000\n'
    )
