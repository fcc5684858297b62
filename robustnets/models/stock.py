"""torchvision's classifiers: https://pytorch.org/vision/stable/models.html#classification."""

from collections.abc import Sequence

from torch import nn

from robustnets.models.layers import Normalized

# Its auxiliary heads would take no part in an objective, and so never learn.
_OPTIONS = {"googlenet": {"aux_logits": False, "init_weights": True}}
_BATCH_NORM_MOMENTUM = 0.1  # PyTorch's default. MNASNet's 0.0003 forgets the initial statistics only over ImageNet


def stock_classifier(name: str, classes: int, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    """With new weights under torchvision's names, behind the normalisation. Nothing is downloaded."""
    from torchvision.models import get_model

    network = get_model(name, weights=None, num_classes=classes, **_OPTIONS.get(name, {}))
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = _BATCH_NORM_MOMENTUM
    return Normalized(network, mean, std)
