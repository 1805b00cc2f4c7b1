"""Reference computations that share no code with the package's kernels, and the comparisons with them."""

import copy
import subprocess
import sys

import torch

import divnorm as dn


def frame_by_frame(network, frames):
    """Run a network as the thesis does: all of it in a Python loop, one contiguous frame at a time."""
    states, outputs = {}, []
    with dn.reference_loop():
        for frame in frames.unbind(1):
            x = _contiguous_copy(frame)
            for position, layer in enumerate(network):
                if isinstance(layer, dn.Mechanism):
                    response, states[position] = layer.stream(x[:, None], states.get(position))
                    x = _contiguous_copy(response[:, 0])
                else:
                    x = _contiguous_copy(layer(x))
            outputs.append(x)
    return torch.stack(outputs, 1)


def _contiguous_copy(values):
    """Copy the values, and later their gradient, into the usual order, in which torch's norms are always right."""
    return values.flatten().clone().view(values.shape)


def with_gradients(output, *sources):
    """Return an output and its gradients, under weights that are the same on every call."""
    weights = torch.randn(output.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    inputs = [x for x in sources if x.requires_grad]
    return [
        output,
        *torch.autograd.grad(output, inputs, weights.to(output.dtype).to(output.device), materialize_grads=True),
    ]


def assert_same(actual, expected, tolerance=1e-9):
    """Assert that each tensor is within `tolerance` of the largest number in its counterpart."""
    for ours, theirs in zip(actual, expected, strict=True):
        scale = max(float(theirs.detach().nan_to_num().abs().max()), 1e-3) if theirs.numel() else 1
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)


def assert_layer_matches_loop(layer, drive, tolerance=1e-9):
    fast = with_gradients(layer(drive), drive, *layer.parameters())
    with dn.reference_loop():
        assert_same(fast, with_gradients(layer(drive), drive, *layer.parameters()), tolerance)


def assert_network_matches_loop(network, frames, *, last=False, tolerance=1e-9):
    twin = copy.deepcopy(network)
    expected = frame_by_frame(twin, frames)
    assert_same(
        with_gradients(network(frames, last=last), frames, *network.parameters()),
        with_gradients(expected[:, -1] if last else expected, frames, *twin.parameters()),
        tolerance,
    )
    assert_same([x.double() for x in network.buffers()], [x.double() for x in twin.buffers()], tolerance)


def python(code, **options):
    """Run some code in a new process, and return what it prints."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def integral_over_plane(log_prob, points):
    """Integrate an even density in two dimensions, on a grid that is fine near the axes."""
    log_size = torch.linspace(-13, 4.5, points, dtype=torch.float64)
    k = torch.cartesian_prod(log_size.exp(), torch.cat([log_size.exp(), -log_size.exp()]))
    return 2 * float((log_prob(k).exp() * k.prod(1).abs()).sum() * (log_size[1] - log_size[0]) ** 2)
