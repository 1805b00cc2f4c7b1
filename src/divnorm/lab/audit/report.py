"""Audit a saved network and write the report, for the command `divnorm audit`."""

from contextlib import nullcontext
from pathlib import Path

from torch import nn

from divnorm.devices import default_device
from divnorm.errors import ArgumentError
from divnorm.lab.audit.findings import Audit
from divnorm.lab.audit.procedure import audit
from divnorm.lab.behaviour import answers
from divnorm.report.folder import run_folder
from divnorm.report.page import CaptionedFigure, Findings, write_report
from divnorm.report.plots import style
from divnorm.stimuli import TASKS, Task, batches, load_dataset
from divnorm.store.files import digest
from divnorm.store.models import SHIPPED, load
from divnorm.temporal import Temporal, evaluating

_CAPTION = (
    "Each layer's mean response to images from the task, less that to the blank. Middle: the layer's input is held "
    "steady, so what changes is its own doing. Right: the held image again, after blank frames."
)


def audit_file(
    model: str,
    *,
    task: str | None = None,
    dataset: str | None = None,
    data: Path | None = None,
    layers: list[str] | None = None,
    baseline: str | None = None,
    sequences: int = 1000,
    seed: int = 0,
    out: Path | None = None,
) -> Audit:
    """Audit a saved or shipped network on a data set's test images, and write a report if `out` names a folder.

    The network's notes supply the task, data set and baseline that are not given. It runs on a GPU if there is one.
    """
    network = load(model).to(default_device())
    notes = getattr(network, "notes", {})
    if baseline is None:
        baseline = _find_baseline(model, notes.get("baseline", ""))
    baseline_network = None if baseline is None else load(baseline).to(default_device())
    task = task or notes.get("task")
    dataset = dataset or notes.get("dataset")
    if task not in TASKS:
        problem = f"There is no task called {task!r}" if task else f"{model} does not note its task"
        raise ArgumentError(f"{problem}. Give `task` one of {', '.join(TASKS)}.")
    if dataset is None:
        raise ArgumentError(f"{model} does not note its data set. Give `dataset` cifar10, fashion-mnist or digits.")
    if sequences < 2 or seed < 0:
        raise ArgumentError("`sequences` must be at least 2, and `seed` at least 0.")
    test_task = TASKS[task](load_dataset(dataset, data).test)
    networks = {model: network}
    if baseline and baseline_network is not None:
        networks[baseline] = baseline_network
    for name in networks:
        _check_takes_task(name, networks[name], test_task, f"the task {task} on {dataset}")

    configuration = {
        "audit": [digest(module.state_dict()) for module in networks.values()],
        "task": repr(test_task),
        "layers": layers,
        "sequences": sequences,
        "seed": seed,
    }
    method = {"Task": f"{task}, on the test images of {dataset}, seed {seed}"}
    if "epoch_size" in notes:
        method["Budget"] = f"{notes['epochs']} × {notes['epoch_size']:,} sequences"
    if baseline:
        method["Without adaptation"] = Path(baseline).name
    with run_folder(out, configuration) if out else nullcontext():
        try:
            result = audit(network, test_task, layers, baseline=baseline_network, sequences=sequences, seed=seed)
        except ValueError as error:  # The command then prints it without a traceback.
            raise ArgumentError(str(error)) from error
        if out:
            _write_report(out, f"Audit of {Path(model).name}", result, method)
    return result


def _find_baseline(model: str, noted: str) -> str | None:
    """Return the baseline network that a model's notes name, if it is shipped too or lies beside the model's file."""
    name = Path(noted).name  # A note may not point outside the model's folder.
    if model in SHIPPED and name in SHIPPED:
        return name
    beside = Path(model).expanduser().with_name(f"{name}.safetensors")
    return str(beside) if name and beside.is_file() else None


def _check_takes_task(name: str, network: nn.Module, task: Task, description: str) -> None:
    """Refuse a network that cannot answer one of the task's sequences."""
    if not isinstance(network, Temporal):
        raise ArgumentError(
            f"{name} is a {type(network).__name__}, which does not take sequences. Audit a dn.Sequential."
        )
    batch = next(batches(task, 1))
    try:
        with evaluating(network):
            answers(network, batch)
    except (RuntimeError, ValueError) as error:
        raise ArgumentError(
            f"{name} cannot take frames of shape {list(batch.frames.shape[2:])}, as in {description} ({error}). "
            "Give the `task` and `dataset` that it was made for."
        ) from error


def _write_report(folder: Path, title: str, result: Audit, method: dict[str, str]) -> None:
    """Write an audit's findings, figure and table to a report's folder."""
    findings = Findings(
        title=title,
        summary=result.summary,
        method=method,
        remarks={"Findings": [str(finding) for finding in result.values()]},
        figures=[CaptionedFigure("audit", "The probes", _CAPTION, result.plot())],
        tables={"audit": result.table},
    )
    with style():
        write_report(folder, title, [findings])
