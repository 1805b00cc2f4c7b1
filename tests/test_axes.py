"""Batch, time and channels are found by probing. Every length here is 4, so that no length gives an axis away."""

import pytest
import torch
from helpers import assert_same
from torch import nn

import divnorm as dn
from divnorm import lab


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def values(array):
    return torch.tensor(array.values)


def each_frame(model, frames):
    return torch.stack([model(frame) for frame in frames.unbind(1)], 1)


def over_time(layer, frames, adapts=True):
    """Return a network for sequences whose layer "1" is this one: from `dn.adapt`, or else a `dn.Sequential`."""
    model = nn.Sequential(nn.Identity(), layer).eval()
    return dn.adapt(model, dn.Additive(beta=0), after="0", example=frames) if adapts else dn.Sequential(*model)


WEIGHTS = nn.Parameter(torch.eye(4))
MOVES = {
    "nothing": (lambda x: x.tanh() + 1, 0),
    "permute": (lambda x: x.permute(0, 2, 3, 1), 2),
    "copy": (lambda x: x.movedim(1, 2).contiguous() * 2, 1),
    "tokens": (lambda x: x.flatten(2)[..., :4].mT, 1),
    "mean": (lambda x: x.permute(0, 2, 3, 1).mean(1), 1),
    "index": (lambda x: x.transpose(1, 2)[:, 0], 0),
    "stack": (lambda x: torch.stack([x.mean(3)] * 4, 1), 1),
    "heads": (lambda x: x.permute(0, 2, 3, 1).reshape(-1, 4, 4, 2, 2).transpose(3, 4).reshape(-1, 4, 4, 4), 2),
    "einsum": (lambda x: torch.einsum("bchw,cd->bhwd", x, WEIGHTS), 2),
    "mixer": (lambda x: nn.functional.linear(x, WEIGHTS) + x, 0),
}


@pytest.mark.parametrize("name", MOVES)
def test_channels_are_followed_through_any_rearrangement(name):
    move, axis = MOVES[name]
    model = nn.Sequential(nn.Conv2d(4, 4, 1), Apply(move), nn.ReLU())
    frames = torch.rand(2, 2, 4, 4, 4)
    expected = each_frame(model, frames)
    for net in dn.Sequential(*model), dn.adapt(model, dn.Additive(beta=0), example=frames):
        recorded = dn.record(net, frames, ["1", "2", "output"])
        assert [x.dims.index("channel") - 2 for x in recorded.values()] == [axis] * 3
        means = dn.record(net, frames, "2", reduce="channels")["2"]
        assert_same([values(means)], [expected.movedim(axis + 2, 2).flatten(3).mean(3)], 1e-6)
        with lab.ablate(net, "2", channels=[1]):
            assert_same([net(frames)], [expected.index_fill(axis + 2, torch.tensor(1), 0)], 1e-6)
    assert net.mechanisms["2"].frame_axis % (expected.dim() - 1) == axis + 1


def test_the_layers_after_a_place_tell_of_it_too():
    frames = torch.rand(2, 2, 4, 4, 4)
    assert dn.record(dn.Sequential(dn.Additive(), nn.Linear(4, 4)), frames)["0"].dims[-1] == "channel"
    net = dn.adapt(nn.Sequential(nn.ReLU(), nn.Linear(4, 4)), dn.Additive, example=frames)
    assert net.mechanisms["0"].channel_dim == -1
    mixed = dn.Sequential(nn.Conv1d(4, 4, 1), dn.Additive(), Apply(lambda x: x.mT), nn.Linear(4, 4), dn.Additive())
    assert [x.dims[2:] for x in dn.record(mixed, frames[..., 0]).values()] == [("channel", "x"), ("token", "channel")]


