"""A network gives what the loop over frames gives, whatever optimizations it uses."""

import copy
import pickle

import pytest
import torch
from helpers import assert_network_matches_loop, assert_same, frame_by_frame, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import divnorm as dn
from divnorm.temporal.networks import noise_network, novel_object_network


def video(*frame, runs=(3, 1, 2), dtype=torch.float64):
    """Return three sequences, in which frames repeat at different times."""
    stills = torch.rand(3, len(runs), *frame, dtype=dtype)
    return torch.stack([x.repeat_interleave(torch.tensor(runs).roll(i), 0) for i, x in enumerate(stills)])


def small_network(*first):
    layers = (
        nn.Conv2d(2, 8, 3),
        *first,
        dn.Additive(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 4, 2),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )
    return dn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)).double()


@pytest.mark.parametrize("make_layer", [lambda: None, dn.Additive, dn.Divisive])
def test_the_thesis_networks_match_the_loop(make_layer, two_threads):
    assert_network_matches_loop(novel_object_network(make_layer()).double().eval(), video(1, 56, 56))
    assert_network_matches_loop(
        noise_network(make_layer()).double().eval(), video(3, 32, 32, runs=(1, 1, 1)), last=True
    )


def test_float32_matches_the_loop():
    network, frames = noise_network(dn.Additive(), (1, 28, 28)).eval(), video(1, 28, 28, dtype=torch.float32)
    assert_network_matches_loop(network, frames, tolerance=1e-4)


@pytest.mark.parametrize(("shape", "flattened"), [((1, 28, 28), 128), ((3, 32, 32), 576)])
def test_the_noise_networks_have_the_thesis_sizes(shape, flattened):
    assert noise_network(None, shape)[-2].in_features == flattened


@settings(max_examples=30)
@given(data=st.data())
def test_any_geometry_matches_the_loop(data):
    def pair(most, least=1):
        return data.draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    inputs, channels = (data.draw(st.sampled_from(sizes)) for sizes in ([1, 3, 16, 41], [1, 5, 8, 16, 37]))
    convolution = nn.Conv2d(inputs, channels, pair(5), pair(2), pair(2, 0), bias=data.draw(st.booleans()))
    middle = data.draw(st.sampled_from([nn.ReLU(), dn.Additive(), dn.Divisive(channels=channels)]))
    network = dn.Sequential(convolution, middle, nn.MaxPool2d(pair(3))).double()
    convolution.weight.requires_grad_(data.draw(st.booleans()))
    frames = video(inputs, *pair(17, 10))
    frames.requires_grad_(data.draw(st.booleans()) or not any(x.requires_grad for x in network.parameters()))
    assert_network_matches_loop(network, frames, last=data.draw(st.booleans()))


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2),
        nn.MaxPool2d(2, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d(2, dilation=2),
    ],
)
def test_pools_without_a_kernel_match_the_loop(pool):
    network = dn.Sequential(nn.Conv2d(2, 4, 3), dn.Additive(), pool, nn.Conv2d(4, 4, 1), nn.ReLU(), pool)
    assert_network_matches_loop(network.double(), video(2, 11, 11))


def test_parameters_that_vary_within_a_window_match_the_loop():
    layer = dn.Additive(beta=torch.arange(6.0), channels=6, channel_dim=-1)
    assert_network_matches_loop(dn.Sequential(nn.Conv2d(2, 6, 3), layer, nn.MaxPool2d(2)).double(), video(2, 8, 8))


def test_ties_in_a_pool_go_to_the_same_unit_as_in_torch():
    frames = torch.ones(2, 3, 2, 12, 12, dtype=torch.float64, requires_grad=True)
    assert_network_matches_loop(small_network(), frames)


def test_the_fast_path_is_on_by_default_and_convolves_a_repeated_frame_once(launches):
    small_network()(video(2, 12, 12)).sum().backward()
    assert [name for name, _ in launches] == [
        "kernels.forward",
        "conv_pool.pool",
        "conv_pool.backward",
        "kernels.backward",
    ]
    assert launches[0][1]["source"].shape == (9, 2, 12, 12)
    assert launches[0][1]["response"].shape == (18, 5, 5, 8)


def test_a_change_in_one_pixel_is_not_a_repeat():
    frames = video(2, 12, 12, runs=(6,))
    frames[1, 3, 1, 5, 7] += 0.5
    assert_network_matches_loop(small_network(), frames)


