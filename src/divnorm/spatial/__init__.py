"""Gain control across space, as inference in generative models of natural images."""

from divnorm.spatial.filters import Filters
from divnorm.spatial.graph import BaseMeasure, Graph
from divnorm.spatial.gsm import GSM
from divnorm.spatial.mgsm import MGSM
from divnorm.spatial.model import SpatialModel
from divnorm.spatial.normalization import Normalization
from divnorm.spatial.third_order import ThirdOrder

__all__ = ["GSM", "MGSM", "BaseMeasure", "Filters", "Graph", "Normalization", "SpatialModel", "ThirdOrder"]
