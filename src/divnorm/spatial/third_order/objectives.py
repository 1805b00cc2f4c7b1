"""What a fit climbs. Each objective takes a batch, and returns a number whose gradient is the one to follow."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from divnorm.devices import CPU, seeded
from divnorm.spatial.sampling import choose
from divnorm.spatial.third_order import mixers
from divnorm.spatial.third_order.density import Density, features
from divnorm.spatial.third_order.log_weights import draw_mixers, weigh_mixers

_PROPOSALS = 5  # for each move of a chain
_BURN_IN = 12  # moves on first meeting a row


class Likelihood(nn.Module):
    """The exact marginal likelihood, whose gradient is the posterior mean of the joint density's (Fisher).

    Each row keeps one Markov chain over its posterior, which moves whenever the row is in a batch.
    """

    def __init__(self, density: Density, rows: int, generator: torch.Generator) -> None:
        super().__init__()
        self.generator, self.device = generator, density.own[0].device
        self.z = torch.randn(density.gates, rows, generator=generator, dtype=torch.float32).to(self.device)
        self.log_v = self.z.new_full((density.gates + 1, rows), math.nan)

    def forward(self, density: Density, forms: Tensor, rows: Tensor) -> Tensor:
        terms = density.terms  # cached now, so that they have gradients
        z, log_v = self.z[:, rows], self.log_v[:, rows]
        with torch.no_grad():
            for _ in range(_BURN_IN if log_v[0, 0].isnan() else 1):
                z, log_v = self._move(density, forms[:, None, None], z, log_v)
        self.z[:, rows], self.log_v[:, rows] = z, log_v
        return terms.given_gates(forms, z).log_joint(log_v).mean()

    def _move(self, density: Density, forms: Tensor, z: Tensor, log_v: Tensor) -> tuple[Tensor, Tensor]:
        """Choose among the present state and others scattered about a common centre (Tjelmeland 2004).

        Each candidate for the gates has two for the mixers, so that those can move while the gates stay.
        """
        gates, rows = z.shape
        steps = torch.randn(gates, 1, _PROPOSALS, rows, generator=self.generator, dtype=z.dtype).to(z)
        scale = (0.15 + 0.85 * torch.rand(rows, generator=self.generator, dtype=z.dtype)).to(z)
        candidates = z[:, None, None] + scale * (steps - steps[:, :, :1])
        standard = mixers.standard_draws(gates + 1, (2, _PROPOSALS, rows), self.generator).to(z)
        _, placed, log_weights = draw_mixers(density, forms, candidates, standard)
        placed[:, 0, 0] = log_v
        log_weights[0, 0] = weigh_mixers(density, forms, z[:, None, None], log_v[:, None, None])[0, 0]
        chosen = choose(log_weights.flatten(0, 1).T.softmax(1), 1, self.generator)[:, 0]
        every = torch.arange(rows, device=self.device)
        return candidates[:, 0, chosen % _PROPOSALS, every], placed.flatten(1, 2)[:, chosen, every]


class Elbo(nn.Module):
    """The paper's evidence lower bound, with an encoder for independent log-normal mixers and gates."""

    def __init__(self, density: Density, rows: int, generator: torch.Generator) -> None:
        super().__init__()
        self.generator, latents = generator, 2 * density.gates + 1
        with seeded(CPU, generator.initial_seed()):
            linear = partial(nn.Linear, dtype=torch.float32)
            hidden = linear(4 * density.gates + 1, 128), nn.SiLU(), linear(128, 128), nn.SiLU()
            self.encoder = nn.Sequential(*hidden, linear(128, 2 * latents))
        for weights in self.encoder[-1].parameters():
            nn.init.zeros_(weights)
        self.to(density.own[0].device)

    def forward(self, density: Density, forms: Tensor, rows: Tensor) -> Tensor:
        """The encoder reads the coefficients through the quadratic forms, which lose nothing about v and w."""
        gates, read = density.gates, features(forms.detach().float(), density.sizes)
        shift, log_scale = self.encoder(read.T).T.chunk(2)
        log_scale = log_scale - 1.5 * (torch.arange(len(shift)) <= gates).to(shift)[:, None]
        standard = torch.randn(shift.shape, generator=self.generator, dtype=shift.dtype).to(shift)
        latent = shift + log_scale.exp() * standard
        entropy = (log_scale + 0.5 * math.log(2 * math.pi * math.e)).sum(0)
        return (
            density.log_joint(forms, 2 * read[: gates + 1] + latent[: gates + 1], latent[gates + 1 :]) + entropy
        ).mean()
