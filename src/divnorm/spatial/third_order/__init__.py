"""The third-order model of Fei & Pitkow, in which continuous gates tie the mixers of a centre and its surround."""

from divnorm.spatial.third_order.model import ThirdOrder

__all__ = ["ThirdOrder"]
