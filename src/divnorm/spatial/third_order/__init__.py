"""The continuous mixture of Gaussian scale mixtures, with third-order gates (Fei & Pitkow)."""

from divnorm.spatial.third_order.model import ThirdOrder

__all__ = ["ThirdOrder"]
