"""The command that runs a sweep."""

from pathlib import Path

from divnorm.cli.app import Flag, app
from divnorm.errors import RunError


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

    Args:
        file: The grid, in TOML. For example: study = "novel-object", mechanism = ["none", "additive"] and
            seed = [0, 1, 2], each on its own line.
        out: The sweep's folder. By default runs/NAME for the file NAME.toml.
        processes: How many cells run here at once. By default one for each GPU, or else for each core.
        slurm: Submit the cells to SLURM, in place of running them here.
        detach: With --slurm, return once the jobs are submitted.
        gather: Start nothing, and write the report from the cells that are finished.
        status: Only check the file, and list the cells and their states.
    """
    from divnorm import sweeps
    from divnorm.sweeps.grid import cell_name

    if status and (gather or detach or processes is not None):
        raise RunError("--status starts and writes nothing. Leave out --gather, --detach and --processes.")
    if status:
        found = sweeps.sweep_status(file, out)
        print(found.cells[["study", "mechanism", "layers", "seed", "status"]].to_string(index=False))
    else:
        found = sweeps.sweep(file, out, slurm=slurm, processes=processes, wait=not detach, run=not gather)
    for cell in found.failures.itertuples():
        print(f"{cell_name(cell)}: {cell.cause}")
        if (log := found.folder / cell.folder / "log.txt").exists():
            print(f"  Log: {log}")
    print(found.progress)
    if not status:
        print(f"Report: {found.folder / 'report.html'}")
        if len(found.failures):
            raise RunError("Some cells failed. The next run tries them again.")
