"""A user's own architecture."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Factory:
    build: Callable[[], nn.Module]
    maker: Callable[..., nn.Module]
    """The class or function that `build` calls."""
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        name = getattr(self.maker, "__name__", type(self.maker).__name__)
        return name if name.isidentifier() else "model"


def factory_for(build: Callable[[], nn.Module]) -> Factory:
    if isinstance(build, partial):
        return Factory(build, build.func, {str(n): value for n, value in enumerate(build.args)} | build.keywords)
    return Factory(build, build)
