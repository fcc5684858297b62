"""Giving a network the data at the shape, and with the labels, that it expects."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from robustnets.data.dataset import Dataset, Split
from robustnets.data.seen import classes_of
from robustnets.errors import InputError, first_line
from robustnets.hardware import device_of, eval_mode
from robustnets.outputs import tensors_in

_SAMPLE = 64  # images that show in which order a network has numbered classes
_IN_ORDER = "set data.classes=[...] to the folders' names in the network's order"


def matched(data: Dataset, network: nn.Module, trained: bool) -> Dataset:
    """`data` as `network` can classify it, or a refusal. A `trained` network has its own order of the classes.

    A network that cannot take the images gets them at their published shape, such as MNIST's 1x28x28. One that
    knows its classes' names gets labels by those names.
    """
    try:
        scored = _classes_scored(network, data)
    except InputError:
        if not data.native:
            raise
        data = data.native().with_train_images(len(data.train))
        scored = _classes_scored(network, data)
    if trained:
        if known := classes_of(network, data.test.images.shape[-1]):
            data = _relabelled(data, known)
        else:
            _refuse_another_order(data, network, scored)
    if scored < len(data.classes):
        hint = f"; if {data.name} is a folder whose classes are numbered otherwise, {_IN_ORDER}" * trained
        raise InputError(f"the model must score {data.name}'s {len(data.classes)} classes, and scores {scored}{hint}")
    return data


def _scores(network: nn.Module, images: Tensor, classes: int) -> Tensor | None:
    """The first tensor that it returns with a row for each image; of several, one with so many `classes`."""
    with torch.enable_grad(), eval_mode(network):  # a purifier takes gradients inside
        answer = network(images.to(device_of(network, images.device)) / 255)
    found = [tensor.detach() for tensor in tensors_in(answer) if tensor.ndim == 2 and len(tensor) == len(images)]
    return min(found, key=lambda tensor: tensor.shape[1] != classes, default=None)


def _classes_scored(network: nn.Module, data: Dataset) -> int:
    images = (data.test if len(data.test) else data.train).images[:2]
    try:
        scores = _scores(network, images, len(data.classes))
    except (RuntimeError, ValueError, AssertionError) as error:
        shape = "x".join(map(str, images.shape[1:]))
        given = f"{data.name}'s images ({shape}; see data.channels and data.size)"
        raise InputError(f"the model cannot take {given}: {first_line(error)}") from None
    if scores is None:
        raise InputError(
            f"the model must score {data.name}'s {len(data.classes)} classes, as a row for each image; make its "
            "forward return (images, classes) logits"
        )
    return scores.shape[1]


def _refuse_another_order(data: Dataset, network: nn.Module, scored: int) -> None:
    """For a network that does not know its classes' names."""
    if data.alphabetical and scored != len(data.classes):  # a missing folder would shift the labels after it
        raise InputError(f"the model scores {scored} classes, and {data.name} has {len(data.classes)}: {_IN_ORDER}")
    as_text = sorted(data.classes)
    if all(map(str.isdecimal, as_text)) and as_text != list(data.classes) and len(sample := data.test[:_SAMPLE]):
        batches = [_scores(network, images, scored) for images in sample.images.split(8)]
        answers = torch.cat([scores.argmax(1).cpu() for scores in batches if scores is not None])
        text_labels = torch.tensor([as_text.index(name) for name in data.classes])[sample.labels]
        if (answers == text_labels).sum() > 2 * (answers == sample.labels).sum() + len(sample) / 4:
            raise InputError(
                f"the model numbers {data.name}'s classes as torchvision's ImageFolder does, with 10 before 2: "
                f"set data.classes=[{','.join(as_text)}]"
            )


def _relabelled(data: Dataset, known: list[str]) -> Dataset:
    if known == list(data.classes):
        return data
    present = [data.classes[label] for label in torch.cat([data.train.labels, data.test.labels]).unique().tolist()]
    if strangers := [name for name in present if name not in known]:
        if data.alphabetical:
            raise InputError(
                f"{data.name} has the class {strangers[0]}, and the network knows {', '.join(known[:12])}"
                f"{', ...' * (len(known) > 12)}. Train it again, or {_IN_ORDER}; others are then left out"
            )
        return data
    labels = torch.tensor([known.index(name) if name in present else 0 for name in data.classes])
    train, test = (Split(split.images, labels[split.labels]) for split in (data.train, data.test))
    return replace(data, train=train, test=test, classes=known, alphabetical=False)
