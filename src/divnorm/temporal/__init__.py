"""Adaptation across time: mechanisms, and networks that hold them."""

from divnorm._hooks.carry import detach
from divnorm._hooks.isolation import evaluating
from divnorm.parameters import Fraction, Positive
from divnorm.temporal.adapted import Adapted
from divnorm.temporal.adapting import adapt
from divnorm.temporal.additive import Additive
from divnorm.temporal.base import Temporal
from divnorm.temporal.delayed import DelayedNormalization
from divnorm.temporal.divisive import Divisive
from divnorm.temporal.lateral import Lateral
from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.pooled import PooledDivisive
from divnorm.temporal.power_law import PowerLaw
from divnorm.temporal.sequential import Sequential

__all__ = [
    "Adapted",
    "Additive",
    "DelayedNormalization",
    "Divisive",
    "Fraction",
    "Lateral",
    "Mechanism",
    "PooledDivisive",
    "Positive",
    "PowerLaw",
    "Sequential",
    "Temporal",
    "adapt",
    "detach",
    "evaluating",
]
