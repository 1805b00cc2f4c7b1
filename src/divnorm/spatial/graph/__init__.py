"""Graphical models with sparse terms of first, second and third order (Fei & Pitkow, section 2.1)."""

from divnorm.spatial.graph.base_measure import BaseMeasure
from divnorm.spatial.graph.model import Graph, GraphSamples

__all__ = ["BaseMeasure", "Graph", "GraphSamples"]