@pytest.mark.parametrize("adapts", [False, True])
def test_a_layer_with_its_tokens_first_is_recorded_and_changed_by_frame(adapts):
    linear, frames = nn.Linear(4, 4), torch.rand(2, 2, 4, 4)
    net = over_time(Apply(lambda x, layer: layer(x.transpose(0, 1)).transpose(0, 1), linear), frames, adapts)
    recorded = dn.record(net, frames, "1.parts.0")["1.parts.0"]
    assert recorded.dims == ("batch", "time", "token", "channel")
    assert_same([values(recorded)], [linear(frames)], 1e-6)
    expected = linear(frames) * torch.tensor([1, 0]).view(2, 1, 1)
    with lab.ablate(net, "1.parts.0", start=1):
        assert_same([net(frames)], [expected], 1e-6)


@pytest.mark.parametrize("adapts", [False, True])
def test_a_table_as_long_as_the_batch_is_not_taken_for_frames(adapts):
    frames = torch.rand(2, 2, 4, 4)
    net = over_time(Apply(lambda x, table: x + table(torch.arange(4)), nn.Embedding(4, 4)), frames, adapts)
    with pytest.raises(ValueError, match="no axis that is the batch"):
        dn.record(net, frames, "1.parts.0")


@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("time", [1, 2])
def test_a_squeezed_batch_comes_back(adapts, time):
    linear, frames = nn.Linear(4, 1), torch.rand(1, time, 4)
    net = over_time(Apply(lambda x, layer, after: after(layer(x).squeeze()), linear, nn.Tanh()), frames, adapts)
    expected = linear(frames)[..., 0].tanh()
    assert_same([net(frames), values(dn.record(net, frames, "1.parts.1")["1.parts.1"])], [expected] * 2, 1e-6)


def test_outputs_are_unfolded_along_their_own_batch_axes():
    lstm, frames = nn.LSTM(4, 4, num_layers=4, batch_first=True), torch.rand(2, 2, 4, 4)
    sequence, (hidden, _) = over_time(lstm, frames)(frames)
    assert_same([sequence], [each_frame(lambda x: lstm(x)[0], frames)], 1e-6)
    assert_same([hidden], [each_frame(lambda x: lstm(x)[1][0].transpose(0, 1), frames)], 1e-6)
    with pytest.raises(TypeError, match=r"output\[1\] has shape \[4\]"):
        over_time(Apply(lambda x: (x, torch.ones(4))), frames)(frames)
    with pytest.raises(TypeError, match="keep the batch axis"):
        dn.Sequential(Apply(lambda x: x.transpose(0, 1)))(frames)
    with pytest.raises(ValueError, match=r"pass x\[\.\.\., None\]"):
        dn.Sequential(nn.Linear(4, 4))(torch.rand(2, 2))
    with pytest.raises(ValueError, match=r"must give \[batch, time"):
        dn.record(lambda x: x.transpose(0, 1), frames)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


@pytest.mark.parametrize(
    "make", [lambda: nn.TransformerEncoderLayer(4, 2, 4, 0), lambda: Apply(lambda x: x.cumsum(0)), Centring]
)
def test_a_model_that_mixes_its_batch_never_sees_the_future(make):
    layer, frames = make(), torch.rand(4, 4, 4, 4)
    net = over_time(layer, frames[:1, :1]).train()
    assert_same([net(frames)], [each_frame(layer.train(), frames)], 1e-5)
    if isinstance(layer, nn.TransformerEncoderLayer):
        assert_same([dn.Sequential(layer)(frames)], [each_frame(layer, frames)], 1e-5)


def test_a_recording_keeps_together_a_batch_that_shares_statistics(monkeypatch):
    monkeypatch.setattr("divnorm.lab.recorder._NUMBERS_AT_A_TIME", 1)
    norm, frames = nn.BatchNorm1d(4, track_running_stats=False), torch.rand(4, 4, 4, 4)
    assert_same([values(dn.record(dn.Sequential(norm), frames)["output"])], [each_frame(norm, frames)], 1e-6)


