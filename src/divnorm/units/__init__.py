"""What the layers for time and for space share: parameters with ranges, powers, and pools of neighbours."""

from divnorm.units.arithmetic import Reach, checked_reach, neighbourhood_sum, power
from divnorm.units.parameters import RangedParameters
from divnorm.units.ranges import Fraction, Numbers, Positive, Real

__all__ = [
    "Fraction",
    "Numbers",
    "Positive",
    "RangedParameters",
    "Reach",
    "Real",
    "checked_reach",
    "neighbourhood_sum",
    "power",
]
