"""A sweep's report, which shows each study's results over seeds, and says what ran and what failed."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import pandas as pd

from divnorm.report.page import CaptionedFigure, Findings, write_report
from divnorm.report.plots import style
from divnorm.studies.recipes import RECIPES, TRAINING_TASK
from divnorm.sweeps import figures
from divnorm.sweeps.cells import Cell, model_name
from divnorm.sweeps.results import SweepResult

_FIGURE_NAMES = ("accuracy", "conditions", "parameters", "training")
_MAX_LISTED = 12  # A list in a sentence has at most this many items.
_SEEDS_CAPTION = "Ticks are seeds, the dot is their mean, and the line is its 95% interval."


def write_sweep_report(result: SweepResult, cells: Sequence[Cell], title: str) -> None:
    """Write a sweep's tables, figures and `report.html`, and remove the figures that only an earlier grid had."""
    identities = {cell.study: cell.job.identity for cell in cells}
    with style():
        studies = [_study_section(result, study, identities[study]) for study in result.results.study.unique()]
        grid = _grid_section(result, cells)
        # Failures come first, since they change what the means stand for.
        write_report(result.folder, title, [grid, *studies] if len(result.failures) else [*studies, grid])
    drawn = {figure.name for section in studies for figure in section.figures}
    for study, name, suffix in product(RECIPES, _FIGURE_NAMES, ("png", "pdf")):
        if f"{study}-{name}" not in drawn:
            (result.folder / "figures" / f"{study}-{name}.{suffix}").unlink(missing_ok=True)


def _grid_section(result: SweepResult, cells: Sequence[Cell]) -> Findings:
    """Return the section that describes the grid, lists its failures and holds its tables."""
    method = {
        "Random seeds": _join_some(result.cells.seed.unique()),
        "Intervals": "They are Student's 95% intervals for the mean over seeds, so a single seed has none. They are "
        "not corrected for the number of comparisons, and leave out the error from the choice of test images.",
        "Gain": "It is a network's accuracy minus that of the network without adaptation. The two have the same "
        "seed, and so the same initial weights, batches and test sequences.",
        "Layers": "Convolutions are counted from 0, and a mechanism “after conv 0” replaces the ReLU of the first.",
        "Variants": _describe_variants(cells),
        "Devices": ", ".join(result.cells.device.dropna().unique()),
    }
    return Findings(
        title="The grid",
        summary=f"{result.progress}. Each cell trains one network, and scores it on held-out images.",
        method={label: text for label, text in method.items() if text},
        remarks={"Failed cells": _describe_failures(result.failures)} if len(result.failures) else {},
        tables={name: getattr(result, name) for name in ("results", "summary", "cells", "training")},
    )


def _describe_variants(cells: Sequence[Cell]) -> str:
    """Return in words the type and the arguments of each mechanism that is not a plain built-in one."""
    sentences = []
    for name, description in {cell.mechanism: cell.swept.description for cell in cells}.items():
        if description != {"type": name}:
            arguments = "".join(f", {key} = {value}" for key, value in description.items() if key != "type")
            sentences.append(f"{name} is {description['type']}{arguments}")
    return "; ".join(sentences)


def _describe_failures(failures: pd.DataFrame) -> list[str]:
    """Return paragraphs for a sweep's report: a warning that its means leave out failed cells, and then their causes.

    Each cause has one paragraph, which names the cells that had it.
    """
    paragraphs = []
    for cause, cells in failures.groupby("cause", sort=False):
        models = []
        for (study, mechanism, layers), rows in cells.groupby(["study", "mechanism", "layers"], sort=False):
            noun = "seeds" if len(rows) > 1 else "seed"
            models.append(f"{study}, {model_name(mechanism, layers)}, {noun} {_join_some(rows.seed)}")
        paragraphs.append(f"{_join_some(models, '; ')}: {cause}")
    if len(paragraphs) > _MAX_LISTED:
        paragraphs[_MAX_LISTED:] = ["The others are in tables/cells.csv."]
    caution = (
        "Means leave these out, which flatters a model that fails when it trains badly. Each has a log.txt in the "
        "folder that tables/cells.csv gives."
    )
    return [caution, *paragraphs]


