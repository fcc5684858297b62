"""`inspect` and `spectra`: which checkpoints they are given, and going through them one at a time."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, ValuesView
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from robustnets.distribution.laws import Laws
from robustnets.distribution.summary import Summary
from robustnets.errors import InputError
from robustnets.reports.inspection import findings
from robustnets.reports.inspection.measures import Row, change, change_of_law, measure
from robustnets.reports.inspection.picture import filters_picture
from robustnets.reports.inspection.result import Checkpoint, Inspection
from robustnets.reports.inspection.spectrum import Spectrum, spectrum_of
from robustnets.reports.results import flattened
from robustnets.reports.studies import shown
from robustnets.storage.checkpoints import Weights
from robustnets.storage.choosing import listed
from robustnets.storage.contents import constant_role
from robustnets.storage.locating import checkpoints_of_run, in_natural_order
from robustnets.storage.records import Record
from robustnets.storage.weights import StoredNetwork, open_network

_PLOTTED = 5  # checkpoints keep their histograms and eigenvalues. The others keep a row a tensor, so memory stays flat


def inspect(
    file: Weights | Iterable[Weights], *more: Weights | Iterable[Weights], key: str | None = None
) -> Inspection:
    """Each tensor's law, norm, dead filters and spectrum, how they move between checkpoints, and what looks wrong.

    Args:
        file, more: each a checkpoint, a folder, a glob, a module, a state dict, or a list of these.
        key: which network to take from files that hold several, such as `model_ema`.
    """
    sources = _sources([file, *more])
    labels = _labels([source for source, _ in sources])
    plotted = set(np.linspace(0, len(sources) - 1, _PLOTTED).round().astype(int).tolist())
    run, refusals = _Run(), []
    for number, ((source, was_named), label) in enumerate(zip(sources, labels, strict=True)):
        try:
            network = _opened(source, label, key)
        except InputError as refusal:
            if was_named:
                raise
            refusals.append(refusal)  # a folder may hold an optimiser's state, or a file that is still being written
            continue
        run.add(os.fspath(source) if isinstance(source, Path) else label, label, network, number in plotted)
    if not run.checkpoints:
        raise refusals[0]
    return run.finished([f"Left out: {refusal}" for refusal in refusals])


def spectra(source: Weights, *, key: str | None = None) -> dict[str, Spectrum]:
    """The spectrum of each weight matrix or kernel of one checkpoint, module or state dict, and nothing else."""
    weights = _opened(source, os.fspath(source) if isinstance(source, Path | str) else "the network", key).weights
    return {name: found for name, weight in weights.items() if (found := spectrum_of(weight))}


def _opened(source: Weights, label: str, key: str | None) -> StoredNetwork:
    network = open_network(source, key)
    if not network.weights:
        packed = f", only packed integers as GPTQ, AWQ and 4-bit bitsandbytes write: {listed(network.packed, 3)}"
        name = source if isinstance(source, Path) else label
        raise InputError(f"{name} holds no floating-point weights{packed * bool(network.packed)}")
    return network


def _sources(given: list[Any]) -> list[tuple[Weights, bool]]:
    """Each checkpoint, and whether it was named itself or found in a folder or by a glob."""
    named = list(_flat(given))
    if not named:
        raise InputError("no checkpoints were given")
    # A shell expands a glob with epoch10 before epoch2. But of two files, the user has chosen which is first.
    if len(named) > 2 and all(isinstance(one, Path) for one in named):
        named = list(in_natural_order([Path(str(one)) for one in named]))
    sources: list[tuple[Weights, bool]] = []
    for one in named:
        found: list[Any] = checkpoints_of_run(one) if isinstance(one, Path) else [one]
        sources += [(source, len(found) == 1) for source in found]
    return sources


def _flat(given: Iterable[Any]) -> Iterator[Weights]:
    for one in given:
        if isinstance(one, str | os.PathLike) and os.fspath(one):
            yield Path(one).expanduser()
        elif isinstance(one, nn.Module | Mapping):
            yield one
        elif isinstance(one, list | tuple | Iterator | ValuesView):
            yield from _flat(one)
        else:
            raise InputError(f"inspect takes files, folders, globs, modules and state dicts, not {one!r:.40}")


def _labels(sources: list[Weights]) -> list[str]:
    """Short and distinct: a file's path without the folders that all share."""
    paths = [source.absolute() for source in sources if isinstance(source, Path)]
    shared = Path(os.path.commonpath([path.parent for path in paths])) if paths else Path()
    names = [
        str(source.absolute().relative_to(shared))
        if isinstance(source, Path)
        else ("state dict" if isinstance(source, Mapping) else type(source).__name__)
        for source in sources
    ]
    return [f"{name} {number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


@dataclass
class _Run:
    """Measures checkpoints in order. It holds the first and the latest, whose tensors stay in their files."""

    checkpoints: list[Checkpoint] = field(default_factory=list)
    ends: list[StoredNetwork] = field(default_factory=list)
    keeps_latest: bool = True
    """Whether the latest checkpoint keeps its histograms and eigenvalues once another follows."""
    first_summaries: dict[str, Summary | None] = field(default_factory=dict)
    difference: list[Row] = field(default_factory=list)
    """Between the first two."""
    motion: dict[str, list[Row]] = field(default_factory=dict)
    """The changes since the first checkpoint, of each learned tensor that all have."""

    def add(self, file: str, label: str, network: StoredNetwork, plotted: bool) -> None:
        rows, laws, found_spectra, differences = [], {}, {}, {}
        faults = list(findings.batch_norm_faults(network))
        for name, weight in network.weights.items():
            found = measure(name, weight)
            faults += findings.tensor_faults(name, found, network)
            if found.law:
                laws[name] = found.law
            if found.spectrum:
                found_spectra[name] = found.spectrum
            if not self.ends:
                self.first_summaries[name] = found.summary
                if not (found.is_mask or constant_role(name, weight.stored)):
                    self.motion[name] = []
                rows.append(_finite(found.row))
                continue
            differences[name] = since_first = _compared(name, self.ends[0], network)
            step = since_first if len(self.checkpoints) == 1 else _compared(name, self.ends[-1], network)
            rows.append(_finite(found.row | {"change": since_first.get("change"), "step": step.get("change")}))
            before = self.first_summaries.get(name)
            if len(self.checkpoints) == 1 and since_first["status"] == "differs" and before and found.summary:
                since_first |= change_of_law(self.ends[0].weights[name], weight, before, found.summary)
        if self.ends:
            comparable = [name for name in self.motion if "change" in differences.get(name, {})]
            self.motion = {name: [*self.motion[name], differences[name]] for name in comparable}
        if len(self.checkpoints) == 1:
            names = self.ends[0].weights | network.weights
            self.difference = [_finite(differences.get(n) or _compared(n, self.ends[0], network)) for n in names]
        if self.checkpoints and not self.keeps_latest:  # until now it might have been the last that opens
            self.checkpoints[-1] = replace(self.checkpoints[-1], laws={}, spectra={})
        self.keeps_latest = plotted or not self.ends
        self.ends = [*self.ends[:1], network]
        self.checkpoints.append(
            Checkpoint(
                file,
                label,
                _summary(file, network),
                _without_bulk(network.record) if network.record else None,
                rows,
                findings.gathered(faults),
                Laws(laws).to_stored()[0],
                found_spectra,
            )
        )

    def finished(self, remarks: list[str]) -> Inspection:
        first, last, count = self.checkpoints[0], self.checkpoints[-1], len(self.checkpoints)
        summary, found = first.summary, first.findings
        if count == 2:
            same = sum(row["status"] == "identical" for row in self.difference)
            summary = [*first.summary, *last.summary, f"{same} of {len(self.difference)} tensors are identical."]
        elif count > 2:
            summary = [f"{count} checkpoints, from {first.label} to {last.label}.", *last.summary]
            if len(self.motion) < len(first.rows) / 2:
                summary.append("Most tensors are not in all of them with one shape, so they are not of one run.")
            elif all(row["status"] == "identical" for rows in self.motion.values() for row in rows):
                summary.append("All have identical weights.")
        if count > 1:
            found = findings.dated({one.label: one.findings for one in self.checkpoints})
            found += findings.gathered(list(findings.motion_faults(self.motion)))
        picture = filters_picture(self.ends[-1 if count > 2 else 0].weights)
        return Inspection(self.checkpoints, [*summary, *remarks], found, self.difference * (count == 2), picture)


def _compared(name: str, one: StoredNetwork, other: StoredNetwork) -> Row:
    first, second = one.weights.get(name), other.weights.get(name)
    if first is None or second is None:
        return {"tensor": name, "status": f"only in the {'second' if first is None else 'first'}"}
    row: Row = {"tensor": name, "shape": list(first.shape)}
    if first.shape != second.shape:
        return row | {"status": f"the second is {'x'.join(map(str, second.shape))}"}
    return row | change(first, second)


def _finite(row: Row) -> Row:
    """JSON has no NaN."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


def _summary(file: str, network: StoredNetwork) -> list[str]:
    weights = network.weights.values()
    types = ", ".join(sorted({weight.dtype for weight in weights}))
    count, tensors = sum(math.prod(one.shape) for one in weights), f"{len(weights)} tensor{'s' * (len(weights) > 1)}"
    lines = [f"{file}: {count:,} parameters in {tensors}, {types}."]
    scaled = [name for name, one in network.weights.items() if one.scale is not None]
    raw = [name for name, one in network.weights.items() if one.scale is None and not one.stored.is_floating_point()]
    for what, names, most in (
        ("Quantised, and described by the values that they stand for", scaled, 3),
        ("Quantised with no scale beside them, and described as integers", raw, 3),
        ("Quantised and packed, as by GPTQ, AWQ or 4-bit bitsandbytes, and not described", network.packed, 3),
        ("Not described", network.others, 5),
    ):
        if names:
            lines.append(f"{what} ({len(names)}): {listed(names, most)}.")
    if record := network.record:
        made = dict(flattened(record.settings | {"defense": record.result.get("defense", {})}))
        made |= {key: record.result.get(key) for key in ("epoch", "status", "test_accuracy", "oob_accuracy")}
        made |= {key: record.context.get(key) for key in ("device", "torch", "finished")}
        details = ", ".join(f"{key}={shown(key, value)}" for key, value in made.items() if value is not None)
        kind = record.kind.replace("retrained", "retrained network")
        if bagged := record.result.get("committee"):
            kind = f"bagged model of {bagged} networks"
        lines.append(f"A {kind}{' of an older revision' * record.outdated}{': ' * bool(details)}{details}.")
    return lines


def _without_bulk(record: Record) -> dict[str, Any]:
    result = {key: value for key, value in record.result.items() if key not in ("laws", "layers", "history")}
    return {key: value for key, value in asdict(record).items() if key != "order"} | {"result": result}
