"""Images from Parquet shards in the Hugging Face layout."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from robustnets.data.dataset import Split
from robustnets.data.pixels import to_pixels
from robustnets.errors import InputError, first_line


def find_shards(root: Path, split: str) -> list[Path]:
    """A split's shards in `root` or one folder down, in order. Refuses an incomplete set."""
    shards = sorted(root.glob(f"{split}*.parquet")) or sorted(root.glob(f"*/{split}*.parquet"))
    if len(folders := {shard.parent.name for shard in shards}) > 1:
        raise InputError(f"{root} has Parquet files in {' and '.join(sorted(folders))}; point data.root at one")
    numbered = [match for shard in shards if (match := re.search(r"-(\d+)-of-(\d+)", shard.name))]
    if numbered:
        total = int(numbered[0][2])
        if missing := sorted(set(range(total)) - {int(match[1]) for match in numbered}):
            raise InputError(
                f"{shards[0].parent} lacks {split}-{missing[0]:05d}-of-{total:05d}.parquet, so the data set is "
                "incomplete; copy that file there"
            )
    return shards


def read_shards(shards: Sequence[Path], label_column: str, size: int, channels: int) -> Split:
    import pyarrow
    import pyarrow.parquet
    from PIL import Image

    images, labels = [], []
    for shard in shards:
        try:
            table = pyarrow.parquet.ParquetFile(shard).read()
            names = table.column_names
            image_column = next((name for name in ("img", "image") if name in names), None)
            if image_column is None or label_column not in names:
                raise ValueError(f"it needs the columns img and {label_column}, and has {', '.join(names)}")
            pictures = (Image.open(io.BytesIO(row["bytes"])) for row in table[image_column].to_pylist())
            images.append(to_pixels(pictures, size, channels))
            labels += [int(label) for label in table[label_column].to_pylist()]
        except (pyarrow.ArrowException, OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{shard} is truncated or damaged: {first_line(error)[-140:]}; get a fresh copy of it"
            ) from None
    if not labels:
        raise InputError(f"{shards[0]} holds no images")
    return Split(torch.cat(images), labels)
