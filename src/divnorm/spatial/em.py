"""When expectation-maximization is finished."""

from collections.abc import Callable

from divnorm.errors import ConvergenceError

_MOST_STEPS = 5000


def converge(step: Callable[[], float], tolerance: float) -> list[float]:
    """Call `step`, which returns the mean log-likelihood before its update, until little is left to gain.

    EM closes in geometrically, so the last two gains tell how much remains (Aitken's extrapolation).
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance cannot be negative, and is {tolerance}.")
    history = [step(), step()]
    while len(history) < _MOST_STEPS:
        history.append(step())
        before, gain = abs(history[-2] - history[-3]), abs(history[-1] - history[-2])
        if gain < 1e-12 or (gain < before and gain / (1 - gain / before) < tolerance):
            return history
    raise ConvergenceError(f"EM had not converged after {_MOST_STEPS} steps. Give more data or a larger tolerance.")
