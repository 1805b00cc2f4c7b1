"""What the store needs of a model that is fitted to images."""

from typing import Any, ClassVar

import torch

from divnorm.notes import HasNotes
from divnorm.spatial.filters import Filters
from divnorm.spatial.settings import CheckedSettings


class ImageModel(CheckedSettings, HasNotes):
    """Until it is fitted, its covariances hold NaN. So a state dict says for itself whether it is a fit."""

    _ASSIGNABLE: ClassVar[tuple[str, ...]] = ("filters", "notes")

    def __init__(self, filters: Filters | None) -> None:
        super().__init__()
        if not isinstance(filters, Filters | None):
            raise TypeError(f"filters must be a dn.Filters, not a {type(filters).__name__}. Use dn.Filters(kernels=).")
        self.filters = filters

    @property
    def is_fitted(self) -> bool:
        """Whether all its parameters have been fitted, given or loaded."""
        return not torch.cat([x.flatten()[:1] for x in self.buffers()]).isnan().any()

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as saved with a model."""
        return {}

    def checked_filters(self) -> Filters:
        self._check_fitted()
        return self._filters()

    def _filters(self) -> Filters:
        if self.filters is None:
            raise ValueError("This model has no filters, so it cannot take pixels. Make it with filters=dn.Filters().")
        return self.filters

    def _check_fitted(self) -> None:
        if not self.is_fitted:
            raise ValueError(f"This {type(self).__name__} is not fitted. Call its fit, or use dn.load.")
        if any(x.is_floating_point() and x.itemsize < 4 for x in self.buffers()):
            raise ValueError("A spatial model cannot work in half precision. Load it again, and leave it uncast.")

    _front_end = checked_filters  # SHIM
