"""A quantised network in floats again, which has the gradient that its integer layers lack."""

import copy

from torch import nn
from torch.ao.nn import quantized


def dequantised(model: nn.Module) -> nn.Module | None:
    """A copy of `model` with float layers for those of `torch.ao` quantisation; None if it has none."""
    if not any(isinstance(module, quantized.Linear | quantized.Conv2d) for module in model.modules()):
        return None
    holder = nn.Sequential(model)
    floats = {id(module): plain for module in holder.modules() if (plain := _in_floats(module)) is not None}
    return copy.deepcopy(holder, floats).requires_grad_(False)


def _in_floats(module: nn.Module) -> nn.Module | None:
    layer: nn.Linear | nn.Conv2d
    if isinstance(module, quantized.Quantize | quantized.DeQuantize):
        return nn.Identity()
    if isinstance(module, quantized.QFunctional):
        return quantized.FloatFunctional()
    if isinstance(module, quantized.Linear):
        layer = nn.Linear(module.in_features, module.out_features)
    elif isinstance(module, quantized.Conv2d):
        names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
        layer = nn.Conv2d(**{name: getattr(module, name) for name in names})
    else:
        return None
    layer.weight = nn.Parameter(module.weight().dequantize())
    layer.bias = None if module.bias() is None else nn.Parameter(module.bias().detach())
    return nn.Sequential(layer, nn.ReLU()) if "ReLU" in type(module).__name__ else layer  # fused with its activation
