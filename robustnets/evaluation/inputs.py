"""The images and labels that a user brings, in whatever holds them."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from robustnets.errors import InputError, first_line
from robustnets.hardware import device_of

_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_NORMALISE = "normalise inside the model instead, as eps is a distance between pixel values"


def gathered(images: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Images (N, ...) as uint8 or floats in [0, 1], left where they are; and (N,) class numbers."""
    if labels is None:
        images, labels = _pairs(images)
    elif isinstance(images, DataLoader | Dataset):
        raise InputError("a DataLoader or a Dataset brings its own labels; give eps and the rest by keyword")
    images, labels = _as_tensor(images, "images"), _as_tensor(labels, "labels")
    if images.ndim < 2 or not images.numel():
        raise InputError(f"images must be a batch of shape (N, channels, height, width), not {tuple(images.shape)}")
    if labels.numel() != len(images):
        one_hot = "; if they are one-hot, pass labels.argmax(1)" * (labels.ndim == 2 and len(labels) == len(images))
        raise InputError(
            f"{len(images)} images need as many class numbers, not labels of shape {tuple(labels.shape)}{one_hot}"
        )
    if (labels != labels.long()).any() or labels.min() < 0:
        raise InputError("labels must be class numbers from 0")
    low, high = images.min().item(), images.max().item()
    if images.dtype != torch.uint8 and not -1e-6 <= low <= high <= 1 + 1e-6:
        advice = "divide by 255" if low >= 0 and high > 10 else _NORMALISE
        raise InputError(f"images must be uint8 or floats in [0, 1], and these span [{low:.4g}, {high:.4g}]: {advice}")
    return images, labels.long().flatten()


def for_model(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous copies on the model's device, the images as floats."""
    device = device_of(model, images.device)
    floats = {tensor.dtype for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()}
    wide = images.dtype == torch.float64 and floats == {torch.float64}
    images = images / 255 if images.dtype == torch.uint8 else images
    images = images.to(
        device, torch.float64 if wide else torch.float32, memory_format=torch.contiguous_format, copy=True
    )
    return images.clamp_(0, 1), labels.to(device, copy=True)


def _pairs(source: Any) -> tuple[Any, Any]:
    """The images and labels of a `Split`, a DataLoader, a Dataset, or any sequence of pairs or batches."""
    if hasattr(source, "images") and hasattr(source, "labels") and not isinstance(source, Dataset):
        return source.images, source.labels
    if isinstance(source, Tensor | np.ndarray) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise InputError("the labels are missing: pass them after the images, or pass a DataLoader or a Dataset")
    items = source if isinstance(source, Iterable) else (source[row] for row in range(len(source)))
    images, labels = [], []
    for item in items:
        if isinstance(item, Mapping) and (key := next((key for key in _LABEL_KEYS if key in item), None)):
            item = next((value for name, value in item.items() if name != key and np.ndim(value) > 1), None), item[key]
        if not isinstance(item, tuple | list) or len(item) < 2 or item[0] is None:
            raise InputError(f"each item must be (image, label) or a batch of those, not a {type(item).__name__}")
        image, label = _as_tensor(item[0], "images"), _as_tensor(item[1], "labels")
        is_batch = isinstance(source, DataLoader) and source.batch_sampler is not None
        images.append(image if is_batch or image.ndim > 3 or label.numel() > 1 else image[None])
        labels.append(label.flatten())
    if len({image.shape[1:] for image in images}) != 1:
        raise InputError(
            "the images must all have one shape; resize or crop them in your Dataset"
            if images
            else "there are no images"
        )
    return torch.cat(images), torch.cat(labels)


def _as_tensor(values: Any, what: str) -> Tensor:
    try:
        if isinstance(values, Tensor):
            return values.detach()
        if hasattr(values, "getbands"):  # a Pillow picture
            return torch.from_numpy(np.atleast_3d(np.array(values))).permute(2, 0, 1)
        if isinstance(values, list | tuple) and values and not np.isscalar(values[0]):
            tensors = [_as_tensor(value, what) for value in values]
            return torch.cat(tensors) if tensors[0].ndim == 4 else torch.stack(tensors)
        array = np.asarray(values)  # torch takes neither negative strides nor read-only memory
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        advice = "class numbers from 0" if what == "labels" else "numbers, all of one shape"
        raise InputError(f"{what} must be {advice} ({first_line(error)[:80]})") from None
