"""A statement from a paper, with the measurement that decides it."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Claim:
    """It holds if `measured` lies from `low` to `high`. An undefined measurement never does."""

    id: str
    claim: str
    quantity: str
    """What was measured, with its unit."""
    measured: float
    low: float = -math.inf
    high: float = math.inf
    published: float | None = None
    """None where the paper prints no number."""

    @property
    def holds(self) -> bool:
        return bool(math.isfinite(self.measured) and self.low <= self.measured <= self.high)

    @property
    def criterion(self) -> str:
        if self.high == math.inf:
            return f"{self.quantity}: at least {self.low:g}"
        if self.low == -math.inf:
            return f"{self.quantity}: at most {self.high:g}"
        return f"{self.quantity}: from {self.low:g} to {self.high:g}"

    def record(self) -> dict[str, Any]:
        """Its entry in `claims.json`."""
        return {
            "id": self.id,
            "claim": self.claim,
            "published": self.published,
            "measured": float(self.measured) if math.isfinite(self.measured) else None,
            "criterion": self.criterion,
            "holds": self.holds,
        }