def test_repeated_frames_get_their_own_gradients():
    assert_network_matches_loop(small_network(), video(2, 12, 12).requires_grad_())


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("training", "tracking"), [(True, True), (False, True), (False, False)])
def test_batch_norm_runs_frame_by_frame(training, tracking, last):
    network = small_network(nn.BatchNorm2d(8, track_running_stats=tracking)).append(nn.BatchNorm1d(3).double())
    assert_network_matches_loop(network.train(training), video(2, 12, 12), last=last)


def test_dropout_is_drawn_anew_for_each_repeated_frame():
    output = dn.Sequential(nn.Identity(), nn.Dropout(0.5))(torch.ones(1, 2, 10_000))
    assert (output[0, 0] == output[0, 1]).float().mean().item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("position", range(8))
@pytest.mark.parametrize("last", [False, True])
def test_a_hook_sees_every_frame(position, last):
    network, frames, seen = small_network(), video(2, 12, 12), []
    expected = frame_by_frame(network[: position + 1], frames)
    network[position].register_forward_hook(lambda module, inputs, output: seen.append(output))
    network(frames, last=last)
    assert_same(seen, [expected if position == 1 else expected.flatten(0, 1)])


def test_hooks_of_every_kind_are_called_and_obeyed():
    network, frames, seen = small_network(), video(2, 12, 12), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        network(frames)
    assert seen == [*network, network]
    network[1].register_forward_pre_hook(lambda module, inputs: 0 * inputs[0])
    network[3].register_full_backward_hook(lambda module, _, gradients: seen.append(len(gradients[0])))
    output = network(frames)
    output.sum().backward()
    assert seen[-1] == 18
    assert_same([output], [output[:1, :1].expand_as(output)])


def test_unknown_layers_get_every_frame_in_the_usual_layout():
    class Noisy(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1) + torch.rand(len(x), 1)

    output = dn.Sequential(nn.Conv2d(2, 4, 3), Noisy()).double()(video(2, 5, 5, runs=(2,)))
    assert (output[:, 0] != output[:, 1]).all()


def test_containers_nest():
    flat, frames = small_network(), video(2, 12, 12)
    nested = dn.Sequential(nn.Sequential(*flat[:1]), dn.Sequential(*flat[1:4]), nn.Sequential(*flat[4:]))
    assert_same([nested(frames)], [flat(frames)])


@pytest.mark.parametrize("size", [12, 13])
def test_chunks_match_the_whole(size):
    network, frames = small_network(dn.Divisive(channels=8)), video(2, size, size)
    state, parts = None, []
    for chunk in frames.split([2, 1, 3], 1):
        output, state = network.stream(chunk, state)
        parts.append(output)
    whole = with_gradients(network(frames), *network.parameters())
    assert_same(with_gradients(torch.cat(parts, 1), *network.parameters()), whole)
    with dn.reference_loop():
        expected = network.stream(frames)[1]
    assert_same(
        [x for layer in dn.detach(state).layers for x in layer],
        [x for layer in expected.layers for x in layer],
    )


def test_samples_never_affect_each_other_and_no_frame_sees_the_future():
    network, frames = small_network(), video(2, 12, 12)
    assert_same([network(frames[2:, :4])], [network(frames)[2:, :4]])


def test_nan_comes_out():
    frames = video(2, 12, 12)
    frames[1, 2:4, 0, 4, 4] = torch.nan
    assert small_network()(frames).isnan().any(-1).tolist() == [
        [False] * 6,
        [False] * 2 + [True] * 4,
        [False] * 6,
    ]


@pytest.mark.parametrize("input_gradient", [False, True])
def test_second_derivatives_match_the_loop(input_gradient):
    network, frames = small_network(), video(2, 12, 12).requires_grad_(input_gradient)

    def curvature(output):
        gradients = torch.autograd.grad(output.square().sum(), [*network.parameters()], create_graph=True)
        return with_gradients(sum(g.square().sum() for g in gradients), frames, *network.parameters())

    assert_same(curvature(network(frames)), curvature(frame_by_frame(network, frames)))


