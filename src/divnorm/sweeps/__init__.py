"""A grid over study, mechanism, layers and seed, in which each cell trains and scores one network."""

import logging
import shutil
from collections.abc import Generator, Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from divnorm.errors import RunError
from divnorm.report.folder import run_folder
from divnorm.report.progress import progress_bar
from divnorm.store.launcher import is_one_of_several
from divnorm.sweeps import fields
from divnorm.sweeps import slurm as cluster
from divnorm.sweeps.cell import train_and_score
from divnorm.sweeps.cell_folders import FORMAT, CellFolder, Outcome
from divnorm.sweeps.grid import cell_name, cells_of
from divnorm.sweeps.local import run_locally
from divnorm.sweeps.report import write_sweep_report
from divnorm.sweeps.settings import checked, read_settings
from divnorm.sweeps.tables import Sweep, gather

Grid = str | PathLike[str] | Mapping[str, Any]


def sweep(
    grid: Grid,
    out: str | PathLike[str] | None = None,
    *,
    slurm: bool = False,
    processes: int | None = None,
    wait: bool = True,
    run: bool = True,
) -> Sweep:
    """Run the cells of a grid that are not finished, and write the tables and the report.

    A cell that fails is listed in the result's `failures`, and is tried again by the next call.

    Args:
        grid: A TOML file, or a dict with its keys.
        out: The sweep's folder. By default runs/NAME for the file NAME.toml, and runs/sweep for a dict.
        slurm: Submit the cells to SLURM, in place of running them here.
        processes: How many cells run here at once. By default one for each GPU, or else for each core.
        wait: False returns once SLURM has the jobs.
        run: False starts nothing, and reports on the cells that are finished.
    """
    if is_one_of_several():
        raise RunError("A sweep starts its own processes. Run it without torchrun.")
    if slurm and processes is not None:
        raise RunError("--processes is for this machine. On SLURM, set array_parallelism under [slurm].")
    if not run and (processes is not None or not wait):
        raise RunError("--gather starts nothing, so it has no use for --processes or --detach. Leave those out.")
    if not (wait or slurm):
        raise RunError("Only SLURM can go on after this command has ended. Add --slurm, or wait.")
    processes = None if processes is None else fields.whole(1, 1024)(processes, "--processes")
    settings, folder, name = _opened(grid, out)
    if slurm and run:
        cluster.check_cluster(folder)
    cells, causes = cells_of(settings, folder, download=run), {}
    with run_folder(folder, {"sweep": FORMAT}):
        jobs = {cell.job.folder: cell.job for cell in cells}.values()  # two names may mean one mechanism
        names = {cell.job.folder: cell_name(cell) for cell in cells}
        if run and (pending := [job for job in jobs if job.result() is None]):
            if slurm:
                outcomes = cluster.run_on_slurm(
                    train_and_score, pending, folder / "slurm", settings["slurm"], wait=wait
                )
            elif _live(folder):
                raise RunError(f"SLURM still has jobs for {folder}. Add --slurm to wait for them, or cancel them.")
            else:
                if settings["slurm"]:
                    logging.getLogger("divnorm").warning("The cells run on this machine. For SLURM, add --slurm.")
                local = settings["local"]
                outcomes = run_locally(__name__, pending, processes or local.get("processes"), local.get("threads", 1))
            causes = _follow(outcomes, names, len(pending), shown=wait)
        found = gather(folder, cells, causes, _live(folder))
        write_sweep_report(found, cells, "Sweep" if isinstance(grid, Mapping) else f"Sweep: {name}")
    return found


def sweep_status(grid: Grid, out: str | PathLike[str] | None = None) -> Sweep:
    """What `sweep` has found so far. It changes and downloads nothing, so it can be asked while a sweep runs."""
    settings, folder, _ = _opened(grid, out)
    return gather(folder, cells_of(settings, folder, download=False), {}, _live(folder))


def _opened(grid: Grid, out: str | PathLike[str] | None) -> tuple[dict[str, Any], Path, str]:
    if isinstance(grid, Mapping):
        settings, name = checked(grid, Path()), "sweep"
    else:
        settings, name = read_settings(Path(grid).expanduser()), Path(grid).stem
    return settings, Path(Path("runs", name) if out is None else out).expanduser().absolute(), name


def _live(folder: Path) -> dict[str, str]:
    """The states of the cells in SLURM's queue."""
    if not ((folder / "slurm").is_dir() and shutil.which("squeue")):
        return {}
    try:
        return {name: job.state.lower() for name, job in cluster.queue(folder / "slurm").items() if job.is_live}
    except RunError as error:  # the finished cells can still be reported
        logging.getLogger("divnorm").warning("%s", error)
        return {}


def _follow(
    outcomes: Generator[Outcome, None, None], names: Mapping[CellFolder, str], pending: int, shown: bool
) -> dict[CellFolder, str]:
    """Show each cell as it ends, and return the causes of those that fail."""
    causes = {}
    with closing(outcomes), progress_bar(shown=shown) as bar:
        line = bar.add_task("Cells", total=len(names), completed=len(names) - pending, note="")
        for job, cause in outcomes:
            if cause:
                causes[job.folder] = cause
            bar.console.out(f"{names[job.folder]}: {'failed' if cause else 'finished'}", highlight=False)
            bar.update(line, advance=1, note=f"{len(causes)} failed" if causes else "")
    return causes
