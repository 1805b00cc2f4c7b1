"""What the store needs of a model that is fitted to images."""

from typing import Any

from torch import nn

from divnorm.spatial.filters import Filters


class Fitted(nn.Module):
    def __init__(self, filters: Filters | None) -> None:
        super().__init__()
        self.filters, self.is_fitted = filters, False
        self.notes: dict[str, Any] = {}
        """How the model was made. It is saved with it."""

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as saved with a model."""
        return {}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state, prefix, *arguments)
        self.is_fitted = self.is_fitted or any(name.startswith(prefix) for name in state)

    def _front_end(self) -> Filters:
        self._check_fitted()
        if self.filters is None:
            raise ValueError("This model has no filters, so it cannot take pixels. Make it with filters=dn.Filters().")
        return self.filters

    def _check_fitted(self) -> None:
        if not self.is_fitted:
            raise ValueError(f"This {type(self).__name__} is not fitted. Call its fit, or use dn.load.")
        if any(x.is_floating_point() and x.itemsize < 4 for x in self.buffers()):
            raise ValueError("A spatial model cannot work in half precision. Load it again, and leave it uncast.")
