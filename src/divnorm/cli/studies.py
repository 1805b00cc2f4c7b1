"""The commands that run studies."""

from pathlib import Path

from divnorm.cli.app import Flag, Words, app
from divnorm.studies import STUDIES, run_study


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
    bits: int | None = None,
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
        bits: For surround and pretrained, how many bits of each sample your pictures use. With 12, white is 4095.
    """
    out = out or Path("runs", f"{study}-quick" if quick else study)
    options = {"seed": seed, "data": data, "dataset": dataset, "epochs": epochs, "recordings": recordings}
    flags = {"quick": quick, "variants": variants, "retrain": retrain, "cumulative": cumulative}
    subject = {"model": model, "images": images, "after": after, "size": size, "bits": bits}
    for findings in run_study(study, out, **options, **flags, **subject):
        held = sum(claim.holds for claim in findings.claims)
        print(f"{findings.title}: {held} of {len(findings.claims)} claims hold" if findings.claims else findings.title)
    print(f"Report: {out / 'report.html'}")


@app.command(name="list")
def list_studies() -> None:
    """List the studies."""
    for name, study in STUDIES.items():
        print(f"{name:<19}{study.summary}")
