"""One model over a whole image: a GSM for each site and orientation, with third-order gates between them."""

from divnorm.spatial.lattice.model import Lattice

__all__ = ["Lattice"]
