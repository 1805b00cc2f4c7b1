"""What a scan is asked to do, on whichever device."""

from typing import NamedTuple

from torch import Tensor

from divnorm._kernels.cpu.thin_convolution import ThinConvolution
from divnorm._kernels.pool import NO_POOL, PoolWindow, Totals
from divnorm._kernels.trace import TracedStep


class Plan(NamedTuple):
    """All that defines a scan, apart from the tensors that can have gradients."""

    program: TracedStep
    convolution: ThinConvolution | None
    frame: tuple[int, ...]
    """The shape of the drive: [height, width, channels] with a convolution or a pool, and otherwise any."""
    window: PoolWindow
    batch: int
    time: int
    runs: Tensor | None
    """[batch, time]: the row of the source that each frame shows, unless each has its own."""
    skipped: int
    """How many of the first frames get no response."""
    keep_state: bool
    in_place: bool
    totals: Totals | None
    has_gradients: bool

    @property
    def output(self) -> tuple[int, ...]:
        """The shape of a frame of the response."""
        if self.window == NO_POOL:
            return self.frame
        return self.frame[0] // self.window.height, self.frame[1] // self.window.width, self.frame[2]

    @property
    def response_shape(self) -> tuple[int, ...]:
        return self.batch * (self.time - self.skipped), *self.output

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.batch, len(self.program.rest), *self.frame