def test_integers_reach_the_model_as_they_are():
    tokens, video = torch.randint(4, (2, 4, 4)), torch.randint(256, (2, 4, 4), dtype=torch.uint8)
    words = nn.Sequential(nn.Embedding(4, 4), nn.ReLU())
    scaling = nn.Sequential(Apply(lambda x: x / 255 if x.dtype == torch.uint8 else x), nn.Linear(4, 4), nn.ReLU())
    for model, frames in (words, tokens), (scaling, video):
        for net in dn.Sequential(*model), dn.adapt(model, dn.Additive(beta=0), example=frames):
            assert_same([values(dn.record(net, frames, "output")["output"])], [model(frames)], 1e-6)
    with pytest.raises(RuntimeError, match="divide video by 255"):
        dn.record(dn.Sequential(nn.Linear(4, 4)), video)


def small_model(name):
    """A real architecture with random weights, the shape of a frame, its sites, and some layers' channel axes."""
    import transformers as hf

    if name == "resnet":
        model = hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic"))
        return model, (3, 16, 16), nn.ReLU, {"embedder": 0, "encoder.stages.0": 0, "pooler": 0}
    if name == "convnext":
        model = hf.ConvNextModel(hf.ConvNextConfig(num_stages=1, hidden_sizes=[4], depths=[1]))
        inner = {"dwconv": 0, "layernorm": 2, "pwconv2": 2}
        axes = {"embeddings.layernorm": 0, "encoder.stages.0": 0}
        return model, (3, 16, 16), "*.act", axes | {f"encoder.stages.0.layers.0.{x}": y for x, y in inner.items()}
    if name == "vit":
        sizes = {"hidden_size": 5, "intermediate_size": 5, "image_size": 4, "patch_size": 2}
        model = hf.ViTModel(hf.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))
        axes = {"embeddings.patch_embeddings.projection": 0, "embeddings": 1, "layernorm": 1, "output": 1}
        return model, (3, 4, 4), hf.activations.GELUActivation, axes
    if name == "swin":
        sizes = {"image_size": 8, "patch_size": 2, "embed_dim": 16, "window_size": 2}
        model = hf.SwinModel(hf.SwinConfig(depths=[2], num_heads=[2], **sizes))
        return model, (3, 8, 8), hf.activations.GELUActivation, {"embeddings": 1, "encoder.layers.0": 1, "pooler": 0}
    if name == "whisper":
        sizes = {"d_model": 4, "encoder_ffn_dim": 4, "num_mel_bins": 4, "max_source_positions": 4}
        config = hf.WhisperConfig(encoder_layers=1, encoder_attention_heads=2, **sizes)
        model = hf.models.whisper.modeling_whisper.WhisperEncoder(config)
        return model, (4, 8), ["conv2", "*.activation_fn"], {"conv2": 0, "layers.0.self_attn": 1, "layers.0": 1}
    raise KeyError(name)


