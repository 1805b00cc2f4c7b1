"""`dn.sweep`: a grid over study, mechanism, layers and seed, in which each cell trains and scores one network."""

import logging
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from divnorm.errors import ArgumentError, RunError
from divnorm.report.folder import run_folder
from divnorm.report.progress import progress_bar
from divnorm.store.launcher import is_one_of_several
from divnorm.sweeps.cells import Cell, cell_name, plan_cells
from divnorm.sweeps.config import MAX_PROCESSES, SweepConfig, load_config
from divnorm.sweeps.jobs import FORMAT, CellFolder, Outcome
from divnorm.sweeps.local import run_locally
from divnorm.sweeps.report import write_sweep_report
from divnorm.sweeps.results import SweepResult, gather_results
from divnorm.sweeps.slurm import check_cluster, live_states, run_on_slurm

__all__ = ["SweepResult", "sweep", "sweep_status"]

SweepGrid = str | PathLike[str] | Mapping[str, Any]
"""A grid is the path of a TOML file, or a dict with the same keys."""


def sweep(
    grid: SweepGrid,
    out: str | PathLike[str] | None = None,
    *,
    slurm: bool = False,
    processes: int | None = None,
    wait: bool = True,
    run: bool = True,
) -> SweepResult:
    """Train and score a network for each study, mechanism, set of layers and seed, and write tables and a report.

    Each such combination is a cell. The same call resumes a sweep: it skips the finished cells, and tries the failed
    ones again. A cell that fails stops no other, and is listed in the result's `failures`.

    Parameters
    ----------
    grid : str, path or dict
        A TOML file, or a dict with the same keys. Each of `study`, `mechanism`, `layers` and `seed` is one value or a
        list. A mechanism is a built-in name, the name of a variant under `mechanisms`, or in a dict your own
        `Mechanism` subclass or instance. A variant has a `type`, fixed arguments, and optionally a `grid` of
        arguments to try. The guide to sweeps lists all keys.
    out : str or path, optional
        The sweep's folder. By default it is `runs/NAME` for the file `NAME.toml`, and `runs/sweep` for a dict.
    slurm : bool
        Whether to submit the cells to SLURM, instead of running them on this machine.
    processes : int, optional
        How many cells run on this machine at once. By default there is one for each GPU, or else for each core.
    wait : bool
        Whether to wait for SLURM's jobs. False returns as soon as they are submitted.
    run : bool
        Whether to start any cells. False only reports on those that are finished.

    Returns
    -------
    SweepResult
        The state of each cell, and the scores of those that are finished, by seed and over seeds.

    Raises
    ------
    ValueError
        If a dict has an unknown key or a bad value, or the arguments contradict each other.
    divnorm.errors.RunError
        If the file cannot be used, or the folder belongs to another run.

    Examples
    --------
    This lists the cells of a grid. Without `run=False` it would also train them.

    >>> import divnorm as dn
    >>> variant = {"type": "additive", "learn": False, "grid": {"beta": [0.5, 2.0]}}
    >>> grid = {"study": "noise-suppression", "dataset": "digits", "seed": 0, "mechanisms": {"fixed": variant}}
    >>> result = dn.sweep(grid | {"mechanism": ["none", "fixed"]}, "runs/strength", run=False)
    >>> result.cells[["mechanism", "layers", "status", "param_beta"]]
              mechanism layers   status  param_beta
    0              none   none  waiting         NaN
    1  fixed (beta=0.5)      0  waiting         0.5
    2  fixed (beta=2.0)      0  waiting         2.0
    """
    _check_arguments(slurm, processes, wait, run)
    config = load_config(grid)
    folder = _sweep_folder(grid, out)
    if slurm and run:
        check_cluster(folder)
    cells = plan_cells(config, folder, download=run)
    with run_folder(folder, {"sweep": FORMAT}):
        causes = _run_unfinished(cells, config, folder, slurm, processes, wait) if run else {}
        result = gather_results(folder, cells, causes, live_states(folder / "slurm"))
        write_sweep_report(result, cells, "Sweep" if isinstance(grid, Mapping) else f"Sweep: {Path(grid).stem}")
    return result


def sweep_status(grid: SweepGrid, out: str | PathLike[str] | None = None) -> SweepResult:
    """Return a sweep's results so far. This changes and downloads nothing, so it is safe while the sweep runs."""
    folder = _sweep_folder(grid, out)
    cells = plan_cells(load_config(grid), folder, download=False)
    return gather_results(folder, cells, {}, live_states(folder / "slurm"))


def _check_arguments(slurm: bool, processes: int | None, wait: bool, run: bool) -> None:
    """Refuse arguments of `sweep` that are out of range or would have no effect."""
    if is_one_of_several():
        raise RunError("A sweep starts its own processes. Run it without torchrun.")
    if not run and (processes is not None or not wait):
        raise ArgumentError("`run=False` starts nothing, so it has no use for `processes` or `wait`. Leave those out.")
    if not (wait or slurm):
        raise ArgumentError(
            "Only SLURM's jobs can go on without this process. Add `slurm=True`, or wait for the cells."
        )
    if processes is None:
        return
    if slurm:
        raise ArgumentError("`processes` is for this machine. On SLURM, set array_parallelism under [slurm].")
    if not (isinstance(processes, Integral) and 1 <= processes <= MAX_PROCESSES):
        raise ArgumentError(f"`processes` must be a whole number from 1 to {MAX_PROCESSES:,}, not {processes!r}.")


def _sweep_folder(grid: SweepGrid, out: str | PathLike[str] | None) -> Path:
    if out is None:
        out = Path("runs", "sweep" if isinstance(grid, Mapping) else Path(grid).stem)
    return Path(out).expanduser().absolute()


def _run_unfinished(
    cells: Sequence[Cell], config: SweepConfig, folder: Path, slurm: bool, processes: int | None, wait: bool
) -> dict[CellFolder, str]:
    """Run or submit the cells that have no result, and return the cause of each failure."""
    by_folder = {cell.job.folder: cell for cell in cells}  # Two names may mean one mechanism, and so one folder.
    jobs = [cell.job for cell in by_folder.values() if cell.job.result() is None]
    if not jobs:
        return {}
    slurm_settings = config.slurm.model_dump(exclude_none=True)
    if slurm:
        outcomes = run_on_slurm(jobs, folder / "slurm", slurm_settings, wait=wait)
    elif live_states(folder / "slurm"):
        raise RunError(f"SLURM still has jobs for {folder}. Add `slurm=True` to wait for them, or cancel them.")
    else:
        if slurm_settings:
            logging.getLogger("divnorm").warning("The cells run on this machine, so the table [slurm] is not used.")
        outcomes = run_locally(jobs, processes or config.local.processes, config.local.threads)
    return _show_outcomes(outcomes, by_folder, len(jobs), shown=wait)


def _show_outcomes(
    outcomes: Generator[Outcome, None, None], cells: Mapping[CellFolder, Cell], unfinished: int, shown: bool
) -> dict[CellFolder, str]:
    """Print a line as each of a sweep's jobs ends, above a progress bar, and return each failure's cause by folder."""
    causes = {}
    with closing(outcomes), progress_bar(shown=shown) as bar:
        task = bar.add_task("Cells", total=len(cells), completed=len(cells) - unfinished, note="")
        for job, cause in outcomes:
            if cause:
                causes[job.folder] = cause
            bar.console.out(f"{cell_name(cells[job.folder])}: {'failed' if cause else 'finished'}", highlight=False)
            bar.update(task, advance=1, note=f"{len(causes)} failed" if causes else "")
    return causes
