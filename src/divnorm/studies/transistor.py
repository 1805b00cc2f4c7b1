"""One variable that sets the sign of the correlation between two others (Fei & Pitkow, Figure 1A and B)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from divnorm.report import plots
from divnorm.report.page import CaptionedFigure, Claim, Findings
from divnorm.spatial import BaseMeasure, Graph
from divnorm.studies import Options

GATES = torch.linspace(-1.2, 1.2, 13, dtype=torch.float64)
_AXIS = torch.linspace(-2, 2, 161, dtype=torch.float64)  # beyond it, the density is under 1e-6 of its peak
_DRAWN = 0.8  # the z of the outer slices


@dataclass
class Transistor:
    seed: int

    @property
    def configuration(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def run(self, folder: Path) -> list[Findings]:
        graph = Graph("xyz", {("x", "y", "z"): -1}, BaseMeasure(power=4, isotropic=True))
        table = correlations(graph, self.seed)
        exact, error = table.quadrature, ((table.sampled - table.quadrature) / table.standard_error).abs().max()
        findings = Findings(
            title="The statistical transistor",
            summary="A single term xyz makes z a gate on the coupling of x and y. After Fei & Pitkow, section 2.1.",
            method={
                "Density": "p(x, y, z) ∝ exp(xyz − ‖(x, y, z)‖⁴)",
                "Quadrature": f"{len(_AXIS)} × {len(_AXIS)} points for each z",
                "Sampling": f"Hamiltonian Monte Carlo, R-hat at most {table.r_hat.max():.3f}, seed {self.seed}",
            },
            plates=[
                CaptionedFigure(
                    "transistor",
                    "The density and its graph (Figure 1A, B)",
                    f"A: Contours of x and y at z = ±{_DRAWN}, at 80, 40 and 10% of each peak. B: The square is "
                    "the factor. Right: bars are 95% intervals from the spread between chains.",
                    _figure(graph, table),
                )
            ],
            tables={"transistor": table},
            claims=[
                Claim("negative", "x and y are opposed where z is low.", "Correlation", exact.iloc[0], high=-0.05),
                Claim("positive", "x and y agree where z is high.", "Correlation", exact.iloc[-1], low=0.05),
                Claim("rises", "The correlation rises with z.", "Least step", exact.diff().min(), low=0),
                Claim(
                    "sampler", "Sampling agrees with quadrature.", "Worst difference, standard errors", error, high=4
                ),
            ],
        )
        return [findings]


def prepare(options: Options) -> Transistor:
    return Transistor(options.seed)


def correlations(graph: Graph, seed: int) -> pd.DataFrame:
    """That of x and y at each z. By symmetry, both have mean 0 and the same variance."""
    mass = torch.stack([_slice(graph, float(z)) for z in GATES])
    exact = (mass @ _AXIS @ _AXIS) / (mass.sum(1) @ _AXIS**2)
    samples = graph.sample(500, given={"z": GATES}, chains=64, seed=seed)
    x, y, _ = samples.values.unbind(-1)
    by_chain = (x * y).mean(2) / ((x**2 + y**2) / 2).mean((1, 2))[:, None]
    columns = {
        "z": GATES,
        "quadrature": exact,
        "sampled": by_chain.mean(1),
        "standard_error": by_chain.std(1) / by_chain.shape[1] ** 0.5,
        "r_hat": samples.r_hat[:, :2].amax(1),
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})


def _slice(graph: Graph, z: float) -> Tensor:
    """The density over x and y, with its peak as 1."""
    log_density = graph.log_density(torch.cartesian_prod(_AXIS, _AXIS, _AXIS.new_tensor([z]))).detach()
    return (log_density - log_density.max()).exp().view(len(_AXIS), -1)


def _figure(graph: Graph, table: pd.DataFrame) -> Figure:
    figure, (contours, motif, curve) = plots.panels(1, 3, height=3.5, width_ratios=(1, 0.8, 1.2))
    for z, colour in (-_DRAWN, plots.BLUE), (_DRAWN, plots.ORANGE):
        contours.contour(_AXIS, _AXIS, _slice(graph, z), [0.1, 0.4, 0.8], colors=colour)
        contours.text(1.2 * np.sign(z), 1.12, f"z = {z:g}", color=colour, ha="right" if z > 0 else "left")
    contours.set(title="A  Two slices", xlabel="x", ylabel="y", xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect="equal")

    for name, (x, y) in {"x": (-0.87, -0.5), "y": (0.87, -0.5), "z": (0, 1)}.items():
        motif.plot([0, x], [0, y], color="black", linewidth=1)
        motif.text(
            x, y, name, ha="center", va="center", size="x-large", bbox={"boxstyle": "circle", "facecolor": "white"}
        )
    motif.plot(0, 0, "s", color="black", markersize=13)
    motif.text(0.18, 0.12, "exp(xyz)")
    motif.set(title="B  The motif", xlim=(-1.2, 1.2), ylim=(-1.3, 1.7), aspect="equal")
    motif.axis("off")

    curve.axhline(0, color="black", linestyle=":", linewidth=0.8)
    curve.plot(table.z, table.quadrature, color=plots.GREY, label="Quadrature")
    curve.errorbar(table.z, table.sampled, 1.96 * table.standard_error, fmt="o", color=plots.GREEN, label="Sampled")
    curve.set(title="The gate", xlabel="z", ylabel="Correlation of x and y")
    curve.legend()
    return figure