def test_autocast_matches_the_loop():
    network, frames = small_network().float(), video(2, 12, 12, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = network(frames), frame_by_frame(network, frames)
    assert output.dtype == torch.bfloat16
    assert_same(with_gradients(output, *network.parameters()), with_gradients(expected, *network.parameters()), 0.05)


def test_copies_layouts_and_empty_input():
    network, frames = small_network(), video(2, 12, 12)
    expected = network(frames)
    for twin in (
        copy.deepcopy(network).to(memory_format=torch.channels_last),
        pickle.loads(pickle.dumps(network)),
    ):
        assert_same([twin(frames.mT.contiguous().mT)], [expected])
    assert network[:3](frames).is_contiguous()
    assert network(frames[:0]).shape == (0, 6, 3)
    assert network(frames[:, :0]).shape == (3, 0, 3)
    assert_network_matches_loop(network, frames[:, :1].expand(-1, 4, -1, -1, -1))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="still images"):
        dn.Sequential(nn.Conv2d(2, 1, 3))(torch.rand(1, 2, 5, 5))
    with pytest.raises(TypeError, match="holds a mechanism"):
        dn.Sequential(nn.ModuleList([dn.Additive()]))(torch.rand(1, 2, 5))
    with pytest.raises(TypeError, match="keep the batch axis"):
        dn.Sequential(nn.Flatten(0))(torch.rand(1, 2, 5))
    with pytest.raises(TypeError, match="stream returned"):
        small_network().stream(video(2, 12, 12), (None,))


@pytest.mark.parametrize("time", [1, 3])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_of_a_single_sequence_has_the_right_gradients(time, training):
    network = dn.Sequential(nn.Conv2d(2, 4, 3), dn.Additive(), nn.BatchNorm2d(4)).double().train(training)
    network[1].register_forward_hook(lambda module, inputs, output: output.view(len(output), -1).view_as(output))
    assert_network_matches_loop(network, video(2, 8, 8)[:1, :time])
    network[1]._forward_hooks.clear()
    assert_network_matches_loop(network, video(2, 8, 8)[:1, :time])


def test_sums_and_repeats_of_networks_are_networks():
    ours, plain = dn.Sequential(dn.Additive()), nn.Sequential(nn.Softmax(1))
    assert {type(x) for x in (ours + plain, plain + ours, ours * 2, 2 * ours, ours[:1])} == {dn.Sequential}


def test_a_vectorized_jacobian_matches_the_loop():
    network, frames = small_network(), video(2, 12, 12)[:1, :2]
    expected = torch.autograd.functional.jacobian(lambda x: frame_by_frame(network, x), frames)
    assert_same([torch.autograd.functional.jacobian(network, frames, vectorize=True)], [expected])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "function",
    [lambda self, x: x / x.max(), lambda self, x: x - x.mean(0), lambda self, x: x - self.training * x.mean()],
)
def test_a_users_layer_that_mixes_the_batch_does_not_see_the_future(function, training):
    network = small_network(type("Mixing", (nn.Module,), {"forward": function})()).train(training)
    assert_network_matches_loop(network, video(2, 12, 12))


@pytest.mark.parametrize("adapted", [False, True])
def test_mixing_behind_a_gain_that_starts_at_zero_is_found(adapted):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return x - self.gain * x.mean(0)

    frames, network = torch.rand(2, 4, 3), dn.Sequential(Gated(), dn.Additive())
    if adapted:
        network = dn.adapt(nn.Sequential(Gated(), nn.ReLU()), dn.Additive(), example=frames)
    network(frames)
    gain = next(x for name, x in network.named_parameters() if name.endswith("gain"))
    assert gain == 0
    nn.init.ones_(gain)
    assert_same([network(frames)], [dn.Additive()(frames - frames.mean(0))], 1e-6)


class Scaled(nn.Module):
    """A user's layer that subtracts the mean of its batch, if it is switched to."""

    def __init__(self, centres):
        super().__init__()
        self.centres = centres
        self.gain = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def forward(self, x):
        return self.gain * (x - x.mean(0) if self.centres else x)


@pytest.mark.parametrize(("centres", "batches"), [(True, [3] * 6), (False, [18])])
def test_a_users_layer_with_a_hook_is_tried_where_the_hook_cannot_see(centres, batches):
    layer, frames, seen = Scaled(centres), video(4), []
    expected = frame_by_frame([layer], frames)
    layer.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    assert_same([dn.Sequential(layer)(frames)], [expected])
    assert seen == batches


def test_a_layer_that_cannot_be_tried_gets_one_frame_at_a_time():
    frames = video(4)
    expected = 2 * (frames - frames.mean(0))
    assert_same([torch.vmap(dn.Sequential(Scaled(True)))(frames[None])[0]], [expected])
    gradient = torch.func.grad(lambda x: dn.Sequential(Scaled(True))(x)[:, 0].square().sum())(frames)
    assert gradient[:, 0].any()
    assert not gradient[:, 1:].any()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_same([dn.Sequential(Scaled(True))(frames)], [expected])
    replaced = nn.Identity()
    replaced.forward = lambda x: 2 * (x - x.mean(0))
    assert_same([dn.Sequential(replaced)(frames)], [expected])


