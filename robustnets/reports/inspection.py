"""Describing any checkpoint, or the difference between two."""

import base64
import io
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from robustnets.distribution.choice import choose_law
from robustnets.distribution.laws import Laws
from robustnets.distribution.summary import sorted_values, summarise
from robustnets.errors import InputError
from robustnets.reports import figures
from robustnets.reports.page import Block, render
from robustnets.reports.results import flattened
from robustnets.reports.studies import shown
from robustnets.reports.tables import Table
from robustnets.storage.checkpoints import Network, read_network

if TYPE_CHECKING:
    import pandas

_DEAD_FILTER = 1e-3  # of the length of the layer's longer filters
_NAMES_SHOWN = 8
_TILE = 56  # pixels for each filter in the picture; a wider tensor is no filter
_LARGEST_SPECTRUM = 4096  # singular values; more would take minutes


@dataclass(frozen=True, repr=False)
class Inspection:
    files: list[str]
    summary: list[str]
    rows: Table
    """One for each tensor."""
    records: list[dict[str, Any] | None]
    """How each file was made, if it is ours."""
    laws: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each tensor, its law in each file."""
    filters: str = ""

    @property
    def table(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.rows).set_index("tensor")

    @property
    def shown_rows(self) -> Table:
        """For people: shapes as text, and blanks for counts of zero."""
        return [
            {
                key.replace("_", " "): "x".join(map(str, value))
                if key == "shape"
                else value or None
                if key in ("dead_filters", "not_finite")
                else value
                for key, value in row.items()
                if key != "dtype"
            }
            for row in self.rows
        ]

    def as_json(self) -> dict[str, Any]:
        return {"files": self.files, "summary": self.summary, "records": self.records, "tensors": self.rows}

    def page(self) -> str:
        gallery = {
            name: [figures.histogram_chart(name, laws), figures.quantile_chart(name, laws)]
            for name, laws in self.laws.items()
        }
        blocks = [Block(text=line) for line in self.summary]
        blocks += [
            Block("Tensors", 2, table=self.shown_rows),
            Block("Weights and their laws", 2, gallery=dict(gallery)),
        ]
        if self.filters:
            blocks.append(
                Block(
                    "The first layer's filters",
                    2,
                    "Each is scaled to its largest weight; grey is zero.",
                    picture=self.filters,
                )
            )
        return render(" against ".join(Path(file).name for file in self.files), "robustnets inspect", blocks)

    def __repr__(self) -> str:
        return "\n".join([*self.summary, repr(self.table)])

    def _repr_html_(self) -> str:
        return self.table.to_html(float_format="{:.3g}".format, na_rep="")


def inspect(
    file: str | os.PathLike[str], other: str | os.PathLike[str] | None = None, *, key: str | None = None
) -> Inspection:
    """Each tensor's shape, moments, law, dead filters and spectrum; or, given `other`, how the two differ.

    `key` chooses among several networks in a file, such as `model_ema`.
    """
    files = [os.fspath(path) for path in (file, other) if path is not None]
    networks = [read_network(path, key) for path in files]
    for path, network in zip(files, networks, strict=True):
        if not network.parameters:
            raise InputError(f"{path} holds no floating-point weights")
    laws: dict[str, dict[str, Any]] = {}
    for side, network in zip(["weights"] if other is None else ["first", "second"], networks, strict=True):
        for name, law in _laws(network).items():
            laws.setdefault(name, {})[side] = law
    summary = [line for path, network in zip(files, networks, strict=True) for line in _summary(path, network)]
    if other is None:
        rows = [
            _described(name, tensor, laws.get(name, {}).get("weights"))
            for name, tensor in networks[0].parameters.items()
        ]
        summary += [
            f"{total:,} {what}."
            for key, what in (("not_finite", "values are NaN or infinite"), ("dead_filters", "filters are dead"))
            if (total := sum(row[key] or 0 for row in rows))
        ]
    else:
        first, second = (network.parameters for network in networks)
        rows = [_compared(name, first.get(name), second.get(name)) for name in first | second]
        summary.append(f"{sum(row['status'] == 'identical' for row in rows)} of {len(rows)} tensors are identical.")
    records = [_without_bulk(asdict(network.record)) if network.record else None for network in networks]
    rows = [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
        for row in rows
    ]
    return Inspection(files, summary, rows, records, laws, _filters_picture(networks[0].parameters))


def _laws(network: Network) -> dict[str, Any]:
    """Of each tensor's finite values."""
    laws = {}
    for name, tensor in network.parameters.items():
        values = sorted_values(tensor)
        values = values[
            np.searchsorted(values, values.dtype.type(-np.inf), "right") : np.searchsorted(
                values, values.dtype.type(np.inf)
            )
        ]
        if len(values):
            laws[name] = choose_law([summarise(values)], tuple(tensor.shape))
    return Laws(laws).to_stored()[0]


