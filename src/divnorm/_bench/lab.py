"""What watching and adapting add to a plain forward pass."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from divnorm._bench.networks import MECHANISMS, setting
from divnorm._bench.timing import OURS, Result, check_agreement, peaks, race
from divnorm.lab import record
from divnorm.temporal import Adapted, Additive, adapt

_FRAMES, _IMAGE = 20, (3, 224, 224)


def recording(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    for kind, mechanism in MECHANISMS.items():
        for name in "novel object", "augmented, every layer":
            network, (frames, _) = setting(name, mechanism())
            contenders: dict[str, Callable[[], object]] = {
                OURS: partial(record, network, frames, reduce="mean"),
                "plain forward": _forward(network, frames),
            }
            yield race(f"Recording means: {name}, {kind}", contenders, rounds)


def adapted_resnet(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    if find_spec("transformers") is None:
        print("Leaving out ResNet-50, which needs: pip install '.[bench]'")
        return
    plain, frames = _resnet(), torch.rand(1, _FRAMES, *_IMAGE)
    with torch.no_grad():
        unadapting = adapt(plain, Additive(beta=0), example=frames)
        check_agreement("ResNet-50", plain(frames[0, :2]).logits, unadapting(frames[:, :2]).logits[0])
    contenders = {OURS: _forward(_adapted(plain), frames), "plain network": _forward(plain, frames[0])}
    yield race(f"ResNet-50: {_FRAMES} different frames", contenders, rounds)
    yield from peaks("Memory: a held image through ResNet-50", {f"{n} frames": partial(_hold, n) for n in (60, 500)})


def _forward(network: nn.Module, frames: Tensor) -> Callable[[], object]:
    return partial(torch.no_grad()(network.eval().__call__), frames)


def _resnet() -> nn.Module:
    """Random weights take as long as trained ones, and need no download."""
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    return ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()


def _adapted(plain: nn.Module) -> Adapted:
    return adapt(plain, Additive(0.96, 0.7), after=nn.ReLU, example=torch.rand(1, 1, *_IMAGE))


def _hold(frames: int) -> None:
    network, chunk, state = _adapted(_resnet()), torch.rand(1, 1, *_IMAGE).expand(-1, _FRAMES, *_IMAGE), None
    with torch.no_grad():
        for _ in range(frames // _FRAMES):
            _, state = network.stream(chunk, state)
