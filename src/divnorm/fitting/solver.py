"""Levenberg-Marquardt within bounds, for many problems at once. Each has a start and training conditions of its own."""

import torch
from torch import Tensor

from divnorm.fitting.problem import Problem

TOLERANCE = 1e-6  # of the loss, in one step
_SCREENED = 64  # random points for each start
_FIRST_STEPS, _FINALISTS, _MOST_STEPS = 12, 2, 150
_LONGEST_STEP, _FIRST_DAMPING = 2.0, 1e-3


def search(problem: Problem, training: Tensor, starts: int, seed: int) -> Tensor:
    """The best point for each row of `training`, which no other condition influences in any way.

    The starts are the best of many random points. All take a few steps, and the best go on to convergence.
    """
    points = starting_points(problem, training, starts, seed)
    for steps, kept in (_FIRST_STEPS, min(_FINALISTS, starts)), (_MOST_STEPS, 1):
        ends, losses = descend(problem, points.flatten(0, 1), training.repeat_interleave(points.shape[1], 0), steps)
        best = losses.view(len(training), -1).topk(kept, largest=False).indices
        points = ends.view(points.shape).take_along_dim(best[..., None], 1)
    return points[:, 0]


def starting_points(problem: Problem, training: Tensor, starts: int, seed: int) -> Tensor:
    """[rows of training, starts, axes]"""
    low, high = torch.tensor([axis.starts for axis in problem.axes], dtype=torch.float64).T
    sobol = torch.quasirandom.SobolEngine(len(low), scramble=True, seed=seed)
    points = low + (high - low) * sobol.draw(_SCREENED * starts, dtype=torch.float64)
    products = problem.products(points, slopes=False)
    losses = torch.stack([problem.loss(*problem.gains(products, own)) for own in training])
    return points[losses.topk(starts, largest=False).indices]


def descend(problem: Problem, points: Tensor, training: Tensor, steps: int = _MOST_STEPS) -> tuple[Tensor, Tensor]:
    """Where each point ends, and its loss there."""
    low, high = torch.tensor([axis.bounds for axis in problem.axes], dtype=torch.float64).T
    points, here = points.clone(), problem.local(points, training)
    damping, live = torch.full_like(here.loss, _FIRST_DAMPING), here.loss.isfinite().nonzero()[:, 0]
    for _ in range(steps):
        start, (loss, gradient, curvature) = points[live], (x[live] for x in here)
        is_free = ~(((start <= low) & (gradient > 0)) | ((start >= high) & (gradient < 0)))
        sizes = curvature.diagonal(dim1=1, dim2=2)
        ridge = damping[live, None] * (sizes.abs() + 1e-4 * sizes.amax(1, keepdim=True)) + 1e-300
        system = curvature * (is_free[:, None] & is_free[..., None]) + ridge.diag_embed()
        step = -torch.linalg.solve_ex(system, gradient * is_free)[0].nan_to_num()
        step /= (step.abs().amax(1, keepdim=True) / _LONGEST_STEP).clamp_min(1)
        trial = (start + step).clamp(low, high)
        # A step that promises next to nothing, although it is hardly damped, is not worth trying.
        promise = -(step * (2 * gradient + (curvature @ step[..., None])[..., 0])).sum(1)
        goes_on = (promise > TOLERANCE * loss) | (damping[live] > _FIRST_DAMPING)
        live, trial, loss = live[goes_on], trial[goes_on], loss[goes_on]
        if not len(live):
            break

        there = problem.local(trial, training[live])
        is_better = there.loss < loss
        for known, found in zip((points, *here), (trial, *there), strict=True):
            known[live[is_better]] = found[is_better]
        has_settled = ((loss - there.loss).abs() <= TOLERANCE * loss.abs()) | (damping[live] > 1e6)
        damping[live] *= torch.where(is_better, 0.2, 6.0)
        live = live[~has_settled]
    return points, here.loss
