"""The plain stack that robust_training.py compares with: Lightning, torchattacks, a DataLoader and float32."""

import time

import lightning
import torch
import torchattacks
from torch.nn import functional
from training import Pictures

EPS = 8 / 255
BETA = 6
STEPS_BETWEEN_SAVES = 50
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def plain_loss(adversary, network, images, labels, steps):
    """Each of our objectives as its users write it. torchattacks attacks in eval mode."""
    if adversary == "none":
        return functional.cross_entropy(network(images), labels)
    attack = {
        "fgsm": lambda: torchattacks.FFGSM(network, EPS, 1.25 * EPS),
        "trades": lambda: torchattacks.TPGD(network, EPS, 2 / 255, steps),
    }.get(adversary, lambda: torchattacks.PGD(network, EPS, 2 / 255, steps))()
    attacked = network(attack(images, labels))
    if adversary in ("fgsm", "pgd"):
        return functional.cross_entropy(attacked, labels)
    clean = network(images)
    divergence = functional.kl_div(attacked.log_softmax(1), clean.softmax(1), reduction="none").sum(1)
    if adversary == "trades":
        return functional.cross_entropy(clean, labels) + BETA * divergence.mean()
    wrong = attacked.softmax(1).scatter(1, labels[:, None], 0).amax(1)
    doubt = 1 - clean.softmax(1).gather(1, labels[:, None])[:, 0]
    return functional.cross_entropy(attacked, labels) + (BETA * divergence * doubt - (1.0001 - wrong).log()).mean()


class Plain(lightning.LightningModule):
    """Trains for so many `steps` by SGD, at a rate that rises for a fifth of them and then falls to zero.

    Lightning's epoch is the steps between two saves, so that a run can go on from one. `seconds` leaves the saves out.
    """

    def __init__(self, network, split, adversary, attack_steps, *, steps, batch_size, rate, before_step=None):
        super().__init__()
        self.network, self.pictures, self.adversary, self.attack_steps = (
            network,
            Pictures(split),
            adversary,
            attack_steps,
        )
        self.steps, self.batch_size, self.rate, self.before_step, self.seconds = steps, batch_size, rate, before_step, 0
        generator, passes = torch.Generator().manual_seed(0), range(1 + steps * batch_size // len(split))
        self.order = torch.cat([torch.randperm(len(split), generator=generator) for _ in passes]).tolist()

    def train_dataloader(self):
        rows = self.order[self.global_step * self.batch_size :][: STEPS_BETWEEN_SAVES * self.batch_size]
        return torch.utils.data.DataLoader(self.pictures, self.batch_size, sampler=rows)

    def training_step(self, batch, _):
        if self.before_step:
            self.before_step()
        return plain_loss(self.adversary, self.network, *batch, self.attack_steps)

    def configure_optimizers(self):
        def share(step):
            done = (step + 0.5) / self.steps
            return max(0, min(done / 0.2, (1 - done) / 0.8))

        sgd = torch.optim.SGD(self.parameters(), lr=self.rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
        return [sgd], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(sgd, share), "interval": "step"}]

    def on_train_start(self):
        self.began = time.process_time()  # Lightning resumes without calling on_train_epoch_start

    def on_train_epoch_start(self):
        torch.manual_seed(self.global_step)
        self.began = time.process_time()

    def on_train_epoch_end(self):
        self.seconds += time.process_time() - self.began
        if self.checkpoint:
            self.trainer.save_checkpoint(self.checkpoint)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seconds"] = self.seconds

    def on_load_checkpoint(self, checkpoint):
        self.seconds = checkpoint["seconds"]

    def fit(self, checkpoint=None):
        self.checkpoint = checkpoint
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=self.steps, reload_dataloaders_every_n_epochs=1, **QUIET
        )
        trainer.fit(self, ckpt_path=checkpoint if checkpoint and checkpoint.exists() else None)
