"""Ties parameters across quarter turns and mirror images.

Untied, each fit hands its gates other roles, such as one for faint patches, and its tuning varies with the seed.
"""

import torch
from torch import Tensor

from divnorm.spatial.third_order.density import Density


class Symmetry:
    """Each of the eight symmetries of a square maps the filters onto each other, up to sign."""

    def __init__(self, kernels: Tensor, groups: list[list[int]]) -> None:
        if kernels.shape[1] != kernels.shape[2]:
            raise ValueError("Filters that are not square do not share a square's symmetry. Pass symmetric=False.")
        kernels = kernels[[column for group in groups for column in group]].double()
        turned = [x.rot90(turns, (1, 2)) for turns in range(4) for x in (kernels, kernels.flip(2))]
        maps = torch.stack(turned).flatten(2) @ torch.linalg.pinv(kernels.flatten(1))
        self.maps, self.groups = maps.round(), torch.arange(len(kernels)).split([len(group) for group in groups])
        owners = torch.cat([torch.full_like(group, number) for number, group in enumerate(self.groups)])
        sources = owners[self.maps.abs().argmax(2).cpu()]
        self.images = sources[:, [group[0] for group in self.groups]]
        """[symmetries, groups]: the group that each is mapped from."""
        if (maps - self.maps).abs().max() > 0.01 or (sources != self.images[:, owners]).any():
            raise ValueError("These filters and groups do not share a square's symmetry. Pass symmetric=False.")

    def tied(self, density: Density) -> Density:
        """The density with each parameter averaged over its images, and one α for all the gates."""
        own = (self.maps @ torch.block_diag(*density.own) @ self.maps.mT).mean(0)
        pairs = [torch.cat([self.groups[0], group]) for group in self.groups[1:]]
        images, joint = self.images[:, 1:] - 1, []
        for pair, sources in zip(pairs, images.T.tolist(), strict=True):
            maps = torch.stack([one[pair][:, pairs[source]] for one, source in zip(self.maps, sources, strict=True)])
            joint.append((maps @ torch.stack([density.joint[source] for source in sources]) @ maps.mT).mean(0))
        # With an α of their own, the oblique gates grow so stiff that they never let go.
        coupling = density.prior.coupling.log().mean().exp().repeat(len(joint))
        return Density(
            [own[group][:, group] for group in self.groups], joint, density.prior._replace(coupling=coupling)
        )
