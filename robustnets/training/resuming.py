"""The checkpoint from which an interrupted replicate goes on."""

import hashlib
import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO

from robustnets.errors import InputError
from robustnets.storage.atomic import write_atomic

_HASH_BYTES = 32


class VerifiedCheckpoints(CheckpointIO):
    """Atomic and hashed. Lightning's own saves cross file systems and swallow some errors."""

    def __init__(self, training: dict[str, Any]) -> None:
        """`training` has the plain values that tell this training from others, whose checkpoints are refused."""
        self._training = training

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint | {"training": self._training}, buffer)
        buffer.write(hashlib.sha256(buffer.getvalue()).digest())
        write_atomic(Path(path), buffer.getbuffer())

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = True) -> dict[str, Any]:
        content = Path(path).read_bytes()
        body, digest = content[:-_HASH_BYTES], content[-_HASH_BYTES:]
        if hashlib.sha256(body).digest() != digest:
            raise InputError(
                f"{path} is damaged; delete it, and this replicate starts again. (If it is a file of weights to "
                "start from, give it as the recipe's `start` instead.)"
            )
        checkpoint = torch.load(io.BytesIO(body), map_location="cpu", weights_only=True)
        for name, theirs in checkpoint.get("training", {}).items():
            if self._training.get(name, theirs) != theirs:
                raise InputError(f"{path} is that of another training: its {name} differs. Delete it, or name another")
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
