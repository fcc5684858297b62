import onnxruntime
import pytest
import torch
from torch import nn

import robustnets as rn

ANY_BATCH = {"images": {0: torch.export.Dim("batch")}}
EVERY_SOURCE = {"layers": 2, "biases": True, "weight_noise": 0.1, "input_noise": 0.1, "shift": 1, "mirror": True}


class Residual(nn.Module):
    """It has a layer under two names, one that never runs, a `view`, and its logits in a dict."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.spare = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(16, 5)
        self.relu = self.again = nn.ReLU()

    def forward(self, images):
        features = self.relu(self.norm(self.first(images)))
        return {"logits": self.head(self.again(features + self.second(features)).view(images.size(0), -1))}


def defense(**options):
    model = Residual()
    return rn.RandomEnsemble(model, rn.fit_laws([model], family="normal"), members=2, **options)


def test_a_frozen_ensemble_exports_for_any_batch(base, laws, sample):
    frozen, images = rn.RandomEnsemble(base, laws, members=2).freeze(0), sample[0]
    exported = torch.export.export(frozen, (images[:2],), dynamic_shapes=ANY_BATCH).module()
    for some in (images[:1], images):
        torch.testing.assert_close(exported(some), frozen(some), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx_runtime_gives_the_frozen_outputs_with_every_source_and_the_latest_weights(tmp_path):
    frozen = defense(**EVERY_SOURCE, rescale=True, combine="vote").freeze(0)
    doubled = {name: 2 * one if name.endswith("weight") else one for name, one in frozen.state_dict().items()}
    frozen.load_state_dict(doubled, assign=True)
    torch.onnx.export(frozen, (torch.rand(2, 3, 4, 4),), tmp_path / "frozen.onnx", dynamic_shapes=ANY_BATCH)
    session = onnxruntime.InferenceSession(tmp_path / "frozen.onnx")
    for images in torch.rand(8, 3, 4, 4).split(7):
        (outputs,) = session.run(None, {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(outputs), frozen(images), atol=1e-4, rtol=1e-4)


def test_an_ensemble_that_is_not_frozen_is_not_exported():
    with pytest.raises(rn.InputError, match=r"freeze\(seed\)"):
        torch.export.export(defense(), (torch.rand(2, 3, 4, 4),))


def test_a_layer_that_is_held_twice_keeps_its_own_weights():
    def network():
        twice = nn.Conv2d(4, 4, 1)
        return nn.Sequential(nn.Conv2d(3, 4, 3), twice, nn.ReLU(), twice, nn.Flatten(), nn.Linear(16, 2))

    base, images = network(), torch.rand(2, 3, 4, 4)
    own, before = list(base.parameters()), base(images)
    rn.bootstrap([network(), network()], reference=base)
    frozen = rn.RandomEnsemble(base, rn.fit_laws([base]), members=2).freeze(0)
    assert torch.allclose(torch.export.export(frozen, (images,)).module()(images), frozen(images), atol=1e-6)
    assert all(now is then for now, then in zip(base.parameters(), own, strict=True))
    assert torch.equal(base(images), before)
