"""Levenberg-Marquardt within bounds, for many fits at once. Each fit has its own start and training conditions."""

import torch
from torch import Tensor

from divnorm.fitting.problem import Problem

TOLERANCE = 1e-6
"""A fit has converged when a step changes its loss by less than this fraction."""

_CANDIDATES_PER_START = 64
_FIRST_STEPS = 12
_FINALISTS = 2
_MAX_STEPS = 150
_MAX_STEP_LENGTH = 2.0
_FIRST_DAMPING = 1e-3


def search(problem: Problem, training: Tensor, starts: int, seed: int) -> Tensor:
    """Return the parameters with the least squared error, for each row of `training`, in the solver's coordinates.

    A row is 1 for the conditions that its fit may use. Each fit has so many `starts`, the best of many random points.
    All take a few steps, and the best go on to convergence.
    """
    points = starting_points(problem, training, starts, seed)
    for steps, kept in (_FIRST_STEPS, min(_FINALISTS, starts)), (_MAX_STEPS, 1):
        ends, losses = descend(problem, points.flatten(0, 1), training.repeat_interleave(points.shape[1], 0), steps)
        best = losses.view(len(training), -1).topk(kept, largest=False).indices
        points = ends.view(points.shape).take_along_dim(best[..., None], 1)
    return points[:, 0]


def starting_points(problem: Problem, training: Tensor, starts: int, seed: int) -> Tensor:
    """Return the best `starts` of many quasi-random settings of the parameters, as `[fits, starts, parameters]`.

    Each row of `training` is one fit, and is 1 for the conditions whose squared error counts.
    """
    low, high = torch.tensor([axis.starts for axis in problem.axes], dtype=torch.float64).T
    sobol = torch.quasirandom.SobolEngine(len(low), scramble=True, seed=seed)
    points = low + (high - low) * sobol.draw(_CANDIDATES_PER_START * starts, dtype=torch.float64)
    products = problem.products(points, derivatives=False)
    losses = torch.stack([problem.loss(*problem.gains(products, conditions)) for conditions in training])
    return points[losses.topk(starts, largest=False).indices]


def descend(problem: Problem, points: Tensor, training: Tensor, steps: int = _MAX_STEPS) -> tuple[Tensor, Tensor]:
    """Improve each row of parameters by up to `steps` of Levenberg-Marquardt, and return the new rows and their losses.

    The matching row of `training` is 1 for the conditions whose squared error counts.
    """
    low, high = torch.tensor([axis.bounds for axis in problem.axes], dtype=torch.float64).T
    points = points.clone()
    current = problem.linearize(points, training)
    damping = torch.full_like(current.loss, _FIRST_DAMPING)
    active = current.loss.isfinite().nonzero()[:, 0]
    for _ in range(steps):
        start = points[active]
        loss, gradient, curvature = (part[active] for part in current)
        is_blocked = ((start <= low) & (gradient > 0)) | ((start >= high) & (gradient < 0))
        step = _damped_step(gradient, curvature, damping[active], ~is_blocked)
        # A step that promises next to nothing, although it is hardly damped, is not worth trying.
        promised = -(step * (2 * gradient + (curvature @ step[..., None])[..., 0])).sum(1)
        is_tried = (promised > TOLERANCE * loss) | (damping[active] > _FIRST_DAMPING)
        active = active[is_tried]
        if not len(active):
            break

        loss = loss[is_tried]
        proposal = (start + step).clamp(low, high)[is_tried]
        proposed = problem.linearize(proposal, training[active])
        is_better = proposed.loss < loss
        for old, new in zip((points, *current), (proposal, *proposed), strict=True):
            old[active[is_better]] = new[is_better]
        has_converged = ((loss - proposed.loss).abs() <= TOLERANCE * loss.abs()) | (damping[active] > 1e6)
        damping[active] *= torch.where(is_better, 0.2, 6.0)
        active = active[~has_converged]
    return points, current.loss


def _damped_step(gradient: Tensor, curvature: Tensor, damping: Tensor, is_free: Tensor) -> Tensor:
    """Return each fit's Levenberg-Marquardt step in the parameters that `is_free` marks, up to a greatest length."""
    diagonal = curvature.diagonal(dim1=1, dim2=2)
    ridge = damping[:, None] * (diagonal.abs() + 1e-4 * diagonal.amax(1, keepdim=True)) + 1e-300
    system = curvature * (is_free[:, None] & is_free[..., None]) + ridge.diag_embed()
    step = -torch.linalg.solve_ex(system, gradient * is_free)[0].nan_to_num()
    return step / (step.abs().amax(1, keepdim=True) / _MAX_STEP_LENGTH).clamp_min(1)
