"""What each family of CPU kernels buys: the work that it serves, with the family on and with it off."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

import divnorm as dn
from divnorm import _kernels
from divnorm._bench.networks import setting, step_of
from divnorm._bench.timing import OURS, Result, both_ways, race
from divnorm._hooks import taps
from divnorm.spatial.third_order import log_weights
from divnorm.temporal import planning

Work = Callable[[], object]


def families(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    """Turn off one family at a time. Its work then goes to the next best path, which may be another family."""
    twenty_frames = step_of(*setting("novel object", dn.Additive()))
    moving = step_of(*setting("novel object, all frames differ", dn.Additive()))
    three_frames = step_of(*setting("noise, colour", dn.Additive()))
    every_layer = step_of(*setting("augmented, every layer", dn.Additive()))
    drive = torch.randn(16, 20, 32, 24, 24)
    network, batch = setting("novel object, all frames differ", dn.Additive())
    network.eval()
    recording = partial(dn.record, network, batch.frames, reduce="mean")
    third_order = dn.load("third-order-bsds500")
    lattice = dn.load("lattice-bsds500")

    steps = {"20 frames": twenty_frames, "20 moving frames": moving, "3 frames": three_frames}
    cases: list[tuple[str, Any, dict[str, Work]]] = [
        ("Elementwise scan", _kernels.reference_loop, {"Additive": _forward_and_backward(dn.Additive(), drive)}),
        (
            "Scan with a pooled sum",
            _kernels.reference_loop,
            {
                "PooledDivisive": _forward_and_backward(dn.PooledDivisive(), drive),
                "Normalization": _forward_and_backward(dn.Normalization(32), drive.flatten(0, 1)),
            },
        ),
        (
            "Scan with a matrix",
            _kernels.reference_loop,
            {
                "Lateral": _forward_and_backward(dn.Lateral(32), drive),
                "Lateral, 1,000 small frames": _forward_and_backward(dn.Lateral(32), torch.randn(4, 1000, 32)),
            },
        ),
        ("Max-pool inside a scan", _without_pool_in_scan, {**steps, "every layer": every_layer}),
        ("Thin convolution inside a scan", partial(patch.object, planning, "MAX_THIN_FILTER", 0), steps),
        ("Convolution, ReLU and max-pool", _disabling(planning, "_conv_pool_stage"), steps),
        ("Channel means inside a scan", _disabling(taps, "content_with"), {"dn.record": recording}),
        (
            "Unrolled samplers",
            _disabling(log_weights, "kernels_apply"),
            {
                "third-order responses": partial(third_order.respond, torch.rand(64, 21, 21)),
                "lattice": partial(dn.respond, torch.rand(80, 80), lattice, progress=None),
            },
        ),
    ]
    for family, turned_off, works in cases:
        for name, work in works.items():
            yield race(f"{family}: {name}", {OURS: work, "without it": partial(_within, turned_off, work)}, rounds)


def _forward_and_backward(layer: nn.Module, drive: torch.Tensor) -> Work:
    return both_ways(layer, layer, drive.detach().requires_grad_(), torch.randn_like(drive))


def _disabling(owner: object, name: str) -> Callable[[], Any]:
    """Return a context in which a function declines whatever it is asked."""
    return partial(patch.object, owner, name, lambda *arguments: None)


def _without_pool_in_scan() -> Any:
    return _disabling(planning.Planner, "_shared_window")()


def _within(context: Callable[[], Any], work: Work) -> None:
    with context():
        work()
