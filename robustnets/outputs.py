"""Finding the logits in what a user's model returns."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from robustnets.errors import InputError

_MAIN_OUTPUTS = ("logits", "out")  # as Hugging Face and torchvision name it


def tensors_in(answer: Any) -> list[Tensor]:
    """What a model returned, be it a tensor, a tuple, a dict or an object with `logits`."""
    fields = answer if isinstance(answer, dict) else {"logits": getattr(answer, "logits", None)}
    named = next((fields[name] for name in _MAIN_OUTPUTS if fields.get(name) is not None), None)
    return [leaf for leaf in tree_leaves(answer if named is None else named) if isinstance(leaf, Tensor)]


def logits_in(answer: Any) -> Tensor:
    """Its one (images, classes) tensor. Without labels, logits cannot be told from features beside them."""
    if isinstance(answer, Tensor):
        return answer
    if len(found := [tensor for tensor in tensors_in(answer) if tensor.ndim == 2]) != 1:
        raise InputError(
            f"the model returns a {type(answer).__name__} with {len(found)} tensors that could be its logits: make "
            "its forward return the logits alone, or a dict that has them under 'logits'"
        )
    return found[0]
