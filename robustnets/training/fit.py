"""Training one network."""

import math
import os
from pathlib import Path

import torch
from lightning.pytorch.loggers import Logger
from torch import nn

from robustnets.data.dataset import Dataset
from robustnets.hardware import layout_for, pick_device, pick_precision
from robustnets.progress import Advance
from robustnets.seeds import all_seeded
from robustnets.training.batches import Batches
from robustnets.training.convergence import ERROR_IMAGES, convergence
from robustnets.training.designs import Design
from robustnets.training.isolation import lone_trainer
from robustnets.training.objectives.fast_fgsm import has_collapsed
from robustnets.training.outcome import Trained, accuracy, layer_moments, logits_of, status_of
from robustnets.training.recipes import Recipe
from robustnets.training.resident import ResidentClassifier

_ALL_THE_DATA = Design("seed", 0, 0)


def train_network(
    network: nn.Module,
    data: Dataset,
    recipe: str | Recipe,
    *,
    design: Design = _ALL_THE_DATA,
    device: str | torch.device = "auto",
    precision: str = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    logger: Logger | None = None,
    advance: Advance | None = None,
    cuda_graph: bool = False,
) -> Trained:
    """Train `network` in place from the weights that it has, and leave it on `device` in eval mode.

    Args:
        recipe: a preset's name, or a `Recipe`.
        design: which examples it sees, and in which order; by default all of them, as seed replicate 0 does.
        precision: `auto`, `fp32`, or mixed `bf16` or `fp16`.
        checkpoint: a file that is saved after epochs. If it is there already, training goes on from it.
        logger: gets a row for each epoch, and one with the final scores.
        advance: told how far training is, before each step.
        cuda_graph: on a GPU, record the step and replay it. Only for a network that decides nothing in Python.
    """
    recipe, device = Recipe.of(recipe), pick_device(device)
    precision, saved = pick_precision(precision, device), None if checkpoint is None else Path(checkpoint).expanduser()
    initial, resample = layer_moments(network), design.resample(len(data.train))
    network.to(device)
    layout = layout_for(network, data.train.images[:2].to(device) / 255)
    batches = Batches(data.train, resample, recipe, data.mirror, design.order_seed, device, layout)
    module = ResidentClassifier(
        network.train(), recipe, batches, precision=precision, cuda_graph=cuda_graph, checkpoint=saved, advance=advance
    )
    if layout == torch.channels_last:
        module.to(memory_format=layout)
    with (
        lone_trainer(device, max_epochs=recipe.epochs, logger=logger or False) as trainer,
        all_seeded(design.order_seed, device),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        trainer.fit(module, ckpt_path=saved if saved and saved.exists() else None)
    history = module.history
    # The trainer and the module hold each other, and a collection to part them takes longer than a small training.
    for cyclic in (trainer.optimizers[0], module, batches):
        vars(cyclic).clear()

    network.to(device).eval().zero_grad()
    logits, labels = logits_of(network, data.test, device, layout), data.test.labels
    scores = {
        "test_accuracy": (logits.argmax(1) == labels).double().mean().item(),
        "test_loss": nn.functional.cross_entropy(logits, labels).item(),
    }
    if len(resample.out_of_bag):
        scores["oob_accuracy"] = accuracy(network, data.train[resample.out_of_bag], device, layout)
    spread_over_rows = resample.rows[:: math.ceil(len(resample.rows) / ERROR_IMAGES)]
    training_error = 1 - accuracy(network, data.train[spread_over_rows], device, layout)
    if logger:
        logger.log_metrics(scores, step=len(history))
    return Trained(
        status="collapsed" if has_collapsed(history[-1]) else status_of(network, logits, labels),
        train_images=len(data.train),
        history=history,
        convergence=convergence(history, training_error),
        init_seed=design.init_seed,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        layers={name: own | {"initial_std": initial[name]["std"]} for name, own in layer_moments(network).items()},
        **scores,
    )
