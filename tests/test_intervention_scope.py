"""An intervention acts in its own thread or task, and follows a stream through the state alone."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same, with_gradients
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import divnorm as dn
from divnorm import _hooks, lab

FRAMES = torch.rand(3, 6, 4, generator=torch.Generator().manual_seed(0)) + 0.5


def positive_linear():
    layer = nn.Linear(4, 4)
    nn.init.uniform_(layer.weight)
    return layer


NETWORKS = {
    "mechanism": lambda: (dn.Additive(), "output"),
    "signed": lambda: (dn.Additive(rectify=False), "output"),
    "sequential": lambda: (dn.Sequential(positive_linear(), dn.Additive()), "1"),
    "stateless": lambda: (dn.Sequential(positive_linear(), nn.ReLU()), "0"),
    "adapted": lambda: (dn.adapt(nn.Sequential(positive_linear(), nn.ReLU()), dn.Additive(), example=FRAMES), "0"),
}


def in_thread(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result()


@pytest.mark.parametrize("network", NETWORKS)
def test_other_threads_see_nothing_and_can_have_their_own(network):
    net, layer = NETWORKS[network]()
    usual = net(FRAMES)

    def doubled():
        with lab.rescale(net, layer, 2):
            return net(FRAMES)

    with lab.ablate(net, layer):
        assert_same([in_thread(partial(net, FRAMES)), in_thread(doubled)], [usual, 2 * usual], 1e-6)
        assert not net(FRAMES).any()
        assert not net.forward(FRAMES).any()


def test_tasks_see_only_blocks_that_are_theirs_and_open():
    net = dn.Sequential(nn.Identity())

    async def later():
        await asyncio.sleep(0)
        return net(FRAMES)

    async def main():
        outsider = asyncio.create_task(later())
        with lab.ablate(net, "0"):
            seen = await outsider
            survivor = asyncio.create_task(later())
        return seen, await survivor

    assert_same(asyncio.run(main()), [FRAMES] * 2, 0)


def test_blocks_may_end_in_any_order():
    net, first = dn.Sequential(nn.Identity()), ExitStack()
    first.enter_context(lab.rescale(net, "0", 2))
    with lab.rescale(net, "0", 4):
        assert torch.equal(net(FRAMES), 8 * FRAMES)
        first.close()
        assert torch.equal(net(FRAMES), 4 * FRAMES)
    assert torch.equal(net(FRAMES), FRAMES)


def test_a_measurement_in_another_thread_leaves_interventions_and_modes_alone():
    net = dn.Sequential(nn.Identity(), nn.Dropout())
    arrived, released = threading.Event(), threading.Event()

    def wait(*_):
        if threading.current_thread() is not threading.main_thread():
            arrived.set()
            released.wait(60)

    net[0].register_forward_hook(wait)
    with ThreadPoolExecutor(1) as pool, lab.ablate(net, "0"):
        fields = pool.submit(lab.receptive_fields, net, FRAMES, {"left": np.s_[:2]}, "0")
        arrived.wait(60)
        with lab.evaluating(net):
            silenced = net(FRAMES)
            released.set()
            assert fields.result()["0"]["left"].tolist() == [True, True, False, False]
            assert not net[1].training
    assert not silenced.any()
    assert net[1].training


COPIES = [dn.detach, copy.deepcopy, partial(tree_map, torch.clone), lambda x: pickle.loads(pickle.dumps(x))]
TIMED = [partial(lab.ablate, start=3, stop=5), partial(lab.clamp, start=1), partial(lab.freeze, start=3)]


@pytest.mark.parametrize("network", NETWORKS)
def test_any_copy_of_a_state_goes_on_where_it_was(network):
    net, layer = NETWORKS[network]()
    for intervention in TIMED[:2] if network == "stateless" else TIMED:
        with torch.no_grad(), intervention(net, None if intervention.func is lab.freeze else layer):
            whole, state = net(FRAMES), net.stream(FRAMES[:, :2])[1]
            net.stream(FRAMES[:, :1])
            for duplicate in COPIES:
                assert_same([net.stream(FRAMES[:, 2:], duplicate(state))[0]], [whole[:, 2:]], 1e-6)
            branch = tree_map(lambda x: x[[2, 0]].double(), state)
            assert_same([net.stream(FRAMES[[2, 0], 2:], branch)[0]], [whole[[2, 0], 2:]], 1e-6)


@pytest.mark.parametrize("network", NETWORKS)
def test_the_gradient_of_a_clamp_crosses_chunks_until_it_is_detached(network):
    net, layer = NETWORKS[network]()
    frames = FRAMES.clone().requires_grad_()
    with lab.clamp(net, layer):
        early, state = net.stream(frames[:, :2])
        cut = net.stream(frames[:, 2:], dn.detach(state))[0]
        streamed = torch.cat([early, net.stream(frames[:, 2:], state)[0]], 1)
        assert_same(with_gradients(streamed, frames), with_gradients(net(frames), frames), 1e-5)
    assert not with_gradients(cut, frames)[1][:, :2].any()


def test_a_state_outlives_its_block_and_starts_a_new_count_in_the_next():
    layer = dn.Additive()
    with lab.ablate(layer, "output", start=3):
        state = layer.stream(FRAMES[:, :2])[1]
        ahead = layer.stream(FRAMES[:, :3])[1]
        with pytest.raises(ValueError, match="different frames"):
            layer.stream(FRAMES, tree_map(lambda x, y: torch.cat([x[:1], y[1:]]), state, ahead))
    assert torch.equal(state.feedback, layer.stream(FRAMES[:, :2])[1].feedback)
    output, plain = layer.stream(FRAMES[:, 2:], state)
    assert type(plain) is layer.State
    assert_same([output], [layer(FRAMES)[:, 2:]], 1e-6)
    with lab.ablate(layer, "output", start=3):
        assert layer.stream(FRAMES[:, 2:], state)[0].any(2)[0].tolist() == [True, True, True, False]


class Stepping(dn.temporal.Temporal):
    """Streams its cell a frame at a time."""

    def __init__(self):
        super().__init__()
        self.cell = dn.Additive()

    def forward(self, frames, *, carry=None):
        state, outputs = carry and carry.state, []
        for frame in frames.split(1, 1):
            output, state = self.cell.stream(frame, state)
            outputs.append(output)
        if carry:
            carry.state = state
        return torch.cat(outputs, 1)


def test_a_stream_inside_a_stream_keeps_its_own_count():
    net = Stepping()
    expected = net(FRAMES) * torch.tensor([1, 1, 1, 0, 0, 1])[:, None]
    with lab.ablate(net, "cell", start=3, stop=5):
        early, state = net.stream(FRAMES[:, :2])
        assert_same([net(FRAMES), torch.cat([early, net.stream(FRAMES[:, 2:], state)[0]], 1)], [expected] * 2, 1e-6)


@pytest.mark.parametrize("net", [dn.Sequential(dn.Additive(beta=0)), Stepping()])
def test_a_warm_up_comes_before_frame_zero(net):
    name = next(name for name, _ in net.named_children())
    with lab.rescale(net, name, 2, stop=1), lab.ablate(net, name, start=2, stop=3):
        with _hooks.warm_up(1):
            first, state = net.stream(FRAMES[:, :1])
        with _hooks.warm_up(1):
            rest = net.stream(FRAMES[:, 1:], state)[0]
    assert_same([torch.cat([first, rest], 1)], [net(FRAMES) * torch.tensor([2, 2, 2, 1, 0, 1])[:, None]], 1e-6)


class Careless(nn.Module):
    """Ignores what its in-place activation returns, has it under two names, and has an attribute `stream`."""

    stream = "ventral"

    def __init__(self):
        super().__init__()
        self.act = self.act_again = nn.ReLU(inplace=True)

    def forward(self, x):
        x = x - 1
        self.act(x)
        return x


def test_habits_of_modules_do_not_defeat_an_intervention():
    net, frames = dn.Sequential(nn.Sequential(Careless()), nn.Identity()), FRAMES.clone().requires_grad_()
    for layers in "0.0", "0.0.act", "*.act*":
        with lab.rescale(net, layers, 3):
            assert_same(with_gradients(net(frames), frames), with_gradients(3 * (frames - 1).relu(), frames), 1e-6)
    assert_same([torch.tensor(dn.record(net, FRAMES, "0.0")["0.0"].values)], [(FRAMES - 1).relu()])
    assert not any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in net.modules())


def test_the_names_of_named_modules_serve_for_an_adapted_network():
    net = dn.adapt(nn.Sequential(nn.Sequential(positive_linear(), nn.ReLU())), dn.Additive(), example=FRAMES)
    names = [name for name, module in net.named_modules() if module is not net.adaptation]
    assert names == ["", "model", "model.0", "model.0.0", "model.0.1", "adaptation./0/1"]
    for name, recorded in dn.record(net, FRAMES, names).items():
        expected = net.model[0][0](FRAMES) if name == "model.0.0" else net(FRAMES)
        assert_same([torch.tensor(recorded.values)], [expected], 1e-6)
    with lab.freeze(net, "model.0"), lab.rescale(net, ["model.0.1", "0.1"], 2):
        assert_same([net(FRAMES)], [2 * net.model[0][0](FRAMES)], 1e-6)


def test_choices_that_would_change_nothing_are_refused():
    net = dn.Sequential(nn.Identity())
    for options, message in [
        ({"channels": [1.5]}, "whole numbers"),
        ({"channels": np.array([True, False])}, "has 4 channels, and the mask of channels has 2"),
        ({"where": np.s_[7:]}, "is empty"),
    ]:
        with pytest.raises(ValueError, match=message), lab.ablate(net, "0", **options):
            net(FRAMES)
    with lab.ablate(net, "0", where=np.array([True, True, False, False])[::-1], channels=range(3), start=1.0):
        assert net(FRAMES)[0, 1].bool().tolist() == [True, True, False, True]

    class Idle(Stepping):
        def forward(self, frames):
            return frames

    holder = nn.Sequential(Idle())
    with pytest.raises(ValueError, match="never ran"), lab.ablate(holder, "0.cell"):
        holder(FRAMES)


@pytest.mark.parametrize("intervention", [lab.ablate, lab.clamp, lab.freeze])
def test_a_start_that_no_sequence_reaches_is_refused(intervention):
    net = dn.Sequential(dn.Additive())
    late = intervention(net, "0", start=6)
    for run in net, partial(dn.record, net):
        with pytest.raises(ValueError, match=r"`start` is 6.* had 6 frames"), late:
            run(FRAMES)
    with late:  # A stream may go on later.
        assert_same([net.stream(FRAMES)[0]], [net(FRAMES)], 1e-6)
    longer = FRAMES.repeat(1, 2, 1)
    with late:
        changed = net(longer)
        net(FRAMES)
    assert (changed - net(longer)).abs().amax((0, 2)).gt(1e-6).tolist()[5::2] == [False, True, True, True]


def test_a_block_in_which_its_model_never_ran_is_refused():
    original = nn.Sequential(nn.ReLU())
    net = dn.adapt(original, dn.Additive(), example=FRAMES)
    for block in lab.ablate(original, "0"), lab.freeze(copy.deepcopy(net)):
        with pytest.raises(ValueError, match="never ran"), block:
            net(FRAMES)
    with lab.ablate(net, "0"):
        assert in_thread(partial(net, FRAMES)).any()


def test_an_intervention_can_be_entered_again_but_not_inside_itself():
    net = dn.Sequential(nn.Identity())
    block, state, outputs = lab.ablate(net, "0", start=3), None, []
    for chunk in FRAMES.split(2, 1):
        with block:
            output, state = net.stream(chunk, state)
        outputs.append(output)
    with block:
        with pytest.raises(RuntimeError, match="already acting"), block:
            pass
        assert_same([net(FRAMES), torch.cat(outputs, 1)], [FRAMES * (torch.arange(6) < 3)[:, None]] * 2, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_refused_where_it_would_lose_the_intervention(reentrant):
    net = dn.Sequential(nn.Identity())
    with lab.rescale(net, "0", 2), pytest.raises(RuntimeError, match="checkpointing"):
        checkpoint(net, FRAMES.clone().requires_grad_(), use_reentrant=reentrant)
    with lab.rescale(net, "0", 2), torch.no_grad():
        assert torch.equal(checkpoint(net, FRAMES, use_reentrant=False), 2 * FRAMES)


def test_an_intervention_reaches_into_a_part_that_was_compiled_before():
    block = nn.Sequential(positive_linear())
    compiled = torch.compile(lambda x: block(x), backend="eager")
    holder = nn.Sequential(block)
    holder.forward = compiled
    net = dn.Sequential(holder)
    usual = net(FRAMES)
    with lab.rescale(net, "0.0.0", 2):
        assert_same([net(FRAMES)], [2 * usual], 1e-6)
