"""The `divnorm` command. Torch is imported only once there is work for it."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

import divnorm
from divnorm.errors import DivnormError
from divnorm.studies import STUDIES, run_study

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]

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
) -> None:
    """Run a study and write its report. The same command resumes a run that was stopped.

    Args:
        study: One of those in `divnorm list`.
        out: The run's folder. By default runs/STUDY, or runs/STUDY-quick.
        quick: Train less and test on fewer images, to finish in minutes.
        seed: Decides everything that is random.
        data: A folder that holds the data set. By default it is installed or downloaded.
        dataset: cifar10, fashion-mnist or digits. By default cifar10, or with --quick fashion-mnist,
            unless --data holds only the other.
        epochs: Train for this many epochs of 60,000 sequences.
        variants: Also train the two forms of divisive adaptation in the author's experiments.
    """
    out = out or Path("runs", f"{study}-quick" if quick else study)
    options = {"seed": seed, "data": data, "dataset": dataset, "epochs": epochs, "variants": variants}
    for findings in run_study(study, out, quick=quick, **options):
        held = sum(claim.holds for claim in findings.claims)
        print(f"{findings.title}: {held} of {len(findings.claims)} claims hold")
    print(f"Report: {out / 'report.html'}")


@app.command(name="list")
def list_studies() -> None:
    """List the studies."""
    for name, study in STUDIES.items():
        print(f"{name:<19}{study.summary}")


@app.command
def bench(*cases: str, out: Path | None = None, quick: Flag = False) -> None:
    """Time divnorm beside plain torch on this machine.

    Args:
        cases: Any of network, layer, user, batches and memory. By default all.
        out: A CSV file for the results.
        quick: Time fewer rounds, and leave out torch.compile, which takes minutes to start.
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
