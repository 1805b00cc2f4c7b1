"""Adaptation across time: mechanisms, and networks that hold them."""

from divnorm.temporal.additive import Additive
from divnorm.temporal.base import Temporal, detach
from divnorm.temporal.divisive import Divisive
from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.ranges import Fraction, Positive
from divnorm.temporal.sequential import Sequential

__all__ = ["Additive", "Divisive", "Fraction", "Mechanism", "Positive", "Sequential", "Temporal", "detach"]
