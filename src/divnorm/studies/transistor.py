"""The study of a variable that sets the sign of the correlation between two others (Fei & Pitkow, Figure 1A and B)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from torch import Tensor

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.spatial import BaseMeasure, Graph
from divnorm.studies.running import Study

_GATE_VALUES = torch.linspace(-1.2, 1.2, 13, dtype=torch.float64)
_GRID = torch.linspace(-2, 2, 161, dtype=torch.float64)  # Beyond this range, the density is under 1e-6 of its peak.
_DRAWN_GATE = 0.8


class Transistor(Study):
    """The study of a density p(x, y, z) with a term xyz, in which z sets the sign of the correlation of x and y.

    It measures that correlation at each z, by quadrature and by sampling.
    """

    def run(self, folder: Path) -> list[Findings]:
        """Measure how the correlation of two variables depends on a third, and return the report's section."""
        graph = Graph("xyz", {("x", "y", "z"): -1}, BaseMeasure(power=4, isotropic=True))
        table = _measure_correlations(graph, self.seed)
        findings = Findings(
            title="The statistical transistor",
            summary="A single term xyz in the log density makes z a gate on the coupling of x and y. The study "
            "follows Fei & Pitkow, section 2.1.",
            method={
                "Density": "The density is p(x, y, z) ∝ exp(xyz − ‖(x, y, z)‖⁴).",
                "Quadrature": f"The grid has {len(_GRID)} × {len(_GRID)} points for each z.",
                "Sampling": f"Samples come from Hamiltonian Monte Carlo, with seed {self.seed}. R-hat is at most "
                f"{table.r_hat.max():.3f}.",
            },
            figures=[_figure(graph, table)],
            tables={"transistor": table},
            claims=list(_claims(table)),
        )
        return [findings]


def _measure_correlations(graph: Graph, seed: int) -> pd.DataFrame:
    """Return the correlation of a graph's variables x and y given each value of z, by quadrature and by sampling.

    By symmetry, x and y have a mean of 0 and the same variance.
    """
    density = torch.stack([_conditional_density(graph, float(z)) for z in _GATE_VALUES])
    exact = (density @ _GRID @ _GRID) / (density.sum(1) @ _GRID**2)
    samples = graph.sample(500, given={"z": _GATE_VALUES}, chains=64, seed=seed)
    x, y, _ = samples.values.unbind(-1)
    by_chain = (x * y).mean(2) / ((x**2 + y**2) / 2).mean((1, 2))[:, None]
    columns = {
        "z": _GATE_VALUES,
        "quadrature": exact,
        "sampled": by_chain.mean(1),
        "standard_error": by_chain.std(1) / by_chain.shape[1] ** 0.5,
        "r_hat": samples.r_hat[:, :2].amax(1),
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})


def _conditional_density(graph: Graph, z: float) -> Tensor:
    """Return a graph's density over a square grid of its variables x and y, for one value of z, with a peak of 1."""
    log_density = graph.log_density(torch.cartesian_prod(_GRID, _GRID, _GRID.new_tensor([z]))).detach()
    return (log_density - log_density.max()).exp().view(len(_GRID), -1)


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    """Yield the claims that z sets the sign of the correlation of x and y, and that sampling and quadrature agree."""
    exact = table.quadrature
    yield Claim("negative", "Where z is low, x and y are opposed.", "Correlation", exact.iloc[0], high=-0.05)
    yield Claim("positive", "Where z is high, x and y agree.", "Correlation", exact.iloc[-1], low=0.05)
    yield Claim("rises", "The correlation rises with z.", "Least step", exact.diff().min(), low=0)
    error = ((table.sampled - exact) / table.standard_error).abs().max()
    yield Claim("sampler", "Sampling agrees with quadrature.", "Worst difference, standard errors", error, high=4)


def _figure(graph: Graph, table: pd.DataFrame) -> CaptionedFigure:
    """Draw the density of x and y at two values of z, its factor graph, and the correlation of x and y against z."""
    figure, (slices, motif, curve) = plots.panels(1, 3, height=3.5, width_ratios=(1, 0.8, 1.2))
    for z, colour in (-_DRAWN_GATE, plots.BLUE), (_DRAWN_GATE, plots.ORANGE):
        slices.contour(_GRID, _GRID, _conditional_density(graph, z), [0.1, 0.4, 0.8], colors=colour)
        slices.text(1.2 * np.sign(z), 1.12, f"z = {z:g}", color=colour, ha="right" if z > 0 else "left")
    slices.set(title="A  Two slices", xlabel="x", ylabel="y", xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect="equal")

    _draw_motif(motif)

    curve.axhline(0, **plots.DOTTED)
    curve.plot(table.z, table.quadrature, color=plots.GREY, label="Quadrature")
    curve.errorbar(table.z, table.sampled, 1.96 * table.standard_error, fmt="o", color=plots.GREEN, label="Sampled")
    curve.set(title="The gate", xlabel="z", ylabel="Correlation of x and y")
    curve.legend()
    caption = (
        f"Panel A shows the density of x and y at z = ±{_DRAWN_GATE}, with contours at 80, 40 and 10% of each peak. In "
        "B, the square is the factor. On the right, bars are 95% intervals from the spread between chains."
    )
    return CaptionedFigure("transistor", "The density and its graph (Figure 1A, B)", caption, figure)


def _draw_motif(axes: Axes) -> None:
    """Draw the factor graph, in which one factor joins x, y and z."""
    circle = {"boxstyle": "circle", "facecolor": "white"}
    for name, (x, y) in {"x": (-0.87, -0.5), "y": (0.87, -0.5), "z": (0, 1)}.items():
        axes.plot([0, x], [0, y], color="black", linewidth=1)
        axes.text(x, y, name, ha="center", va="center", size="x-large", bbox=circle)
    axes.plot(0, 0, "s", color="black", markersize=13)
    axes.text(0.18, 0.12, "exp(xyz)")
    axes.set(title="B  The motif", xlim=(-1.2, 1.2), ylim=(-1.3, 1.7), aspect="equal")
    axes.axis("off")
