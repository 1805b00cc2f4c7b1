"""The study's experiments, each giving a tidy table."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from divnorm import lab
from divnorm.lab.protocols.gratings import CENTRE, size_displays, surround_displays
from divnorm.report.progress import progress_bar
from divnorm.spatial import ThirdOrder
from divnorm.spatial.filters import ORIENTATIONS
from divnorm.studies.surround.fits import MAIN, Models

HIGH, LOW = 1.0, 0.1


def tuning(models: Models, seed: int) -> dict[str, pd.DataFrame]:
    """The four protocols on the vertical cell of every model, and their indices."""
    curves: dict[str, list[pd.DataFrame]] = {}
    indices = []
    with progress_bar() as bar:
        line = bar.add_task("Showing gratings", total=len(models), note="")
        for (name, fit_seed), model in models.items():
            cell = partial(model.respond, seed=seed)
            size, surround = lab.size_tuning(cell, contrasts=(HIGH, LOW)), lab.surround_orientation(cell)
            contrast = lab.contrast_response(cell)
            measured = {
                "size": size.to_dataframe(),
                "surround": surround.to_dataframe().assign(centre_alone=surround.centre_alone),
                "contrast": contrast.drop_vars("diameter").to_dataframe(),
            }
            if name in MAIN:
                measured["masking"] = lab.cross_orientation(cell).to_dataframe()
            for protocol, table in measured.items():
                curves.setdefault(protocol, []).append(pd.concat({(name, fit_seed): table}, names=["model", "seed"]))
            indices.append({"model": name, "seed": fit_seed, **_indices(size, surround, contrast)})
            bar.advance(line)
    return {
        "indices": pd.DataFrame(indices),
        **{name: pd.concat(parts).reset_index() for name, parts in curves.items()},
    }


def _indices(size: xr.DataArray, surround: xr.DataArray, contrast: xr.DataArray) -> dict[str, float]:
    field = lab.summation_field(size)
    return {
        "suppression_index": lab.suppression_index(size).sel(contrast=HIGH).item(),
        "field_high": field.sel(contrast=HIGH).item(),
        "field_low": field.sel(contrast=LOW).item(),
        "deepest_orientation": surround.idxmin().item(),
        "parallel_over_orthogonal": (surround.sel(orientation=0) / surround.sel(orientation=90)).item(),
        "c50": lab.c50(contrast).item(),
    }


def centre_sizes(model: ThirdOrder, seed: int) -> pd.DataFrame:
    """Parallel over orthogonal for a cardinal and an oblique cell, by the diameter of the centre."""
    rows, cell = [], partial(model.respond, seed=seed)
    for unit, orientation in enumerate(model.orientations[:2]):
        for diameter in range(6, 15):
            centre = replace(CENTRE, orientation=orientation, diameter=diameter)
            parallel, orthogonal = lab.surround_orientation(cell, centre, orientations=(0, 90), unit=unit).values
            rows.append((orientation, diameter, parallel / orthogonal))
    return pd.DataFrame(rows, columns=["cell", "diameter", "parallel_over_orthogonal"])


def likelihood(models: Models, held_out: Mapping[str, Tensor], seed: int) -> pd.DataFrame:
    """Nats a patch, on the same noisy patches for all. Errors are standard errors over images."""
    rows, filters = [], next(iter(models.values())).filters
    with progress_bar() as bar:
        line = bar.add_task("Held-out likelihood", total=len(models) * len(held_out), note="")
        for split, patches in held_out.items():
            k, by_image = filters.observe(patches.flatten(0, 1), seed), {}
            for key, model in models.items():
                by_image[key] = model.log_prob(k).view(patches.shape[:2]).mean(1).numpy()
                bar.advance(line)
            for (name, fit_seed), nats in by_image.items():
                gain = nats - by_image["mgsm", fit_seed]
                rows.append((name, fit_seed, split, len(k), nats.mean(), gain.mean(), pd.Series(gain).sem()))
    return pd.DataFrame(rows, columns=["model", "seed", "split", "patches", "nats", "over_mgsm", "error"])


def _probes() -> dict[str, xr.DataArray]:
    """Displays (level, phase, y, x) at which to look into the posterior."""
    return {
        "size": size_displays(CENTRE, range(1, 22, 2), [HIGH]).squeeze("contrast"),
        "surround": surround_displays(CENTRE, range(-90, 91, 15)),
    }


def _observed(model: Any, displays: xr.DataArray, seed: int) -> Tensor:
    return model.filters.observe(torch.from_numpy(displays.values).flatten(0, 1), seed)


def violins(models: Mapping[str, Any], seed: int) -> dict[tuple[str, str], dict[float, Any]]:
    """Posterior draws of the vertical pair's amplitude at each level, pooled over phases."""
    found = {}
    for name, model in models.items():
        for protocol, displays in _probes().items():
            g = model.posterior(_observed(model, displays, seed), draws=100, seed=seed).g.values[0]
            amplitudes = np.hypot(g[..., 0], g[..., 1]).T.reshape(len(displays), -1)
            found[name, protocol] = dict(zip(displays[displays.dims[0]].values, amplitudes, strict=True))
    return found


def gates(models: Mapping[str, Any], seed: int) -> pd.DataFrame:
    """Each surround group's posterior share: π in the third-order model, and responsibility in the MGSM."""
    rows = []
    for protocol, displays in _probes().items():
        k = _observed(models["mgsm"], displays, seed)
        w = models["third-order"].posterior(k, draws=200, seed=seed).w.values[0]
        shares = {
            "third-order": (w / (1 + w.sum(-1, keepdims=True))).mean(0),
            "mgsm": models["mgsm"].responsibilities(k)[:, 1:].numpy(),
        }
        for name, share in shares.items():
            for level, own in zip(
                displays[displays.dims[0]].values, share.reshape(len(displays), -1, 4).mean(1), strict=True
            ):
                rows += [(name, protocol, level, *pair) for pair in zip(ORIENTATIONS, own, strict=True)]
    return pd.DataFrame(rows, columns=["model", "protocol", "level", "gate", "share"])


def correlations(model: ThirdOrder) -> pd.DataFrame:
    """With one gate on and the rest shut: the canonical correlation of its centre pair with each surround pair."""
    rows, density = [], model.density()
    on = density.prior.gates(model.coupling.new_zeros(density.gates))
    for gate, covariance in enumerate(torch.linalg.inv(density.precision(on.diag()))):
        centre = slice(2 * gate, 2 * gate + 2)
        for position in range(8):
            first = 8 + 16 * gate + 2 * position
            other = slice(first, first + 2)
            left, right = (torch.linalg.inv(torch.linalg.cholesky(covariance[pair, pair])) for pair in (centre, other))
            canonical = torch.linalg.svdvals(left @ covariance[centre, other] @ right.T)[0]
            rows.append((ORIENTATIONS[gate], 45 * position, float(canonical)))
    return pd.DataFrame(rows, columns=["gate", "direction", "correlation"])
