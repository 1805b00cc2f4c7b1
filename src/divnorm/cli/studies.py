"""The commands that list and run studies. Each study is a subcommand of `run`, whose flags are the study's options."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from divnorm.cli.app import app
from divnorm.studies import STUDIES, run_study
from divnorm.studies.running import StudyOptions, import_study

# This turns each field of a dataclass into a flag of its own.
_AS_FLAGS = Parameter(name="*")
Out = Annotated[Path | None, Parameter(help="The run's folder. By default it is runs/STUDY, or runs/STUDY-quick.")]

run_app = App(name="run", default_parameter=Parameter(negative=(), consume_multiple=True, show_default=False))
app.command(run_app)
for _name, _entry in STUDIES.items():
    # Given as an import path, a subcommand is built only if it is chosen. `__getattr__` below builds it.
    run_app.command(f"{__name__}:{_name}", name=_name, help=_entry.summary)


@run_app.default
def run(study: str = "tour", /, *, out: Out = None, options: Annotated[StudyOptions | None, _AS_FLAGS] = None) -> None:
    """Run a study and write its report. The same command resumes a run that was stopped.

    `divnorm run STUDY --help` shows the options of one study.

    Parameters
    ----------
    study
        The study to run. By default it is the tour.
    """
    options = options or StudyOptions()
    out = out or Path("runs", f"{study}-quick" if options.quick else study)
    sections = run_study(study, out, **vars(options))
    for section in sections:
        held = sum(claim.holds for claim in section.claims)
        print(f"{section.title}: {held} of {len(section.claims)} claims hold" if section.claims else section.title)
    if sections:  # Under torchrun, only rank 0 has any.
        print(f"Report: {out / 'report.html'}")


@app.command(name="list")
def list_studies() -> None:
    """List the studies."""
    for name, entry in STUDIES.items():
        print(f"{name:<19}{entry.summary}")


def __getattr__(study: str) -> Callable[..., None]:
    """Build the subcommand of one study. That imports the study, and torch with it."""
    if study not in STUDIES:
        raise AttributeError(study)

    def command(*, out: Out = None, options: StudyOptions | None = None) -> None:
        run(study, out=out, options=options)

    command.__annotations__["options"] = Annotated[import_study(study).options_type | None, _AS_FLAGS]
    return command