def _study_section(result: SweepResult, study: str, identity: dict[str, Any]) -> Findings:
    """Return the section of a sweep's report on one study, with a ranking of its models and their figures.

    The data set and the training budget are read from `identity`, the settings of any one of the study's jobs.
    """
    results, summary, training, cells = (
        figures.with_model_names(table[table.study == study])
        for table in (result.results, result.summary, result.training, result.cells)
    )
    task = summary[summary.condition == TRAINING_TASK].set_index("model")
    accuracy = task[task.measure == "accuracy"]
    budget = identity["training"]
    return Findings(
        title=study,
        summary=_name_best_model(accuracy),
        method={
            "Data": f"{budget['dataset']}, with {identity['test_images']:,} test images",
            "Budget": f"{budget['epochs']} × {budget['epoch_size']:,} sequences, with Adam at "
            f"{budget['learning_rate']:g} and batches of {budget['batch_size']}",
        },
        overview=_ranking(accuracy, task[task.measure == "gain"], cells.model.value_counts(sort=False)),
        figures=[
            figure._replace(name=f"{study}-{figure.name}")
            for figure in _study_figures(results, summary, training, accuracy["mean"])
        ],
    )


def _name_best_model(accuracy: pd.DataFrame) -> str:
    """Return a sentence that names a study's most accurate model, and one that says how sure its score is."""
    best = str(accuracy["mean"].idxmax())
    seeds = accuracy.seeds[best]
    basis = f"That is the mean of {seeds} seeds, with its 95% interval."
    if seeds == 1:
        basis = "That is from one seed, so it has no interval."
    score = _format_interval(accuracy, best, ".1f")
    return f"The highest accuracy on held-out images, in percent, is {score} for “{best}”. {basis}"


def _ranking(accuracy: pd.DataFrame, gain: pd.DataFrame, planned_seeds: pd.Series) -> pd.DataFrame:
    """Return a table of the models with the most accurate first, and those without any result last."""
    ranked = accuracy["mean"].sort_values(ascending=False, kind="stable").index
    models = list(dict.fromkeys([*ranked, *planned_seeds.index]))
    columns = {
        "Model": models,
        "Seeds": [f"{accuracy.seeds.get(model, 0)}/{planned_seeds[model]}" for model in models],
        "Accuracy (%)": [_format_interval(accuracy, model, ".1f") for model in models],
    }
    if len(gain):
        columns["Gain (points)"] = [_format_interval(gain, model, "+.1f") for model in models]
    return pd.DataFrame(columns)


def _study_figures(
    results: pd.DataFrame, summary: pd.DataFrame, training: pd.DataFrame, accuracy: pd.Series
) -> list[CaptionedFigure]:
    """Return one study's figures. They draw only the most accurate models, each in the same style throughout."""
    curve_models = figures.most_accurate(accuracy, figures.MAX_CURVES)
    row_models = figures.most_accurate(accuracy, figures.MAX_ROWS)
    styles = figures.model_styles(list(dict.fromkeys([*curve_models, *row_models])))
    curves = {model: styles[model] for model in curve_models}
    rows = {model: styles[model] for model in row_models}

    def caption(text: str, drawn: figures.ModelStyles) -> str:
        return (
            text if len(drawn) == len(accuracy) else f"{text} Of {len(accuracy)} models, the most accurate are drawn."
        )

    drawn = [
        CaptionedFigure(
            "accuracy", "Accuracy", caption(_SEEDS_CAPTION, rows), figures.plot_accuracies(results, summary, rows)
        ),
        CaptionedFigure(
            "conditions",
            "Accuracy by condition",
            caption("Means over seeds, with their 95% intervals.", curves),
            figures.plot_conditions(summary, curves),
        ),
    ]
    if summary.model[summary.condition == "layer"].isin(curves).any():
        text = caption(f"{_SEEDS_CAPTION} Values are averaged over a layer's channels.", curves)
        figure = figures.plot_parameters(results, summary, curves)
        drawn.append(CaptionedFigure("parameters", "Learned parameters", text, figure))
    text = caption(
        "Means over seeds and their range, with dropout on. A curve that still moves needs more epochs.", curves
    )
    drawn.append(CaptionedFigure("training", "The course of training", text, figures.plot_training(training, curves)))
    return drawn


def _join_some(items: Iterable[object], separator: str = ", ") -> str:
    """Return the first few items as text, followed by the number of any others."""
    words = list(map(str, items))
    text = separator.join(words[:_MAX_LISTED])
    return f"{text} and {len(words) - _MAX_LISTED:,} more" if len(words) > _MAX_LISTED else text


def _format_interval(summary: pd.DataFrame, model: str, number_format: str) -> str:
    """Return a model's mean followed by its interval if it has one, or a dash if the model has no result."""
    if model not in summary.index:
        return "–"
    row: Any = summary.loc[model]
    text = f"{row['mean']:{number_format}}"
    if not math.isnan(row.low):
        text += f" ({row.low:{number_format}} to {row.high:{number_format}})"
    return text.replace("-", "−")
