"""A sweep's report: what ran, what failed, and then each study over seeds."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import pandas as pd

from divnorm.report.page import CaptionedFigure, Findings, write_report
from divnorm.report.plots import style
from divnorm.sweeps import figures
from divnorm.sweeps.designs import DESIGNS, TASK
from divnorm.sweeps.grid import Cell, model_name
from divnorm.sweeps.mechanisms import NONE
from divnorm.sweeps.tables import ACCURACY, GAIN, LAYER, Sweep

_BASELINE = model_name(NONE, NONE)
_PLATES = ("accuracy", "conditions", "parameters", "training")
_MOST_LISTED = 12  # in words


def write_sweep_report(found: Sweep, cells: Sequence[Cell], title: str) -> None:
    with style():
        firsts = {cell.study: cell for cell in cells}
        studies = [_study(found, firsts[study]) for study in found.results.study.unique()]
        write_report(found.folder, title, [_overview(found, cells), *studies])
    drawn = {plate.name for study in studies for plate in study.plates}
    for study, plate, suffix in product(DESIGNS, _PLATES, ("png", "pdf")):
        if f"{study}-{plate}" not in drawn:  # an earlier grid may have had it
            (found.folder / "figures" / f"{study}-{plate}.{suffix}").unlink(missing_ok=True)


def _overview(found: Sweep, cells: Sequence[Cell]) -> Findings:
    variants = {cell.mechanism: dict(cell.job.identity["training"]["mechanism"]) for cell in cells}
    described = [
        f"{name} is {own.pop('type')}" + "".join(f", {key} = {value}" for key, value in own.items())
        for name, own in variants.items()
        if name != own["type"]
    ]
    failures = [_failed(cause, own) for cause, own in found.failures.groupby("cause", sort=False)]
    rest = ["The others are in tables/cells.csv."] * (len(failures) > _MOST_LISTED)
    caution = (
        "Means leave these out, which flatters a model that fails when it trains badly. Each has a log.txt in the "
        "folder that tables/cells.csv gives."
    )
    return Findings(
        title="The grid",
        summary=f"{found.progress}. Each cell trains one network, and scores it on held-out images.",
        method={
            "Seeds": _listed(found.cells.seed.unique()),
            "Intervals": "Student's 95% for the mean over seeds. One seed has none. Nothing corrects for the number "
            "of comparisons, or covers other test images.",
            "Gain": "Accuracy less that of the network without adaptation that had the same seed, and so the same "
            "initial weights, batches and test sequences.",
            "Layers": "The convolutions after which a mechanism replaces the ReLU, counted from 0",
            **({"Variants": "; ".join(described)} if described else {}),
            **({"Devices": ", ".join(devices)} if len(devices := found.cells.device.dropna().unique()) else {}),
        },
        remarks={"Failed cells": [caution, *failures[:_MOST_LISTED], *rest]} if failures else {},
        tables={"results": found.results, "summary": found.summary, "cells": found.cells, "training": found.training},
    )


def _study(found: Sweep, cell: Cell) -> Findings:
    results, summary, training, cells = (
        own.assign(model=list(map(model_name, own.mechanism, own.layers)))
        for table in (found.results, found.summary, found.training, found.cells)
        for own in [table[table.study == cell.study]]
    )
    task = summary[summary.condition == TASK]
    accuracy, gain = (task[task.measure == measure].set_index("model") for measure in (ACCURACY, GAIN))
    ranked = list(accuracy["mean"].sort_values(ascending=False, kind="stable").index)

    def best(most: int) -> tuple[list[str], str]:
        kept = {*[name for name in ranked if name != _BASELINE][: most - (_BASELINE in ranked)], _BASELINE}
        note = f" Of {len(ranked)} models, the most accurate are drawn." * (len(ranked) > most)
        return [name for name in accuracy.index if name in kept], note

    (few, few_note), (many, many_note) = best(figures.MOST_CURVES), best(figures.MOST_ROWS)
    looks = figures.styles(list(dict.fromkeys([*few, *many])), _BASELINE)
    curves, rows = ({name: looks[name] for name in names} for names in (few, many))
    dots = "Ticks are seeds, the dot is their mean, and the line is its 95% interval."
    plates = [
        CaptionedFigure("accuracy", "Accuracy", dots + many_note, figures.single_conditions(results, summary, rows)),
        CaptionedFigure(
            "conditions",
            "Accuracy by condition",
            f"Means over seeds, with their 95% intervals.{few_note}",
            figures.curves(summary, curves),
        ),
    ]
    if summary.model[summary.condition == LAYER].isin(few).any():
        caption = f"{dots} Where each channel has its own value, a seed's is their mean.{few_note}"
        plates.append(
            CaptionedFigure("parameters", "Learned parameters", caption, figures.parameters(results, summary, curves))
        )
    caption = (
        f"Means over seeds and their range, with dropout on. A curve that still moves needs more epochs.{few_note}"
    )
    plates.append(CaptionedFigure("training", "The course of training", caption, figures.training(training, curves)))

    planned, own = cells.model.value_counts(sort=False), cell.job.identity["training"]
    overview = pd.DataFrame(
        {
            "Model": name,
            "Seeds": f"{accuracy.seeds.get(name, 0)}/{planned[name]}",
            "Accuracy (%)": _interval(accuracy, name, ".1f"),
            **({"Gain (points)": _interval(gain, name, "+.1f")} if len(gain) else {}),
        }
        for name in dict.fromkeys([*ranked, *planned.index])
    )
    return Findings(
        title=cell.study,
        summary="Accuracy on the study's task with held-out images, as the mean over seeds with its 95% interval.",
        method={
            "Data": f"{own['dataset']}, with {cell.job.identity['test_images']:,} test images",
            "Budget": f"{own['epochs']} × {own['epoch_size']:,} sequences, with Adam at {own['learning_rate']:g} "
            f"and batches of {own['batch_size']}",
        },
        overview=overview,
        plates=[plate._replace(name=f"{cell.study}-{plate.name}") for plate in plates],
    )


def _failed(cause: str, cells: pd.DataFrame) -> str:
    models = [
        f"{study}, {model_name(mechanism, layers)}, seed{'s' * (len(own) > 1)} {_listed(own.seed)}"
        for (study, mechanism, layers), own in cells.groupby(["study", "mechanism", "layers"], sort=False)
    ]
    return f"{_listed(models, '; ')}: {cause}"


def _listed(items: Iterable[object], separator: str = ", ") -> str:
    words = list(map(str, items))
    return separator.join(words[:_MOST_LISTED]) + f" and {len(words) - _MOST_LISTED:,} more" * (
        len(words) > _MOST_LISTED
    )


def _interval(table: pd.DataFrame, model: str, form: str) -> str:
    if model not in table.index:
        return "–"
    row: Any = table.loc[model]
    text = f"{row['mean']:{form}}" + ("" if math.isnan(row.low) else f" ({row.low:{form}} to {row.high:{form}})")
    return text.replace("-", "−")
