"""`divnorm audit`: from a saved network to its findings, and their report."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from divnorm import lab
from divnorm.devices import default_device
from divnorm.errors import RunError
from divnorm.lab.audit import audit
from divnorm.report.folder import run_folder
from divnorm.report.page import CaptionedFigure, Findings, write_report
from divnorm.report.plots import style
from divnorm.stimuli import TASKS, Task, batches, load_dataset
from divnorm.store.files import digest
from divnorm.store.models import SHIPPED, load
from divnorm.temporal import Temporal

CAPTION = (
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
) -> lab.Audit:
    """Audit a saved or shipped network on the test images. Its notes give the task, data set and baseline.

    It runs on a GPU if there is one.
    """
    network = load(model).to(default_device())
    notes = getattr(network, "notes", {})
    if baseline is None and (twin := Path(notes.get("baseline", "")).name):
        beside = Path(model).expanduser().with_name(f"{twin}.safetensors")
        baseline = twin if model in SHIPPED and twin in SHIPPED else str(beside) if beside.is_file() else None
    other = None if baseline is None else load(baseline).to(default_device())
    task, dataset = task or notes.get("task"), dataset or notes.get("dataset")
    if task not in TASKS:
        problem = f"There is no task called {task!r}" if task else f"{model} does not note its task"
        raise RunError(f"{problem}. Give --task one of {', '.join(TASKS)}.")
    if dataset is None:
        raise RunError(f"{model} does not note its data set. Give --dataset cifar10, fashion-mnist or digits.")
    if sequences < 2 or seed < 0:
        raise RunError("--sequences must be at least 2, and --seed at least 0.")
    chosen = TASKS[task](load_dataset(dataset, data).test)
    networks = {name: own for name, own in ((model, network), (baseline, other)) if own}
    for name, own in networks.items():
        _check_fit(name, own, chosen, f"the task {task} on {dataset}")

    configuration: dict[str, Any] = {
        "audit": [digest(own.state_dict()) for own in networks.values()],
        "task": repr(chosen),
        "layers": layers,
        "sequences": sequences,
        "seed": seed,
    }
    with run_folder(out, configuration) if out else nullcontext():
        try:
            found = audit(network, chosen, layers, baseline=other, sequences=sequences, seed=seed)
        except ValueError as error:
            raise RunError(str(error)) from error
        if out:
            report = Findings(
                title=f"Audit of {Path(model).name}",
                summary=found.summary,
                method={
                    "Task": f"{task}, on the test images of {dataset}, seed {seed}",
                    **(
                        {"Budget": f"{notes['epochs']} × {notes['epoch_size']:,} sequences"}
                        if "epoch_size" in notes
                        else {}
                    ),
                    **({"Without adaptation": Path(baseline).name} if baseline else {}),
                },
                remarks={"Findings": [str(finding) for finding in found.values()]},
                plates=[CaptionedFigure("audit", "The probes", CAPTION, found.plot())],
                tables={"audit": found.table},
            )
            with style():
                write_report(out, report.title, [report])
    return found


def _check_fit(name: str | None, network: nn.Module, task: Task, description: str) -> None:
    if not isinstance(network, Temporal):
        raise RunError(f"{name} is a {type(network).__name__}, which does not take sequences. Audit a dn.Sequential.")
    batch = next(batches(task, 1))
    try:
        with lab.evaluating(network):
            lab.answers(network, batch)
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"{name} cannot take frames of shape {list(batch.frames.shape[2:])}, as in {description} ({error}). "
            "Give the --task and --dataset that it was made for."
        ) from error
