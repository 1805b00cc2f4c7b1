"""What the layers for time and for space share: parameters with ranges, and powers."""

from divnorm.units.arithmetic import checked_reach, power
from divnorm.units.guards import checked_flag
from divnorm.units.parameters import RangedParameters, learned_names
from divnorm.units.ranges import Fraction, Numbers, Positive, Real

__all__ = [
    "Fraction",
    "Numbers",
    "Positive",
    "RangedParameters",
    "Real",
    "checked_flag",
    "checked_reach",
    "learned_names",
    "power",
]
