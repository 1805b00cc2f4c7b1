"""Amortized inference: a small network that learns to predict what a third-order model's sampler would give."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm.spatial.estimation import no_grad_full_precision
from divnorm.spatial.sampling import generator_for
from divnorm.spatial.third_order.fitting import make_perceptron
from divnorm.spatial.third_order.model import ThirdOrder

_HIDDEN_SIZES = (96, 96, 96)
_BATCH_SIZE = 512
# The targets can be rough, because their errors average out as long as few patches share a seed.
_TARGET_TOLERANCE = 0.05
_PATCHES_PER_SEED = 128


class AmortizedModel:
    """A fast approximation of a third-order model, in which an `encoder` network predicts the responses and gates."""

    def __init__(self, model: ThirdOrder, encoder: nn.Module) -> None:
        self.model = model
        self.encoder = encoder
        self._density = model.density()
        self._cells = len(model.orientations)
        layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Linear)]
        if not layers or (layers[0].in_features, layers[-1].out_features) != _encoder_sizes(model):
            raise ValueError(
                f"This encoder is not for a model of {self._cells} orientations and {self._density.gates} gates. "
                "Make one for this model with dn.fit_encoder."
            )
        filters = model.checked_filters()
        noise_kernels = float(filters.noise) * filters.kernels.flatten(1).double()
        self._centre_noise = float(noise_kernels[: 2 * self._cells].square().sum(1).mean().sqrt())
        """The standard deviation of the observation noise on a centre coefficient."""
        self._noise_forms = self._density.forms(model.split(noise_kernels.T)).sum(1, keepdim=True).float()
        """The amount that the observation noise adds to each quadratic form, on average."""

    def __call__(self, k: Tensor) -> Tensor:
        """Predict the responses and then the gates, `[n, orientations + gates]`, from float32 coefficients."""
        return self.decode(*self.inputs(k))

    def inputs(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's inputs for noiseless coefficients, and the responses if the centre had no surround."""
        features = self._density.features(self._density.forms(self.model.split(k)) + self._noise_forms)
        amplitudes = torch.hypot(*k[:, : 2 * self._cells].unflatten(1, (-1, 2)).unbind(2))
        above_noise = amplitudes / (amplitudes + 2 * self._centre_noise)
        return torch.cat([features.T, above_noise], 1), amplitudes * (-2 * features[0, :, None]).exp()

    def decode(self, inputs: Tensor, alone: Tensor) -> Tensor:
        """Run the encoder on its `inputs`, and return the responses and then the gates, `[n, orientations + gates]`.

        The encoder predicts the log of each response's ratio to `alone`, the response if the centre had no surround.
        """
        output = self.encoder(inputs)
        return torch.cat([alone * output[:, : self._cells].exp(), output[:, self._cells :].sigmoid()], 1)


@no_grad_full_precision(gradients=True)
def fit_encoder(model: ThirdOrder, patches: Tensor, seed: int, progress: Callable[[float], None]) -> nn.Sequential:
    """Train an encoder to predict the model's responses and gates for some patches, by regression on its sampler.

    `progress` is called with the fraction of the work that is done. The first half is the sampling.
    """
    targets = _sample_targets(model, patches, seed, progress)
    generator = generator_for(seed)
    input_size, output_size = _encoder_sizes(model)
    encoder = make_perceptron([input_size, *_HIDDEN_SIZES, output_size], generator).to(targets)
    amortized = AmortizedModel(model, encoder)
    inputs, alone = amortized.inputs(model.checked_filters()(patches).float())
    cells = alone.shape[1]
    scales = torch.cat([targets[:, :cells] + 0.1 * model.response_scale, torch.ones_like(targets[:, cells:])], 1)
    # The inputs are whitened for the training, and that is folded into the first layer afterwards.
    mean = inputs.mean(0)
    covariance = torch.cov(inputs.T) + 1e-4 * torch.eye(input_size).to(inputs)
    whitening = torch.linalg.inv(torch.linalg.cholesky(covariance))
    inputs = (inputs - mean) @ whitening.T

    steps = len(patches) // 5
    optimizer = torch.optim.Adam(encoder.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        batch = torch.randint(len(inputs), (_BATCH_SIZE,), generator=generator)
        error = (amortized.decode(inputs[batch], alone[batch]) - targets[batch]) / scales[batch]
        optimizer.zero_grad()
        functional.smooth_l1_loss(error, torch.zeros_like(error), beta=0.02).backward()
        optimizer.step()
        schedule.step()
        progress(0.5 + (step + 1) / steps / 2)
    weight, bias = encoder.requires_grad_(False)[0].parameters()
    weight.copy_(weight @ whitening)
    bias.sub_(weight @ mean)
    return encoder.eval()


def _sample_targets(model: ThirdOrder, patches: Tensor, seed: int, progress: Callable[[float], None]) -> Tensor:
    """Return rough estimates of the responses and then the gates for some patches, as `[n, orientations + gates]`."""
    chunks = patches.split(_PATCHES_PER_SEED)
    tolerances = {"tolerance": _TARGET_TOLERANCE, "absolute_tolerance": _TARGET_TOLERANCE * model.response_scale}
    targets = []
    for number, chunk in enumerate(chunks):
        responses = model.estimate(
            chunk, method="importance", gates=True, seed=seed * len(chunks) + number, **tolerances
        )
        assert responses.gates is not None
        targets.append(torch.cat([responses.value, responses.gates], 1).float())
        progress((number + 1) / len(chunks) / 2)
    return torch.cat(targets)


def _encoder_sizes(model: ThirdOrder) -> tuple[int, int]:
    """Return the number of inputs and the number of outputs that an encoder for this model must have."""
    cells = len(model.orientations)
    gates = len(model.groups) - 1
    return 4 * gates + 1 + cells, cells + gates