def _summary(path: str, network: Network) -> list[str]:
    tensors = network.parameters.values()
    types = ", ".join(sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors}))
    lines = [f"{path}: {sum(tensor.numel() for tensor in tensors):,} parameters in {len(tensors)} tensors, {types}."]
    if network.others:
        lines.append(f"Not described ({len(network.others)}): {', '.join(network.others[:_NAMES_SHOWN])}.")
    if record := network.record:
        made = dict(flattened(record.settings | {"defense": record.result.get("defense", {})}))
        made |= {key: record.result.get(key) for key in ("status", "test_accuracy", "oob_accuracy")}
        made |= {key: record.context.get(key) for key in ("device", "torch", "finished")}
        details = ", ".join(f"{key}={shown(key, value)}" for key, value in made.items() if value is not None)
        kind = record.kind.replace("retrained", "retrained network")
        lines.append(f"A {kind}{' of an older revision' * record.outdated}: {details}.")
    return lines


def _without_bulk(record: dict[str, Any]) -> dict[str, Any]:
    result = {key: value for key, value in record["result"].items() if key not in ("laws", "layers", "history")}
    return {key: value for key, value in record.items() if key != "order"} | {"result": result}


def _described(name: str, tensor: Tensor, law: dict[str, Any] | None) -> dict[str, Any]:
    evidence = law["evidence"] if law else {"values": 0}
    row: dict[str, Any] = {
        "tensor": name,
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
    }
    row |= {key: evidence.get(key) for key in ("mean", "std", "skew", "kurtosis")}
    row |= {"law": law and law["family"], "ks": evidence.get("ks"), "not_finite": tensor.numel() - evidence["values"]}
    row |= {"dead_filters": None, "spectral_norm": None, "stable_rank": None}
    if tensor.ndim > 1 and not row["not_finite"]:
        matrix = tensor.flatten(1).float()
        largest = matrix.abs().max().item() or 1.0  # dividing by it keeps the squares within float32
        matrix = matrix / largest
        # Denormals, of which dead filters are full, slow a matrix product a hundredfold.
        matrix.masked_fill_(matrix.abs() < 1e-15, 0)
        lengths = matrix.norm(dim=1)
        row["dead_filters"] = int((lengths <= _DEAD_FILTER * lengths.quantile(0.95)).sum())
        if min(matrix.shape) <= _LARGEST_SPECTRUM and lengths.any():
            gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
            top = torch.linalg.eigvalsh(gram)[-1].item()
            row |= {"spectral_norm": largest * math.sqrt(top), "stable_rank": gram.trace().item() / top}
    return row


def _compared(name: str, first: Tensor | None, second: Tensor | None) -> dict[str, Any]:
    """`change` is the length of the difference over that of the first; `distance` is Wasserstein-1, in spreads."""
    if first is None or second is None:
        return {"tensor": name, "status": f"only in the {'second' if first is None else 'first'}"}
    row: dict[str, Any] = {"tensor": name, "shape": list(first.shape)}
    if first.shape != second.shape:
        return row | {"status": f"the second is {'x'.join(map(str, second.shape))}"}
    a, b = first.double().flatten(), second.double().flatten()
    if torch.allclose(a, b, rtol=0, atol=0, equal_nan=True):
        return row | {"status": "identical", "change": 0.0}
    distance = np.abs(sorted_values(first).astype(np.float64) - sorted_values(second)).mean()
    return row | {
        "status": "differs" if (a - b).isfinite().all() else "differs, with NaN or infinite values",
        "change": ((b - a).norm() / a.norm()).item(),
        "largest_change": (b - a).abs().max().item(),
        "cosine": (a @ b / a.norm() / b.norm()).item(),
        "std_ratio": (b.std(correction=0) / a.std(correction=0)).item(),
        "distance": (distance / torch.cat([a, b]).std(correction=0)).item(),
    }


def _filters_picture(parameters: Mapping[str, Tensor]) -> str:
    """The filters that see the image, as a PNG in base64; empty if there are none."""
    from PIL import Image

    seeing = [tensor for tensor in parameters.values() if tensor.ndim == 4 and tensor.shape[1] in (1, 3)]
    seeing = [tensor for tensor in seeing if max(tensor.shape[2:]) <= _TILE]
    if not seeing:
        return ""
    filters = max(seeing, key=lambda tensor: tensor.shape[1])[:256].float().nan_to_num(0, 0, 0).expand(-1, 3, -1, -1)
    largest = filters.abs().amax((1, 2, 3), keepdim=True)
    filters = 0.5 + filters / largest.clamp(min=_DEAD_FILTER * largest.max().item() + 1e-30) / 2
    tiles = functional.pad(
        functional.interpolate(filters, scale_factor=_TILE // max(filters.shape[2:])), [2] * 4, value=1
    )
    tiles = functional.pad(tiles, [0, 0, 0, 0, 0, 0, 0, -len(tiles) % 16], value=1).unflatten(0, (-1, 16))
    sheet = tiles.permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    buffer = io.BytesIO()
    Image.fromarray((255 * sheet).round().byte().numpy()).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()
