"""A mechanism alone, forward and backward."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm._bench import baselines
from divnorm._bench.networks import MECHANISMS
from divnorm._bench.timing import OURS, Result, both_ways, check_agreement, race
from divnorm.temporal import Additive, Fraction, Mechanism

SHAPES = ((64, 3, 32, 28, 28), (16, 20, 32, 52, 52), (8, 500, 32, 12, 12), (4, 20, 256))
_LONGEST_UNROLLED = 20


class Depression(Mechanism):
    """A user's mechanism with as many states, parameters and operations as `Additive`."""

    class State(NamedTuple):
        spent: Tensor
        response: Tensor

    def __init__(self) -> None:
        super().__init__(recovery=Fraction(0.1), use=Fraction(0.3))

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        spent = (1 - p.recovery) * state.spent + p.use * state.response
        response = drive * (1 - spent).relu()
        return response, self.State(spent, response)


def layer_alone(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    for kind, mechanism in MECHANISMS.items():
        for shape in SHAPES:
            layer, (drive, gradient) = mechanism(), _tensors(shape)
            cell = baselines.plain_cell(layer)
            others = {"loop": baselines.layer_loop(cell)}
            if slow_rivals and baselines.can_compile():
                torch.compiler.reset()
                whole = torch.compile(baselines.layer_loop(cell), dynamic=False)
                others["compiled"] = whole if shape[1] <= _LONGEST_UNROLLED else baselines.compiled_in_chunks(cell)
                others["loop of compiled steps"] = baselines.layer_loop(torch.compile(cell, dynamic=False))
            contenders = {OURS: both_ways(layer, layer, drive, gradient)}
            for name, rival in others.items():
                check_agreement(name, rival(drive), layer(drive))
                contenders[name] = both_ways(rival, cell, drive, gradient)
            yield race(f"Layer: {list(shape)}, {kind}", contenders, rounds)


def user_mechanism(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    tensors, layers = _tensors(SHAPES[1]), {OURS: Depression(), "built-in": Additive()}
    contenders = {name: both_ways(layer, layer, *tensors) for name, layer in layers.items()}
    yield race(f"User's mechanism: {list(SHAPES[1])}", contenders, 3 * rounds)


def _tensors(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return (0.1 * torch.randn(shape, generator=generator)).requires_grad_(), torch.randn(shape, generator=generator)