@pytest.mark.parametrize("name", ["resnet", "convnext", "vit", "swin", "whisper"])
def test_real_architectures(name):
    model, shape, after, axes = small_model(name)
    frames = torch.rand(2, 2, *shape)
    net = dn.adapt(
        model.eval(),
        lambda channels: dn.Additive(beta=0, channels=channels),
        after=after,
        example=frames,
        rectify=False,
    )
    assert not net.mixes_frames()
    assert_same([net(frames).last_hidden_state], [each_frame(lambda x: model(x).last_hidden_state, frames)], 1e-5)
    assert {x: y.dims.index("channel") - 2 for x, y in dn.record(net, frames, list(axes)).items()} == axes
    with_option = net(frames, output_hidden_states=True).hidden_states[-1]
    assert_same(
        [with_option], [each_frame(lambda x: model(x, output_hidden_states=True).hidden_states[-1], frames)], 1e-5
    )


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_whole_transformer(batch_first):
    def run(x, transformer):
        x = x if batch_first else x.transpose(0, 1)
        return transformer(x, x) if batch_first else transformer(x, x).transpose(0, 1)

    layer = nn.TransformerEncoderLayer(4, 2, 4, activation=nn.ReLU(), batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = Apply(run, nn.Transformer(4, 2, 2, 1, 4, custom_encoder=encoder, batch_first=batch_first)).eval()
    frames = torch.rand(2, 2, 4, 4)
    net = dn.adapt(model, dn.Additive, example=frames)
    assert [x.channel_dim for x in net.mechanisms.values()] == [-1, -1]
    with torch.no_grad():
        output, still = net(frames), each_frame(model, frames)
        assert_same([output[:, 0], output[1:]], [still[:, 0], net(frames[1:])], 1e-5)
        assert not torch.allclose(output[:, 1], still[:, 1])


def test_channels_are_followed_past_a_shared_kernel_into_maps_and_back_to_the_input():
    frames = torch.rand(2, 2, 4, 4, 4)
    fused = dn.Sequential(nn.Conv2d(4, 4, 1), dn.Additive(), Apply(lambda x: x.permute(0, 2, 3, 1)))
    assert dn.record(fused, frames, "2")["2"].dims[-1] == "channel"
    decoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Unflatten(1, (4, 4, 4)), nn.ReLU(), nn.Conv2d(4, 4, 1))
    for net in dn.Sequential(*decoder), dn.adapt(decoder, dn.Additive, example=frames):
        assert dn.record(net, frames, "3")["3"].dims[2] == "channel"
    pixels_first = nn.Sequential(nn.ReLU(), Apply(lambda x: x.permute(0, 3, 1, 2)), nn.Conv2d(4, 4, 1))
    assert dn.adapt(pixels_first, dn.Additive, example=frames).mechanisms["0"].channel_dim == -1


def test_outputs_that_only_training_or_an_option_gives_are_probed_too():
    class Varying(nn.Module):
        def forward(self, x, targets=None):
            if targets is not None:
                return (x - targets).square().mean(), x.transpose(0, 1)
            return (x, x.transpose(0, 1)) if self.training else x

    frames, model = torch.rand(2, 2, 4, 4), Varying()
    model.relu = nn.ReLU()
    model.register_forward_pre_hook(lambda layer, inputs: layer.relu(*inputs))
    net = dn.adapt(model, dn.Additive(beta=0), example=frames)
    assert_same([*net(frames), net.eval()(frames)], [frames] * 3)
    assert_same(net(frames, targets=torch.zeros(4, 4, 4)), [frames.square().mean(), frames], 1e-6)


MIXING_A_BATCH = {
    "largest": lambda x: x / (x.max() + 0.1),
    "smallest": lambda x: x - x.min(),
    "mean": lambda x: x - x.mean(0),
    "neighbour": lambda x: x + x.roll(1, 0),
    "mixup": lambda x: x + x.flip(0),
    "running sum": lambda x: x.cumsum(0),
}


@pytest.mark.parametrize("name", MIXING_A_BATCH)
@pytest.mark.parametrize("example", [torch.rand, torch.zeros, lambda *shape: torch.full(shape, 0.5)])
def test_mixing_is_noticed_whatever_the_example_and_the_output(name, example):
    """The output is flat, as that of a deep random network nearly is, so only the adapted layer can tell."""
    model = nn.Sequential(Apply(MIXING_A_BATCH[name]), nn.Sigmoid(), Apply(lambda x: 1 + 1e-6 * x))
    net = dn.adapt(model, dn.Additive(beta=0), after="1", example=example(4, 4, 4))
    frames = torch.rand(4, 4, 4) * torch.arange(1.0, 5)[:, None]
    assert_same([values(dn.record(net, frames)["1"])], [each_frame(model[:2], frames)], 1e-6)


def test_a_norm_of_the_users_own_needs_no_running_mean():
    norm = Apply(lambda x: x - x.mean(0))
    norm.track_running_stats = False
    frames = torch.rand(4, 4, 4)
    assert_same([dn.Sequential(norm).eval()(frames)], [each_frame(norm, frames)], 1e-6)
