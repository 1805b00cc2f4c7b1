"""Contrast-response curves with and without a cue, for the lattice and for Reynolds & Heeger's model."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch

from divnorm.spatial import Cue, Lattice, ReynoldsHeeger
from divnorm.stimuli.displays import gabor
from divnorm.studies.attention.claims import FEATURE, LATTICE, NARROW, OTHER_FEATURE, REFERENCE, WIDE

_SIDE, _MIDDLE = 78, 38.5  # the middle of a site
_PHASES = torch.arange(4, dtype=torch.float32) * 45

_CONTRASTS = {LATTICE: np.geomspace(1e-3, 1, 19), REFERENCE: np.geomspace(1e-6, 1, 19)}

# The standard deviation of the stimulus, and the cue. The first two are Reynolds & Heeger's Figure 2.
CONDITIONS = {
    WIDE: (3.0, Cue(_MIDDLE, _MIDDLE, 30.0)),
    NARROW: (5.0, Cue(_MIDDLE, _MIDDLE, 3.0)),
    FEATURE: (5.0, Cue(orientation=0)),
    OTHER_FEATURE: (5.0, Cue(orientation=90)),
}


def measure(lattice: Lattice, seed: int, sweeps: int) -> dict[str, pd.DataFrame]:
    """The reference's σ puts its curves at far lower contrasts, so each model has a range of its own."""

    @cache
    def curve(model: str, size: float, cue: Cue) -> Any:
        contrasts = _CONTRASTS[model]
        if model == REFERENCE:
            return _reference(contrasts, size, cue)
        return _lattice(lattice, contrasts, size, cue, seed, sweeps)

    curves, effects = [], []
    for name, (size, cue) in CONDITIONS.items():
        for model, contrasts in _CONTRASTS.items():
            labels = {"model": model, "cue": name}
            neutral, cued = curve(model, size, Cue(strength=0)), curve(model, size, cue)
            curves.append(pd.DataFrame({**labels, "contrast": contrasts, "neutral": neutral, "cued": cued}))
            effects.append({**labels, **gains(contrasts, neutral, cued)})
    return {"cue-curves": pd.concat(curves, ignore_index=True), "cue-effects": pd.DataFrame(effects)}


def gains(contrasts: Any, neutral: Any, cued: Any) -> dict[str, float]:
    """The best single factor on contrast, and on response, that turns one curve into the other.

    The index compares their squared errors. It is 1 if only contrast gain fits, and -1 if only response gain does.
    """
    logs, shifts = np.log(contrasts), np.linspace(-4, 4, 801)
    by_shift = np.square(np.interp(logs + shifts[:, None], logs, neutral) - cued).sum(1)
    factor = neutral @ cued / (neutral @ neutral)
    shifted, scaled = by_shift.min(), np.square(factor * neutral - cued).sum()
    return {
        "percent_gain": 100 * (cued.mean() / neutral.mean() - 1),
        "contrast_gain": np.exp(shifts[by_shift.argmin()]),
        "response_gain": factor,
        "gain_index": (scaled - shifted) / (scaled + shifted),
    }


def _lattice(lattice: Lattice, contrasts: Any, size: float, cue: Cue, seed: int, sweeps: int) -> Any:
    patterns = gabor(_SIDE, _MIDDLE, _MIDDLE, size, phase=_PHASES)
    images = 0.5 + 0.5 * torch.tensor(contrasts).view(-1, 1, 1, 1) * patterns
    responses = lattice.respond(images.flatten(0, 1), cue=cue, sweeps=sweeps, chains=2, seed=seed)
    return responses[:, 0].view(len(contrasts), -1).mean(1).numpy()


def _reference(contrasts: Any, size: float, cue: Cue) -> Any:
    """On a line of 401 places, with 36 orientations."""
    places, middle = torch.arange(401), 200
    stimulus = torch.zeros(len(contrasts), 36, 1, len(places), dtype=torch.float64)
    stimulus[:, 0, 0] = torch.tensor(contrasts)[:, None] * (-0.5 * ((places - middle) / size).square()).exp()
    return ReynoldsHeeger()(stimulus, cue.seen_from(_MIDDLE - middle, _MIDDLE))[:, 0, 0, middle].numpy()
