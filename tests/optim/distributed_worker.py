"""One of two gloo ranks: `python distributed_worker.py DIRECTORY RANK`. It saves its results."""

import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from swarmfit import PSO, InputError, SwarmfitWarning
from swarmfit.lightning import SwarmMixin

STEP_COUNT = 4
X = torch.randn(32, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] * X[:, 1:2]


def create_model(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *layers, nn.Tanh(), nn.Linear(4, 1)).double()


def train_model(model, rows, loss_function=mse_loss, **settings):
    optimizer, call_counts = PSO(model.parameters(), 12, **settings), []

    def closure():
        call_counts[-1] += 1
        return loss_function(model(X[rows]), Y[rows])

    for _ in range(STEP_COUNT):
        call_counts.append(0)
        loss = optimizer.step(closure)
    tensors = [*model.parameters(), *model.buffers()]
    return {"tensors": tensors, "loss": loss, "call_count": call_counts[-1]}


def compute_loss_and_gradients(outputs, targets):
    loss = mse_loss(outputs, targets)
    loss.backward()
    return loss


class ManualModule(pl.LightningModule):
    def __init__(self, **settings):
        super().__init__()
        self.layers, self.settings, self.call_count = create_model(), settings, 0
        self.automatic_optimization = False

    def compute_loss(self, batch):
        self.call_count += 1
        return mse_loss(self.layers(batch[0]), batch[1])

    def on_train_batch_start(self, batch, batch_idx):
        self.call_count = 0

    def training_step(self, batch, batch_idx):
        self.optimizers().step(closure=partial(self.compute_loss, batch))

    def configure_optimizers(self):
        return PSO(self.parameters(), 12, **self.settings)


class AutomaticModule(SwarmMixin, ManualModule):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.automatic_optimization = True

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        self.log("loss", loss, sync_dist=True)
        return loss


def fit_module(module):
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        precision="64-true",
        max_epochs=STEP_COUNT,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(X, Y), len(X)))
    return {"tensors": [*module.parameters()], "call_count": module.call_count}


def create_cases(rank):
    rows = slice(rank, None, 2)

    def train_replica(*layers, **settings):
        return train_model(DistributedDataParallel(create_model(*layers)), rows, **settings)

    def compute_unvectorisable_loss(outputs, targets):
        dist.all_reduce(torch.ones(1))  # The ranks must call this equally often.
        loss = mse_loss(outputs, targets)
        return loss.item() if rank else loss

    def train_different_weights():
        wrapper = DistributedDataParallel(create_model())
        wrapper.module[0].bias.data += rank
        return train_model(wrapper, rows)

    def train_low_rank(width):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1)).double()
        wrapper, initial_loss = DistributedDataParallel(model), mse_loss(model(X), Y).item()
        optimizer = PSO(model.parameters(), 12, seed=rank, rule="low_rank", vectorise=True)
        with (
            patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
            patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast,
        ):
            optimizer.step(lambda: mse_loss(wrapper(X[rows]), Y[rows]), iterations=60)
        calls = all_reduce.call_args_list + broadcast.call_args_list
        return {
            "tensors": [*model.parameters()],
            "loss_ratio": mse_loss(model(X), Y).item() / initial_loss,
            "max_message_size": max(call.args[0].numel() for call in calls),
        }

    def train_subgroup():
        groups = [dist.new_group([index]) for index in range(2)]
        wrapper = DistributedDataParallel(create_model(), process_group=groups[rank])
        return train_model(wrapper, rows)

    return {
        "single_process": lambda: train_model(create_model(), slice(None)),
        "low_rank": lambda: train_low_rank(4),
        "low_rank_wide": lambda: train_low_rank(400),
        "unwrapped": lambda: train_model(create_model(), rows),
        "subgroup": train_subgroup,
        "sequential": train_replica,
        "vectorised": lambda: train_replica(vectorise=True),
        "rank_seed": lambda: train_replica(seed=rank),
        "backward": lambda: train_replica(loss_function=compute_loss_and_gradients),
        "no_seed": lambda: train_replica(seed=None),
        "buffers": lambda: train_replica(nn.BatchNorm1d(4), nn.Dropout(0.1), vectorise=True),
        "fallback": lambda: train_replica(
            loss_function=compute_unvectorisable_loss, vectorise=True
        ),
        "different_settings": lambda: train_replica(weight_decay=rank),
        "different_weights": train_different_weights,
        "workers": lambda: train_replica(workers=2),
        "automatic": lambda: fit_module(AutomaticModule()),
        "automatic_vectorised": lambda: fit_module(AutomaticModule(vectorise=True)),
        "automatic_no_seed": lambda: fit_module(AutomaticModule(seed=None)),
        "manual": lambda: fit_module(ManualModule()),
        "manual_vectorised": lambda: fit_module(ManualModule(vectorise=True)),
        "manual_no_seed": lambda: fit_module(ManualModule(seed=None)),
    }


def run_case(case):
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            result = case()
        except InputError as error:
            result = {"error": str(error)}
    categories = [warning.category for warning in caught_warnings]
    return result | {"warning_count": categories.count(SwarmfitWarning)}


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group(
        "gloo", (directory / "store").as_uri(), timedelta(seconds=120), world_size=2, rank=rank
    )
    results = {name: run_case(case) for name, case in create_cases(rank).items()}
    torch.save(results, directory / f"{rank}.pt")
    dist.destroy_process_group()
