"""Real networks from Hugging Face. They are downloaded, so these run only with `pytest -m pretrained`."""

import pytest
import torch
from torch import nn

import divnorm as dn
from divnorm import lab
from divnorm.stimuli import read_frames, sample_photographs

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize(("name", "sites"), [("microsoft/resnet-50", 49), ("google/vit-base-patch16-224", 12)])
def test_a_real_network_adapts_streams_trains_and_saves(name, sites, tmp_path):
    from transformers.activations import GELUActivation

    model, shape = dn.load_pretrained(name)
    frames = read_frames(sample_photographs()[1:3], shape)[None, [0, 0, 1]]
    options = {"after": nn.ReLU, "example": frames}
    if "vit" in name:
        options["after"] = GELUActivation
        with pytest.raises(ValueError, match="rectify=False"):
            dn.adapt(model, dn.Additive(), **options)
        options["rectify"] = False
    net, idle = (dn.adapt(model, dn.Additive(0.96, beta), **options) for beta in (0.7, 0))
    assert len(net.mechanisms) == sites

    with torch.no_grad():
        original, adapted = model(pixel_values=frames[0]).logits, net(frames).logits[0]
        assert "cat" in model.config.id2label[original[0].argmax().item()]
        assert torch.equal(idle(frames).logits[0], original)
        assert torch.equal(adapted[0], original[0])
        assert not torch.allclose(adapted[1], original[1], atol=1e-2)
        late = net.stream(frames[:, 2:], net.stream(frames[:, :2])[1])[0].logits
        torch.testing.assert_close(late[0], adapted[2:], atol=1e-3, rtol=0)
        with lab.freeze(net):
            torch.testing.assert_close(net(frames).logits[0], original, atol=1e-3, rtol=0)
        dn.save(net, tmp_path / "net")
        assert torch.equal(dn.load(tmp_path / "net", into=idle)(frames).logits[0], adapted)

    assert lab.Unit(model, next(iter(net.mechanisms)), 0, shape).centre == pytest.approx([112, 112], abs=9)
    first = next(iter(dn.record(net, frames, reduce="magnitude").values()))[0]
    assert first[1] / first[0] == pytest.approx(1 - 0.04 * 0.7, rel=1e-4)
    net(frames[:, :2], last=True).logits.square().mean().backward()
    assert all(x.raw_beta.grad.isfinite() and x.raw_beta.grad != 0 for x in net.mechanisms.values())
