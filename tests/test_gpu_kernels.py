"""The Triton kernels agree with the reference loop, in Triton's interpreter and on a GPU if there is one."""

import copy
import itertools
import math

import pytest
import torch
from helpers import assert_layer_matches_loop, assert_network_matches_loop, assert_same, with_gradients
from test_own_mechanism import FUSED, Custom
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import divnorm as dn
from divnorm._kernels.simd import OPERATIONS
from divnorm._kernels.triton import launch

BOTH_WAYS = ["scan_forward", "scan_backward"]


def drive_of(device, *shape, dtype=torch.float64):
    return (0.3 * torch.randn(shape, dtype=torch.float64)).to(device, dtype).requires_grad_()


@pytest.mark.parametrize(
    "layer",
    [
        dn.Additive(),
        dn.Divisive(),
        dn.Divisive(exponent=2, delay=1, rectify=False),
        dn.PowerLaw(),
        dn.DelayedNormalization(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_each_mechanism_matches_the_loop(layer, gpu, triton_launches):
    assert_layer_matches_loop(copy.deepcopy(layer).to(gpu), drive_of(gpu, 1, 11, 5, dtype=torch.float32), 2e-5)
    assert triton_launches == BOTH_WAYS


@pytest.mark.parametrize(
    ("shape", "axis", "order"),
    [
        ((2, 1), None, (0, 1)),
        ((1, 23, 3), None, (0, 1, 2)),
        ((2, 3, 7, 45), None, (3, 1, 0, 2)),
        ((2, 3, 3, 10, 27), 2, (0, 1, 2, 3, 4)),
        ((2, 2, 35, 3, 3), 2, (0, 1, 3, 4, 2)),
        ((2, 3, 2, 3, 5), 3, (0, 1, 2, 3, 4)),
        ((2, 3, 300), 2, (0, 1, 2)),
    ],
)
def test_shapes_layouts_and_channels_match_the_loop(shape, axis, order, gpu):
    drive = drive_of(gpu, *(shape[i] for i in order)).permute(*(order.index(i) for i in range(len(shape))))
    layer = dn.Additive(channels=axis and shape[axis], channel_dim=axis or 2).double()
    layer.alpha = torch.rand_like(layer.alpha)
    assert_layer_matches_loop(layer.to(gpu), drive)


def signed(function):
    layer = Custom(function)
    layer.takes_signed_drive = True
    return layer


# With `FUSED`, these use every operation.
AT_EDGES = {
    "extremes": lambda x, y: [x.maximum(y), x.minimum(y), x.clamp(y, y + 1), x.clamp_min(y), x.clamp_max(y)],
    "kinks": lambda x, y: [x.relu(), x.abs(), x.sign(), F.leaky_relu(x), x.clamp(-1, 1)],
    "comparisons": lambda x, y: [x < y, x <= y, x > y, x >= y, x == y, x != y, x.isnan()],
    "logic": lambda x, y: [x.logical_and(y), x.logical_or(y), x.logical_not(), ~(x > y), (x > 0) | (y > 0)],
    "writes": lambda x, y: [x.clone().copy_(y), x.clone().fill_(math.inf), x.masked_fill(y > 0, math.nan)],
    "roots": lambda x, y: [x.sqrt(), x.rsqrt(), x.reciprocal(), x / y, x**3],
}


@pytest.mark.parametrize("name", FUSED)
def test_a_users_step_matches_the_loop(name, gpu, triton_launches):
    layer = Custom(FUSED[name], channels=7).to(gpu)
    assert_layer_matches_loop(layer, drive_of(gpu, 1, 3, 7, dtype=torch.float32), 2e-5)
    assert triton_launches == BOTH_WAYS


def edge_layers(name):
    """Yield layers whose last response is one of the named functions of that frame and the one before."""
    for number in range(len(AT_EDGES[name](torch.ones(1), torch.ones(1)))):
        yield signed(lambda x, g, a, n=number: AT_EDGES[name](x, 4 * g)[n].to(x.dtype) * a)


@pytest.mark.parametrize("name", AT_EDGES)
def test_nan_infinity_and_ties_are_torchs(name, gpu, triton_launches):
    special = [0, 1, -1, 0.5, math.inf, -math.inf, math.nan]
    drive = torch.tensor([*itertools.product(special, repeat=2)]).T[None].to(gpu).requires_grad_()
    for layer in edge_layers(name):
        triton_launches.clear()
        ours = with_gradients(layer.to(gpu)(drive), drive)
        with dn.reference_loop():
            expected = with_gradients(layer(drive), drive)
        torch.testing.assert_close(ours[0], expected[0], equal_nan=True)
        # Where a loop leaves a gradient out, a kernel multiplies by zero, which differs if the factor is not finite.
        finite = expected[0].isfinite().all(1) & drive.isfinite().all(1)
        torch.testing.assert_close(ours[1].mT[finite], expected[1].mT[finite])
        assert triton_launches == BOTH_WAYS


def test_those_steps_use_every_operation(monkeypatch):
    layers = [*map(Custom, FUSED.values()), *(layer for name in AT_EDGES for layer in edge_layers(name))]
    traces = []

    def spy(plan, inputs):
        traces.append(plan.traced)
        raise InterruptedError  # Nothing needs to be compiled.

    monkeypatch.setattr("divnorm._kernels.scan.ElementwiseLaunch", spy)
    for layer in layers:
        with pytest.raises(InterruptedError):
            layer(torch.ones(1, 2))
    names = {x.name for traced in traces for x in (*traced.forward.operations, *traced.backward.operations)}
    assert names == {*OPERATIONS}


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sqrt"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-14)])
def test_elementary_functions_are_accurate_over_their_whole_range(name, dtype, tolerance, gpu):
    sizes = torch.cat([torch.logspace(-42, 37, 120, dtype=dtype), torch.linspace(0, 80, 120, dtype=dtype)])
    x = torch.cat([sizes, -sizes, torch.tensor([1, -1, math.inf, -math.inf, math.nan], dtype=dtype)]).to(gpu)
    ours = signed(lambda x, g, a: getattr(torch, name)(x)).to(gpu)(x[None, None])[0, 0]
    expected = getattr(torch, name)(x.double()).to(dtype)
    torch.testing.assert_close(ours, expected, rtol=tolerance, atol=4 * torch.finfo(dtype).tiny, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pooled", [False, True])
def test_half_precision_keeps_its_type_and_a_float32_state(dtype, pooled, gpu):
    network = dn.Sequential(dn.Additive(0.999), *[nn.MaxPool2d(2)] * pooled).to(gpu)
    drive = drive_of(gpu, 1, 12, 3, 2, 2, dtype=dtype)
    wide = drive.detach().float().requires_grad_()
    with torch.autocast(gpu.type, dtype):
        response, state = network.stream(drive)
    with dn.reference_loop():
        expected, expected_state = network.stream(wide)
    ours = with_gradients(response, drive, *network.parameters())
    theirs = with_gradients(expected.to(dtype), wide, *network.parameters())
    assert [x.dtype for x in ours] == [dtype, dtype, torch.float32, torch.float32]
    assert_same([x.float() for x in ours[:2]], [x.float() for x in theirs[:2]], torch.finfo(dtype).eps)
    assert_same([*ours[2:], *state.layers[0]], [*theirs[2:], *expected_state.layers[0]], 1e-5)


@pytest.mark.parametrize(
    ("window", "image", "channels", "last"),
    [((2, 2), (8, 8), None, False), ((2, 2), (7, 9), 3, True), ((3, 1), (9, 4), 3, False)],
)
def test_a_network_with_a_fused_pool_matches_the_loop(window, image, channels, last, gpu, triton_launches):
    layers = nn.Conv2d(1, 3, 3), dn.Divisive(channels=channels), nn.MaxPool2d(window), nn.Conv2d(3, 2, 2), nn.ReLU()
    frames = torch.rand(2, 3, 1, *image).double().repeat_interleave(torch.tensor([2, 1, 2]), 1)
    assert_network_matches_loop(dn.Sequential(*layers).double().to(gpu), frames.to(gpu), last=last)
    assert triton_launches == BOTH_WAYS


def test_the_pool_takes_the_first_of_equals_and_any_nan(gpu):
    network = dn.Sequential(dn.Additive(), nn.MaxPool2d(2)).double().to(gpu)
    drive = torch.randint(3, (1, 2, 2, 6, 6)).double().to(gpu).requires_grad_()
    assert_network_matches_loop(network, drive)
    with torch.no_grad():
        drive[0, 0, 1, 2, 3] = math.nan
        assert network(drive).isnan().nonzero().tolist() == [[0, 0, 1, 1, 1], [0, 1, 1, 1, 1]]


@pytest.mark.parametrize("pooled", [False, True])
def test_chunks_match_the_whole_loop_in_value_and_gradient(pooled, gpu):
    network = dn.Sequential(dn.Additive(), *[nn.MaxPool2d(2)] * pooled).double().to(gpu)
    drive, state, parts = drive_of(gpu, 2, 14, 2, 2, 2), None, []
    for chunk in drive.split([2, 11, 1], 1):
        response, state = network.stream(chunk, state)
        parts.append(response)
    ours = with_gradients(torch.cat(parts, 1), drive, *network.parameters())
    with dn.reference_loop():
        assert_same(ours, with_gradients(network(drive), drive, *network.parameters()))
        expected = with_gradients(network.stream(drive[:, :3])[1].layers[0].feedback, drive)
    assert_same(with_gradients(network.stream(drive[:, :3])[1].layers[0].feedback, drive), expected)


@pytest.mark.parametrize("reduce", ["channels", "magnitude"])
def test_the_pools_kernel_gives_a_recording_its_means(reduce, gpu, triton_launches):
    network = dn.Sequential(dn.Additive(rectify=False), nn.MaxPool2d(2)).to(gpu)
    frames = torch.randn(1, 7, 3, 6, 50)
    ours = dn.record(network, frames, reduce=reduce)["0"]
    with dn.reference_loop():
        assert ours.to_numpy() == pytest.approx(dn.record(network, frames, reduce=reduce)["0"].to_numpy(), abs=1e-6)
    assert triton_launches == ["scan_forward"]


def test_a_state_at_rest_and_no_parameters(gpu):
    class Halving(dn.Mechanism):
        State = type("State", (dn.Additive.State,), {"_field_defaults": {"feedback": 1.0}})

        def step(self, drive, state, p):
            return drive * state.feedback, self.State(state.feedback / 2 + state.response, state.feedback * drive)

    assert_layer_matches_loop(Halving(), drive_of(gpu, 1, 12, 3))


def test_normalization_and_an_adapted_model_match_the_loop(gpu, triton_launches):
    assert_layer_matches_loop(dn.Normalization(3).double().to(gpu), drive_of(gpu, 2, 3, 4, 4))
    frames = drive_of(gpu, 2, 3, 4)
    adapted = dn.adapt(nn.Sequential(nn.Linear(4, 5), nn.ReLU()).double().to(gpu), dn.Additive(), example=frames)
    with torch.no_grad():  # Without gradients, the kernel works in place.
        ours = adapted(frames)
        with dn.reference_loop():
            assert_same([ours], [adapted(frames)])
    assert triton_launches == ["scan_forward"]


def test_checkpointing_and_second_derivatives(gpu):
    layer, drive = dn.Divisive().double().to(gpu), drive_of(gpu, 1, 9, 3)

    def curvature():
        (gradient,) = torch.autograd.grad(layer(drive).sum(), drive, create_graph=True)
        return with_gradients(gradient, drive, *layer.parameters())

    ours = [*curvature(), *with_gradients(checkpoint(layer, drive, use_reentrant=False), drive)]
    with dn.reference_loop():
        assert_same(ours, [*curvature(), *with_gradients(layer(drive), drive)])


def test_more_programs_than_one_launch_takes(gpu, monkeypatch, triton_launches):
    monkeypatch.setattr(launch, "_MAX_PROGRAMS_PER_LAUNCH", 2)
    assert_layer_matches_loop(dn.Additive().double().to(gpu), drive_of(gpu, 3, 2, 4))
    assert len(triton_launches) == 4


@pytest.mark.parametrize("shape", [(5, 2, 1 << 28), (1, 2, (1 << 31) + 512)])
def test_offsets_beyond_two_to_the_31_in_the_interpreter(shape, interpreter, unchecked, monkeypatch):
    """Only the last Triton program is run, so almost none of this memory is touched."""
    run = launch._run
    monkeypatch.setattr(
        launch, "_run", lambda f, programs, warps, *a, **_: run(f, 1, warps, *a[:-3], programs - 1, *a[-2:])
    )
    layer, corner = dn.Additive(learn=False), (slice(-1, None), slice(None), slice(-64, None))
    try:
        drive, seed = (torch.empty(shape, dtype=torch.float16) for _ in range(2))
    except RuntimeError:
        pytest.skip("this machine will not reserve so much memory")
    drive[corner], seed[corner] = torch.rand(1, 2, 64), torch.rand(1, 2, 64)
    response, small = layer(drive.requires_grad_()), drive.detach()[corner].requires_grad_()
    ours = response.detach()[corner], torch.autograd.grad(response, drive, seed)[0][corner]
    with dn.reference_loop():
        assert_same(ours, [layer(small), *torch.autograd.grad(layer(small), small, seed[corner])], 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("pooled", [False, True])
def test_a_tensor_beyond_two_to_the_31(pooled):
    if torch.cuda.mem_get_info()[0] < 36 << 30:
        pytest.skip("needs 36 GiB of free GPU memory")
    network, copies = dn.Sequential(dn.Additive(), *[nn.MaxPool2d(2)] * pooled).cuda(), 820
    one = torch.rand(1, 20, 64, 64, 32, device="cuda", dtype=torch.bfloat16)
    results = []
    for drive in one, one.repeat(copies, 1, 1, 1, 1):
        response = network(drive.requires_grad_().movedim(-1, 2))
        gradients = torch.autograd.grad(response, [drive, *network.parameters()], torch.ones_like(response))
        results.append(
            [response.detach()[-1].clone(), gradients[0][-1].clone(), *(x / len(drive) for x in gradients[1:])]
        )
    assert drive.numel() > 1 << 31
    assert_same(*results, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [None, 32])
@pytest.mark.parametrize("pooled", [False, True])
def test_at_full_size_gradients_are_accurate_and_repeat_exactly(channels, pooled):
    network = dn.Sequential(dn.Additive(channels=channels), *[nn.MaxPool2d(2)] * pooled).cuda()
    drive = torch.randint(64, (16, 20, 32, 52, 52), device="cuda").div(64).requires_grad_()  # exact in float32
    first, again = (with_gradients(network(drive), drive, *network.parameters()) for _ in range(2))
    assert all(map(torch.equal, first, again))
    wide, twin = drive.detach().double(), copy.deepcopy(network).double()
    ours = torch.autograd.grad(network(drive).sum(), [*network.parameters()])
    with dn.reference_loop():
        assert_same([x.double() for x in ours], torch.autograd.grad(twin(wide).sum(), [*twin.parameters()]), 1e-4)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_torch_compile_keeps_the_kernels(triton_launches):
    layer, drive = dn.Additive().cuda(), drive_of("cuda", 2, 5, 8, dtype=torch.float32)
    expected = with_gradients(layer(drive), drive)
    triton_launches.clear()
    assert_same(with_gradients(torch.compile(layer)(drive), drive), expected)
    assert triton_launches == BOTH_WAYS