def test_a_layer_that_is_switched_to_mixing_is_tried_again():
    network, frames = dn.Sequential(Scaled(False)), video(4)
    network(frames)
    network[0].centres = True
    assert_same([network(frames)], [2 * (frames - frames.mean(0))])


class Remembering(nn.Module):
    """A user's layer that keeps a memory between its calls, as one written for a loop over frames does."""

    def __init__(self, update):
        super().__init__()
        self.update = update
        self.memory = 0

    def forward(self, x):
        output, self.memory = self.update(x, self.memory)
        return output


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "update",
    [
        lambda x, previous: (x - previous, x),
        lambda x, voltage: (x * (voltage + x > 2.5), voltage + x),
        lambda x, count: (x * count, count + 1),
        lambda x, nothing: (x + x.flip(0), nothing),
    ],
    ids=["difference", "threshold", "count", "mixup"],
)
def test_a_users_layer_with_a_memory_or_a_flipped_batch_gets_one_frame_at_a_time(update, training):
    frames = video(4)
    network = dn.Sequential(Remembering(update)).train(training)
    assert "one frame at a time" in str(network.plan(frames))
    assert_same([network(frames)], [frame_by_frame([Remembering(update)], frames)])


def test_a_users_layer_with_noise_or_a_constant_cache_is_still_folded():
    for update in lambda x, nothing: (x + torch.randn_like(x), nothing), lambda x, grid: (x, torch.arange(4)):
        assert "one frame at a time" not in str(dn.Sequential(Remembering(update)).plan(video(4)))


def test_torchs_layers_along_the_batch_do_not_see_the_future():
    block, frames = nn.Sequential(nn.Softmax(0)), video(2, 2)
    block.register_forward_hook(lambda *_: None)
    for layer in block, nn.Softmax2d():
        assert_same([dn.Sequential(layer)(frames)], [frames.softmax(0)])


def test_a_lone_sequence_may_be_squeezed_by_a_layer_that_cannot_be_tried():
    network = dn.Sequential(type("Squeeze", (nn.Module,), {"forward": lambda self, x: x.squeeze()})())
    frames = video(4, 1)[:1]
    assert_same([torch.vmap(network)(frames[None])[0]], [frames[..., 0]])


def test_the_printed_plan_is_the_one_that_runs(launches):
    network, frames = small_network(), video(2, 12, 12)
    plan = network.plan(frames, last=True)
    assert str(plan).splitlines() == [
        "0 (Conv2d), 1 (Additive), 2 (MaxPool2d): share one kernel. "
        "Repeated frames are computed once (9 of 18 are new).",
        "3 (Conv2d), 4 (ReLU), 5 (MaxPool2d): share one kernel. Only the last frame is computed.",
        "6 (Flatten): plain torch, because it has no kernel. Only the last frame is computed.",
        "7 (Linear): plain torch, because it has no kernel. Only the last frame is computed.",
    ]
    launches.clear()
    network(frames, last=True)
    assert len(launches) == 2
    assert len(launches[0][1]["source"]) == 9
    assert len(launches[0][1]["response"]) == 3


def test_a_plan_says_why_layers_share_no_kernel():
    def reasons(network, frames, **options):
        return {",".join(x.layers): x.description for x in network.plan(frames, **options).stages}

    network, frames = small_network(), video(2, 12, 12)
    assert "input needs gradients" in reasons(network, frames.clone().requires_grad_())["0"]
    assert "last row or column" in reasons(network, video(2, 13, 13), stream=True)["2"]
    with dn.reference_loop():
        assert reasons(network, frames)["1"].startswith("a Python loop over the frames, because kernels are off")
    network[1].register_forward_hook(lambda *_: None)
    assert reasons(network, frames)["1"] == "a kernel of its own, because it has a hook."

    nested = dn.Sequential(nn.Sequential(nn.Identity(), Scaled(True)), dn.Sequential(dn.PooledDivisive()))
    assert reasons(nested, frames) == {
        "0.0": "plain torch, because it has no kernel. Repeated frames are computed once (9 of 18 are new).",
        "0.1": "plain torch, one frame at a time, because it mixes the samples of a batch.",
        "1.0": "a kernel of its own, because it couples units.",
    }


def test_a_plan_leaves_the_statistics_and_the_generator_alone():
    network, frames = small_network(nn.BatchNorm2d(8), nn.Dropout()), video(2, 12, 12)
    before = copy.deepcopy(network.state_dict())
    generator = torch.get_rng_state()
    assert "one frame at a time" in str(network.plan(frames))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
