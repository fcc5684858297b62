"""Data sets by name."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from robustnets.data.cifar import cifar10, cifar100
from robustnets.data.dataset import Dataset
from robustnets.data.digits import digits
from robustnets.data.folder import image_folder
from robustnets.data.mnist import mnist
from robustnets.data.settings import DataSettings, FolderSettings, ImageSettings
from robustnets.quantities import takes

_PUBLISHED: dict[str, Callable[..., Dataset]] = {one.__name__: one for one in (cifar10, cifar100, mnist, digits)}


@takes(DataSettings)
def load_dataset(name: str = "cifar10", root: str | os.PathLike[str] | None = None, **settings: Any) -> Dataset:
    """One of our data sets, or a folder of your own images."""
    asked = DataSettings.parse({"name": name, "root": root, **settings}, "data")
    if name == "folder":
        data = image_folder(**asked.model_dump(include=set(FolderSettings.model_fields)))
    else:
        data = _PUBLISHED[name](**asked.model_dump(include=set(ImageSettings.model_fields)))
        data = replace(data, mirror=data.mirror and asked.mirror)
    return data if asked.train_images is None else data.with_train_images(asked.train_images)
