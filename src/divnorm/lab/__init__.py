"""Measurements of any model that takes images or sequences."""

from divnorm.lab.behaviour import Accuracy, accuracy, answers, evaluating
from divnorm.lab.grating_protocols import contrast_response, cross_orientation, size_tuning, surround_orientation
from divnorm.lab.indices import c50, summation_field, suppression_index
from divnorm.lab.subtraction import subtraction_weight

__all__ = [
    "Accuracy",
    "accuracy",
    "answers",
    "c50",
    "contrast_response",
    "cross_orientation",
    "evaluating",
    "size_tuning",
    "subtraction_weight",
    "summation_field",
    "suppression_index",
    "surround_orientation",
]
