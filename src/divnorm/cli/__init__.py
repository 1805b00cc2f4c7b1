"""The `divnorm` command. Torch is imported only once there is work for it."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

import divnorm
from divnorm.errors import DivnormError, RunError
from divnorm.studies import STUDIES, run_study

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Words = Annotated[list[str] | None, Parameter(negative=(), consume_multiple=True)]

app = App(name="divnorm", help=divnorm.__doc__, version=divnorm.__version__, result_action="return_value")


@app.command
def run(
    study: str = "tour",
    /,
    *,
    out: Path | None = None,
    quick: Flag = False,
    seed: int = 0,
    data: Path | None = None,
    dataset: str | None = None,
    epochs: int | None = None,
    variants: Flag = False,
    recordings: Path | None = None,
    retrain: Flag = False,
    cumulative: Flag = False,
    model: str | None = None,
    images: Path | None = None,
    after: Words = None,
    size: int | None = None,
) -> None:
    """Run a study and write its report. The same command resumes a run that was stopped.

    Args:
        study: One of those in `divnorm list`.
        out: The run's folder. By default runs/STUDY, or runs/STUDY-quick.
        quick: Train less and test on fewer images, to finish in minutes.
        seed: Decides everything that is random.
        data: A folder that holds the data set, which is otherwise installed or downloaded. For surround, a folder
            of photographs to fit in place of the shipped models.
        dataset: cifar10, fashion-mnist or digits. By default fashion-mnist. For noise-suppression without --quick,
            cifar10, unless --data holds only the other.
        epochs: Train for this many epochs of 60,000 sequences.
        variants: Also train the two forms of divisive adaptation in the author's experiments.
        recordings: A CSV file of V1 cells' tuning curves, to draw beside the models' in the study surround.
        retrain: Train the novel-object networks afresh, in place of the shipped ones.
        cumulative: In adaptation-depth, let the augmentations build up over a sequence. It needs --retrain.
        model: For pretrained, a Hugging Face id or folder, or a network that dn.save wrote. By default
            microsoft/resnet-50.
        images: For pretrained, a folder of your own pictures, in place of the sample photographs.
        after: For pretrained, the names or patterns of the modules to adapt after. By default every activation.
        size: For pretrained, the side of the images in pixels. By default the model's own, or 224.
    """
    out = out or Path("runs", f"{study}-quick" if quick else study)
    options = {"seed": seed, "data": data, "dataset": dataset, "epochs": epochs, "recordings": recordings}
    flags = {"quick": quick, "variants": variants, "retrain": retrain, "cumulative": cumulative}
    for findings in run_study(study, out, model=model, images=images, after=after, size=size, **options, **flags):
        held = sum(claim.holds for claim in findings.claims)
        print(f"{findings.title}: {held} of {len(findings.claims)} claims hold")
    print(f"Report: {out / 'report.html'}")


@app.command(name="list")
def list_studies() -> None:
    """List the studies."""
    for name, study in STUDIES.items():
        print(f"{name:<19}{study.summary}")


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
) -> None:
    """Fit a spatial model to pictures, and save it for dn.load.

    Args:
        folder: The pictures, at any depth. If it has a folder called train, only that is used.
        out: A new file for the model. By default MODEL.safetensors.
        model: third-order, mgsm or gsm. Or a variant of the first: learned-gates, constant-gates, variance-terms,
            untied, log-normal or paper.
        patches: How many to draw from the pictures.
        seed: Decides the patches, their noise and the fit.
        steps: Of gradient ascent, for a third-order model. By default 2,500, or 10,000 for paper.
    """
    out = out or Path(f"{model}.safetensors")
    if out.exists():
        raise RunError(f"{out} already exists. Give --out a new file.")
    out.parent.mkdir(parents=True, exist_ok=True)
    fitted = divnorm.fit_images(folder, model, patches=patches, seed=seed, steps=steps)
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
    from divnorm.runs.audits import audit_file

    source = {"task": task, "dataset": dataset, "data": data, "layers": layers, "baseline": baseline}
    print(audit_file(model, sequences=sequences, seed=seed, out=out, **source))  # type: ignore[arg-type]
    if out:
        print(f"\nReport: {out / 'report.html'}")


@app.command
def bench(*cases: str, out: Path | None = None, quick: Flag = False) -> None:
    """Time divnorm beside its rivals on this machine.

    Args:
        cases: Any of network, layer, user, depth, batches, memory, record, adapt, fit, inference and respond.
            By default all.
        out: A CSV file for the results.
        quick: Time fewer rounds, and leave out torch.compile and Pyro, which take minutes.
    """
    from divnorm.bench import run_benchmarks

    run_benchmarks(cases, quick=quick, out=out)


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit code: 0 for success, 1 for a failure with its cause printed, 2 for misuse, 130 if interrupted."""
    try:
        app(arguments, exit_on_error=False)
    except CycloptsError:
        return 2
    except (DivnormError, OSError) as error:
        print(f"divnorm: {error}", file=sys.stderr)
        return 1
    return 0
