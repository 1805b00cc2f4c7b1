"""The command `divnorm sweep`."""

from pathlib import Path

from divnorm.cli.app import Flag, app
from divnorm.errors import ArgumentError, RunError


@app.command
def sweep(
    file: Path,
    /,
    *,
    out: Path | None = None,
    processes: int | None = None,
    slurm: Flag = False,
    detach: Flag = False,
    gather: Flag = False,
    status: Flag = False,
) -> None:
    """Train a grid of networks over study, mechanism, layers and seed. The same command resumes it.

    Parameters
    ----------
    file
        The grid, in TOML. For example, it may have these three lines: study = "novel-object",
        mechanism = ["none", "additive"] and seed = [0, 1, 2].
    out
        The sweep's folder. By default it is runs/NAME for the file NAME.toml.
    processes
        How many cells run on this machine at once. By default there is one for each GPU, or else for each core.
    slurm
        Submit the cells to SLURM, instead of running them on this machine.
    detach
        With --slurm, return as soon as the jobs are submitted.
    gather
        Start nothing, and write the report from the cells that are finished.
    status
        Only check the file, and list the cells and their states.
    """
    from divnorm import sweeps
    from divnorm.sweeps.cells import cell_name
    from divnorm.sweeps.results import AXES

    if status and (gather or detach or processes is not None):
        raise ArgumentError("--status starts and writes nothing. Leave out --gather, --detach and --processes.")
    if gather and (detach or processes is not None):
        raise ArgumentError("--gather starts nothing, so it has no use for --processes or --detach. Leave those out.")
    if status:
        result = sweeps.sweep_status(file, out)
        print(result.cells[[*AXES, "status"]].to_string(index=False))
    else:
        result = sweeps.sweep(file, out, slurm=slurm, processes=processes, wait=not detach, run=not gather)
    for cell in result.failures.itertuples():
        print(f"{cell_name(cell)}: {cell.cause}")
        log = result.folder / cell.folder / "log.txt"
        if log.exists():
            print(f"  Log: {log}")
    print(result.progress)
    if not status:
        print(f"Report: {result.folder / 'report.html'}")
        if len(result.failures):
            raise RunError("Some cells failed. The next run tries them again.")
