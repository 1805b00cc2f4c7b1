"""The commands that fit a model, or measure one."""

from pathlib import Path

from cyclopts import App

import divnorm
from divnorm.cli.app import Flag, Words, app
from divnorm.errors import RunError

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

    Args:
        folder: The pictures, at any depth. If it has a folder called train, only that is used.
        out: A new file for the model. By default MODEL.safetensors.
        model: third-order, mgsm, gsm or lattice. Or a variant of the first: learned-gates, constant-gates,
            variance-terms, untied, log-normal or paper.
        patches: How many to draw from the pictures.
        seed: Decides the patches, their noise and the fit.
        steps: Of gradient ascent, by default 2,500 for a third-order model, 10,000 for paper and 1,500 for a lattice.
        bits: How many bits of each sample are in use, for files that do not say so. With 12, white is 4095.
    """
    out = (out or Path(f"{model}.safetensors")).expanduser()
    if out.exists():
        raise RunError(f"{out} already exists. Give --out a new file.")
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

    Args:
        file: A CSV file with the columns condition, time_s, stimulus and response, and if need be area and experiment.
        out: A folder for the report. By default runs/ and the file's name.
        models: Any of none, additive, divisive, power-law, recurrence and delayed, one of those twice, as in
            additive+additive, or one after delayed. By default all.
        smoothing_ms: The SD of the Gaussian with which the data were smoothed. By default it is fitted.
        starts: How many points each fit starts from.
        seed: Decides those points.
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

    Args:
        model: A network that dn.save wrote, or a shipped one, such as novel-object-additive.
        task: noise, novel-object, augmented, augmented-cumulative or replacement. By default the one that a study
            trained it on.
        dataset: cifar10, fashion-mnist or digits. By default the one that a study trained it on.
        data: A folder that holds the data set.
        layers: Names or patterns. By default every mechanism and activation.
        baseline: A network trained without adaptation, to compare with. By default the study's own.
        sequences: How many to score.
        seed: Decides the sequences.
        out: A folder for a report.
    """
    from divnorm.lab.audit.report import audit_file

    source = {"task": task, "dataset": dataset, "data": data, "layers": layers, "baseline": baseline}
    print(audit_file(model, sequences=sequences, seed=seed, out=out, **source))  # type: ignore[arg-type]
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

    Args:
        images: Files, or folders of them.
        out: Each image gets a folder in this one.
        model: A spatial model that dn.save wrote, or a shipped one. lattice-bsds500 infers the whole image jointly.
        preview: Approximate the third-order model with a network, in seconds. Its error is measured, and an image on
            which that is large gets exact inference.
        stride: Pixels between locations. By default 1 for a preview, and otherwise the least that gives at most
            40,000 locations.
        size: Shrink each image first, until its longer side has at most this many pixels.
        cue: For a lattice, where to attend, as in x=120,y=80,width=20 or orientation=45.
        relevance: For a lattice, what matters to the task, written like a cue. Attention is then inferred.
        seed: Decides the sampler's random numbers.
        bits: How many bits of each sample are in use, for files that do not say so. With 12, white is 4095.
    """
    from divnorm.maps.files import write_maps

    cues = {name: _cue(text) for name, text in {"cue": cue, "relevance": relevance}.items() if text is not None}
    write_maps(images, out, model, print, bits, size=size, preview=preview, stride=stride, seed=seed, **cues)


def _cue(text: str) -> "divnorm.Cue":
    try:
        pairs = [part.split("=") for part in text.lower().split(",")]
        settings = {name.strip(): float(value) for name, value in pairs}
        if len(settings) < len(pairs):
            raise RunError(f"The cue {text!r} gives one of its settings twice. Give each once.")
        return divnorm.Cue(**settings)
    except (TypeError, ValueError) as error:
        raise RunError(
            f"{text!r} is not a cue. Write NAME=NUMBER with commas between, for any of x, y, orientation, and a "
            "positive width, tuning and strength."
        ) from error
