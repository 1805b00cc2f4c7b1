"""Measurements of any model that takes sequences."""

from divnorm.lab.behaviour import Accuracy, accuracy, answers, evaluating
from divnorm.lab.subtraction import subtraction_weight

__all__ = ["Accuracy", "accuracy", "answers", "evaluating", "subtraction_weight"]
