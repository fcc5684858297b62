"""Checking the images and labels that a user brings."""

from typing import Any

import torch
from torch import Tensor, nn

from robustnets.errors import InputError
from robustnets.hardware import device_of


def prepared(model: nn.Module, images: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Contiguous copies on the model's device: floats in [0, 1], and (N,) integers."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    images, labels = torch.as_tensor(images).detach(), torch.as_tensor(labels).detach()
    if images.ndim < 2 or not images.numel():
        raise InputError(f"images must be a batch of shape (N, channels, height, width), not {tuple(images.shape)}")
    if labels.numel() != len(images):
        raise InputError(f"{len(images)} images need as many class numbers, not labels of shape {tuple(labels.shape)}")
    if (labels != labels.long()).any() or labels.min() < 0:
        raise InputError("labels must be class numbers from 0")

    low, high = images.min().item(), images.max().item()
    if images.dtype == torch.uint8:
        images = images / 255
    elif not -1e-6 <= low <= high <= 1 + 1e-6:
        advice = "divide by 255" if low >= 0 and high > 10 else "normalise inside the model instead"
        raise InputError(f"images must be uint8 or floats in [0, 1], and these span [{low:.4g}, {high:.4g}]: {advice}")
    device = device_of(model, images.device)
    wide = images.dtype == torch.float64 and all(tensor.dtype == torch.float64 for tensor in model.parameters())
    dtype = torch.float64 if wide and next(model.parameters(), None) is not None else torch.float32
    images = images.to(device, dtype, memory_format=torch.contiguous_format, copy=True).clamp_(0, 1)
    return images, labels.to(device, torch.int64, copy=True).flatten()
