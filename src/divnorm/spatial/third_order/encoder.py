"""Amortized inference: a small network that learns to give what a third-order model's sampler would."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm.devices import CPU, seeded
from divnorm.spatial.estimation import no_grad_full_precision
from divnorm.spatial.filters import Filters
from divnorm.spatial.sampling import generator_for
from divnorm.spatial.third_order.density import features
from divnorm.spatial.third_order.model import ThirdOrder

_WIDTH, _BATCH = 96, 512
_ROUGHLY = 0.05  # the targets' tolerance: their errors average out, if few share a seed
_PER_SEED = 128


class AmortizedModel:
    """A model's responses and gates from an `encoder`, which reads the forms that the noise would give on average."""

    def __init__(self, model: ThirdOrder, encoder: nn.Module) -> None:
        self.model, self.encoder, self.density = model, encoder, model.density()
        filters: Filters = model.checked_filters()
        self.cells, gates = model._centre_pairs(), self.density.gates
        layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Linear)]
        if not layers or (layers[0].in_features, layers[-1].out_features) != _sizes(self.cells, gates):
            raise ValueError(
                f"This encoder is not for a model of {self.cells} orientations and {gates} gates. "
                "Make one for this model with dn.fit_encoder."
            )
        flat = float(filters.noise) * filters.kernels.flatten(1).double()
        self.noise = float(flat[: 2 * self.cells].square().sum(1).mean().sqrt())
        """The standard deviation of the noise on a centre coefficient."""
        self.floor = self.density.forms(model.split(flat.T)).sum(1, keepdim=True).float()

    def __call__(self, k: Tensor) -> Tensor:
        """The responses and then the gates, [n, orientations + gates], for float32 coefficients [n, size]."""
        return self.decode(*self.inputs(k))

    def inputs(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """What the encoder reads, and the responses if the centre's mixer stood alone."""
        read = features(self.density.forms(self.model.split(k)) + self.floor, self.density.sizes)
        amplitudes = torch.hypot(*k[:, : 2 * self.cells].unflatten(1, (-1, 2)).unbind(2))
        clarity = amplitudes / (amplitudes + 2 * self.noise)
        return torch.cat([read.T, clarity], 1), amplitudes * (-2 * read[0, :, None]).exp()

    def decode(self, inputs: Tensor, alone: Tensor) -> Tensor:
        output = self.encoder(inputs)
        return torch.cat([alone * output[:, : self.cells].exp(), output[:, self.cells :].sigmoid()], 1)


def _sizes(cells: int, gates: int) -> tuple[int, int]:
    """Return how many numbers an encoder reads and writes."""
    return 4 * gates + 1 + cells, cells + gates


@no_grad_full_precision(gradients=True)
def fit_encoder(model: ThirdOrder, patches: Tensor, seed: int, progress: Callable[[float], None]) -> nn.Sequential:
    """Regress on rough samples of the posteriors. Half of the `progress` is the sampling."""
    parts, targets = patches.split(_PER_SEED), []
    for number, part in enumerate(parts):
        options: dict[str, Any] = {"tolerance": _ROUGHLY, "absolute_tolerance": _ROUGHLY * model.response_scale}
        found = model.estimate(part, gates=True, seed=seed * len(parts) + number, **options)
        assert found.gates is not None
        targets.append(torch.cat([found.value, found.gates], 1).float())
        progress((number + 1) / len(parts) / 2)
    wanted, cells, generator = torch.cat(targets), model._centre_pairs(), generator_for(seed)
    reads, writes = _sizes(cells, len(model.groups) - 1)

    with seeded(CPU, generator.initial_seed()):
        linear = partial(nn.Linear, dtype=torch.float32)
        hidden = [x for size in (reads, _WIDTH, _WIDTH) for x in (linear(size, _WIDTH), nn.SiLU())]
        encoder = nn.Sequential(*hidden, linear(_WIDTH, writes)).to(wanted)
    amortized = AmortizedModel(model, encoder)
    inputs, alone = amortized.inputs(model.checked_filters()(patches).float())
    scales = torch.cat([wanted[:, :cells] + 0.1 * model.response_scale, torch.ones_like(wanted[:, cells:])], 1)
    # The inputs are whitened for the descent, and that is folded into the first layer afterwards.
    mean, spread = inputs.mean(0), torch.cov(inputs.T) + 1e-4 * torch.eye(inputs.shape[1]).to(inputs)
    whitening = torch.linalg.inv(torch.linalg.cholesky(spread))
    inputs, steps = (inputs - mean) @ whitening.T, len(patches) // 5

    optimizer = torch.optim.Adam(encoder.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        batch = torch.randint(len(inputs), (_BATCH,), generator=generator)
        error = (amortized.decode(inputs[batch], alone[batch]) - wanted[batch]) / scales[batch]
        optimizer.zero_grad()
        functional.smooth_l1_loss(error, torch.zeros_like(error), beta=0.02).backward()
        optimizer.step()
        schedule.step()
        progress(0.5 + (step + 1) / steps / 2)
    first = encoder.requires_grad_(False)[0]
    assert isinstance(first, nn.Linear)
    first.weight.copy_(first.weight @ whitening)
    first.bias.sub_(first.weight @ mean)
    return encoder.eval()


Amortized = AmortizedModel  # SHIM
