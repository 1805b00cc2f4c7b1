"""The commands that fit a model or measure one: `fit images`, `fit recordings`, `audit` and `respond`."""

from pathlib import Path

from cyclopts import App

import divnorm
from divnorm.cli.app import Flag, Words, app
from divnorm.errors import ArgumentError

fit = App(name="fit", help="Fit a model to your own data.")
app.command(fit)


@fit.command
def images(
    folder: Path,
    /,
    *,
    out: Path | None = None,
    model: str = "third-order",
    patches: int = 100_000,
    seed: int = 0,
    steps: int | None = None,
    bits: int | None = None,
) -> None:
    """Fit a spatial model to pictures, and save it for dn.load.

    Parameters
    ----------
    folder
        The folder of pictures, which may lie at any depth. If it has a subfolder called train, only that is
        used.
    out
        A new file for the model. The default is MODEL.safetensors.
    model
        The kind of model: third-order, mgsm, gsm or lattice. The variants of the third-order model are
        learned-gates, constant-gates, variance-terms, untied, log-normal and paper.
    patches
        The number of patches to draw from the pictures.
    seed
        The random seed of the patches, their noise and the fit.
    steps
        The number of steps of gradient ascent. The default is 2,500 for a third-order model, 10,000 for paper
        and 1,500 for a lattice.
    bits
        How many bits of each sample are in use, for files that do not say so. With 12, white is 4095.
    """
    out = (out or Path(f"{model}.safetensors")).expanduser()
    if out.exists():
        raise ArgumentError(f"{out} already exists. Give --out a new file.")
    out.parent.mkdir(parents=True, exist_ok=True)
    fitted = divnorm.fit_images(folder, model, patches=patches, seed=seed, steps=steps, bits=bits)
    divnorm.save(fitted, out)
    print(f"Fitted to {patches:,} patches of {fitted.notes['images']} images: {out}")


@fit.command
def recordings(
    file: Path,
    /,
    *,
    out: Path | None = None,
    models: Words = None,
    smoothing_ms: float | None = None,
    starts: int = 8,
    seed: int = 0,
) -> None:
    """Fit the mechanisms to recorded time courses, and rank them by cross-validated R².

    Parameters
    ----------
    file
        A CSV file with the columns condition, time_s, stimulus and response, and if need be area and experiment.
    out
        A folder for the report. The default is runs/NAME for the file NAME.csv.
    models
        The models to compare. Each is none, additive, divisive, power-law, recurrence or delayed, one of
        those twice, as in additive+additive, or one after delayed. By default all are fitted.
    smoothing_ms
        The SD of the Gaussian with which the data were smoothed. By default it is fitted.
    starts
        The number of starting points of each fit.
    seed
        The random seed of the starting points.
    """
    out = out or Path("runs", file.stem)
    print(divnorm.fit_recordings(file, out, models=models, smoothing_ms=smoothing_ms, starts=starts, seed=seed))
    print(f"Report: {out / 'report.html'}")


@app.command
def audit(
    model: str,
    /,
    *,
    task: str | None = None,
    dataset: str | None = None,
    data: Path | None = None,
    layers: Words = None,
    baseline: str | None = None,
    sequences: int = 1000,
    seed: int = 0,
    out: Path | None = None,
) -> None:
    """Probe a network, and say what each layer does with its adaptation.

    Parameters
    ----------
    model
        A network that dn.save wrote, or a shipped one, such as novel-object-additive.
    task
        The task to score: noise, novel-object, augmented, augmented-cumulative or replacement. The default is
        the one on which a study trained the network.
    dataset
        The data set: cifar10, fashion-mnist or digits. The default is the one on which a study trained the
        network.
    data
        A folder that holds the data set.
    layers
        The names or patterns of the layers to probe. The default is every mechanism and activation.
    baseline
        A network trained without adaptation, to compare with. The default is the study's own.
    sequences
        The number of sequences to score.
    seed
        The random seed of the sequences.
    out
        A folder for a report.
    """
    from divnorm.lab.audit.report import audit_file

    result = audit_file(
        model,
        task=task,
        dataset=dataset,
        data=data,
        layers=layers,
        baseline=baseline,
        sequences=sequences,
        seed=seed,
        out=out,
    )
    print(result)
    if out:
        print(f"\nReport: {out / 'report.html'}")


@app.command
def respond(
    *images: Path,
    out: Path = Path("maps"),
    model: str = "third-order-bsds500",
    preview: Flag = False,
    stride: int | None = None,
    size: int | None = None,
    cue: str | None = None,
    relevance: str | None = None,
    seed: int = 0,
    bits: int | None = None,
) -> None:
    """Map the responses, gates and salience of photographs, as pictures and as arrays.

    Parameters
    ----------
    images
        Image files, or folders of them.
    out
        The folder in which each image gets a subfolder of maps.
    model
        A spatial model that dn.save wrote, or a shipped one. lattice-bsds500 infers the whole image jointly.
    preview
        Approximate the third-order model with a network, in seconds. Its error is measured, and an image on
        which that is large gets exact inference.
    stride
        The number of pixels between locations. The default is 1 for a preview, and otherwise the least that
        gives at most 40,000 locations.
    size
        Shrink each image first, until its longer side has at most this many pixels.
    cue
        For a lattice, where to attend, as in x=120,y=80,width=20 or orientation=45.
    relevance
        For a lattice, what matters to the task, written like a cue. Attention is then inferred.
    seed
        The random seed of the sampler.
    bits
        How many bits of each sample are in use, for files that do not say so. With 12, white is 4095.
    """
    from divnorm.maps.folders import write_maps

    cues = {name: _parse_cue(text) for name, text in {"cue": cue, "relevance": relevance}.items() if text is not None}
    write_maps(images, out, model, print, bits, size=size, preview=preview, stride=stride, seed=seed, **cues)


def _parse_cue(text: str) -> "divnorm.Cue":
    """Return the cue that text such as "x=120,y=80,width=20" describes."""
    try:
        pairs = [part.split("=") for part in text.lower().split(",")]
        settings = {name.strip(): float(value) for name, value in pairs}
        cue = divnorm.Cue(**settings)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"{text!r} is not a cue. Write NAME=NUMBER with commas between, for any of x, y, orientation, and a "
            "positive width, tuning and strength."
        ) from error
    if len(settings) < len(pairs):
        raise ArgumentError(f"The cue {text!r} gives one of its settings twice. Give each once.")
    return cue
