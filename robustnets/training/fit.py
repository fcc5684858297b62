"""Training one network."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn

from robustnets.data import seen
from robustnets.data.dataset import Dataset, Split
from robustnets.data.extra import extra_images, without
from robustnets.data.matching import matched
from robustnets.errors import InputError, require_count
from robustnets.hardware import layout_for, pick_device, pick_precision
from robustnets.progress import Advance
from robustnets.seeds import all_seeded
from robustnets.storage.records import Record
from robustnets.storage.status import DIVERGED_LOSS, Status
from robustnets.training.convergence import ERROR_IMAGES, convergence
from robustnets.training.designs import Design, Resample
from robustnets.training.keeping import KeptEpochs
from robustnets.training.objectives.fast_fgsm import has_collapsed
from robustnets.training.outcome import Trained, accuracy, layer_moments, logits_of, status_of
from robustnets.training.ranks import Rank, other_ranks
from robustnets.training.recipes import Recipe
from robustnets.training.session import Session
from robustnets.training.starting import start_in_place
from robustnets.training.validation import History, best_epoch, lost_robustness, validation_rows
from robustnets.training.workable import workable_devices

_ALL_THE_DATA = Design("seed", 0, 0)


def train_network(
    network: nn.Module,
    data: Dataset,
    recipe: str | Recipe,
    *,
    design: Design = _ALL_THE_DATA,
    device: str | torch.device = "auto",
    devices: int = 1,
    precision: str = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    keep_in: str | os.PathLike[str] | None = None,
    settings: dict[str, Any] | None = None,
    logger: Logger | None = None,
    advance: Advance | None = None,
    on_epoch: Callable[[dict[str, float]], None] | None = None,
    cuda_graph: bool = False,
    compile: bool = False,
    fused: bool = False,
) -> Trained:
    """Train `network` in place from its own weights or the recipe's `start`; leave it on `device` in eval mode.

    It ends with the weights that the recipe keeps: the moving average with `ema`, of the best epoch with `validation`.

    Args:
        recipe: a preset's name, or a `Recipe`.
        design: which examples it sees, and in which order; by default all of them, as seed replicate 0 does.
        devices: share each batch among so many processes by DDP: one for each GPU from `device` on, or on the CPU.
        precision: `auto`, `fp32`, or mixed `bf16` or `fp16`.
        checkpoint: a file that is saved after epochs. If it is there already, training goes on from it, unless
            it is that of another training.
        keep_in: the folder for the weights of the recipe's `keep_epochs`.
        settings: plain values that those files record.
        logger: gets a row for each epoch, and one with the final scores.
        advance: told how far training is, before each step.
        on_epoch: given each epoch's row of the history.
        cuda_graph: on a GPU, record the step and replay it. Only for a network that decides nothing in Python.
        compile: run the network's passes through `torch.compile`.
        fused: use torch's fused kernels for SGD and Adam.
    """
    require_count("devices", devices)
    recipe, device = Recipe.of(recipe), pick_device(device)
    precision, saved = pick_precision(precision, device), None if checkpoint is None else Path(checkpoint).expanduser()
    if recipe.keep_epochs and keep_in is None:
        raise InputError("keep_epochs needs a folder for the files: pass keep_in=")
    if not isinstance(network, nn.Module) or not isinstance(data, Dataset):
        raise InputError("give a torch.nn.Module, and then a Dataset; for DataLoaders, use robustnets.Classifier")
    data.require_training()
    with all_seeded(design.init_seed, device):  # its first call initialises any lazy layers
        data = matched(data, network, trained=False)
    places = workable_devices(recipe, data, device, devices)
    if recipe.start:
        start_in_place(network, recipe.start, recipe.start_key)
    held_out = validation_rows(data.train, recipe.validation, network).tolist()
    resample = design.resample(len(data.train), held_out)
    validation, extra = data.train[resample.validation], None
    if recipe.extra_data is not None:
        extra = without(extra_images(recipe.extra_data, data), set(validation.fingerprints), "validation")
    out_of_bag = _never_seen(network, data, resample, extra)
    provenance = seen.provenance(data, resample.rows, network, extra)
    initial, layout = layer_moments(network), layout_for(network.to(device), data.train.images[:2].to(device) / 255)

    shared = {"train_images": len(data.train), "validation_rows": held_out}
    record = Record("replicate", shared, settings or {}, context=provenance)
    kept = KeptEpochs(Path(keep_in or "").expanduser(), network, recipe, record)
    if not (saved and saved.exists()):
        kept.offer({"epoch": 0})

    def after_epoch(row: dict[str, float]) -> None:
        kept.offer(row)
        if on_epoch:
            on_epoch(row)

    options = {"precision": precision, "cuda_graph": cuda_graph, "compile": compile, "fused": fused}
    session = Session(
        network, recipe, data.train, extra, resample, data.mirror, design.order_seed, layout, saved, options
    )
    if devices > 1:
        network.cpu()  # from where the other ranks take their copies
    with other_ranks(session.run, places):
        history, best = session.run(Rank(0, places), logger, advance=advance, on_epoch=after_epoch)

    network.to(device).eval().zero_grad()
    logits, labels = logits_of(network, data.test, device, layout), data.test.labels
    # A run is judged by where it ended. A good early epoch does not make one that then failed fit for use.
    status, epoch = _status(network, recipe, history, validation, logits, labels), len(history)
    if best is not None and status == "ok" and (epoch := best_epoch(history, validation.labels)) < len(history):
        network.load_state_dict(best)
        status = status_of(network, logits := logits_of(network, data.test, device, layout), labels)
    scores = {
        "test_accuracy": (logits.argmax(1) == labels).double().mean().item(),
        "test_loss": nn.functional.cross_entropy(logits, labels).item(),
    }
    if len(out_of_bag):
        scores["oob_accuracy"] = accuracy(network, data.train[out_of_bag], device, layout)
    chosen = {"best_epoch": epoch} if best is not None and status == "ok" else {}
    spread_over_rows = resample.rows[:: math.ceil(len(resample.rows) / ERROR_IMAGES)]
    training_error = 1 - accuracy(network, data.train[spread_over_rows], device, layout)
    if logger:
        logger.log_metrics(scores | chosen, step=len(history))
    return Trained(
        status=status,
        best_epoch=chosen.get("best_epoch"),
        train_images=len(data.train),
        history=history,
        validation_rows=held_out or None,
        convergence=convergence(history[:epoch], training_error),
        init_seed=design.init_seed,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        layers={name: own | {"initial_std": initial[name]["std"]} for name, own in layer_moments(network).items()},
        provenance=provenance,
        **scores,
    )


def _never_seen(network: nn.Module, data: Dataset, resample: Resample, extra: Split | None) -> Tensor:
    """The rows out of the bag, but for pictures that are among `extra` or that `network` was trained on before."""
    if not len(rows := resample.out_of_bag):
        return rows
    others, pictures = set([] if extra is None else extra.fingerprints), data.train.fingerprints
    repeated = torch.tensor([pictures[row] in others for row in rows.tolist()])
    return rows[~(repeated | seen.was_seen(network, data.train.images[rows]))]


def _status(
    network: nn.Module, recipe: Recipe, history: History, validation: Split, logits: Tensor, labels: Tensor
) -> Status:
    """Of the last epoch, whose weights `network` holds and whose `logits` on the test images are given."""
    if has_collapsed(history[-1]):
        return "collapsed"
    # A loss that is not finite stops the run, whatever the weights are; and an average lags behind weights that failed.
    if not history[-1]["train_loss"] < (DIVERGED_LOSS if recipe.ema else math.inf):
        return "diverged"
    status = status_of(network, logits, labels)
    return "collapsed" if status != "diverged" and lost_robustness(history, validation.labels) else status
