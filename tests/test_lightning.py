import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

from swarmfit import PSO, InputError
from swarmfit.lightning import SwarmMixin

pytestmark = pytest.mark.filterwarnings("ignore", "error::swarmfit.SwarmfitWarning")
X = torch.randn(48, 2, generator=torch.Generator().manual_seed(0))
Y = (X.sum(1) > 0).long()


class ClassifierModule(SwarmMixin, pl.LightningModule):
    def __init__(self, vectorise=False):
        super().__init__()
        torch.manual_seed(0)
        self.vectorise = vectorise
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))
        self.row_count = SumMetric()

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self.layers(batch[0]), batch[1])
        self.row_count.update(len(batch[0]))
        self.log_dict({"loss": loss}, on_epoch=True, on_step=False)
        return {"loss": loss}

    def configure_optimizers(self):
        return PSO(self.parameters(), 8, vectorise=self.vectorise)


def fit_module(model, epoch_count, batch_size=48, checkpoint_path=None, **settings):
    output_settings = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = settings.get("callbacks", [])
    has_checkpoint = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    settings = {
        "accelerator": "cpu",
        "enable_checkpointing": has_checkpoint,
        **output_settings,
        **settings,
    }
    trainer = pl.Trainer(max_epochs=epoch_count, **settings)
    trainer.fit(model, DataLoader(TensorDataset(X, Y), batch_size), ckpt_path=checkpoint_path)
    return trainer


@pytest.mark.parametrize("vectorise", [False, True])
def test_only_best_particle_updates_logs_and_metrics_without_gradients(vectorise):
    model = ClassifierModule(vectorise)
    trainer = fit_module(model, 12)
    assert trainer.global_step == model.layers[1].num_batches_tracked == 12
    assert model.row_count.compute() == 12 * 48
    assert all(parameter.grad is None for parameter in model.parameters())
    loss = cross_entropy(model.layers(X), Y).item()
    assert trainer.callback_metrics["loss"].item() == pytest.approx(loss)
    assert loss < 0.3


@pytest.mark.parametrize("vectorise", [False, True])
def test_resumed_run_equals_uninterrupted_run(vectorise, tmp_path):
    uninterrupted, resumed, checkpoint = (
        ClassifierModule(vectorise),
        ClassifierModule(vectorise),
        ModelCheckpoint(tmp_path),
    )
    fit_module(uninterrupted, 4, batch_size=24)
    fit_module(ClassifierModule(vectorise), 2, batch_size=24, callbacks=[checkpoint])
    torch.load(checkpoint.best_model_path, weights_only=True)
    fit_module(resumed, 4, batch_size=24, checkpoint_path=checkpoint.best_model_path)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_early_stopping_monitors_logged_loss():
    early_stopping = EarlyStopping("loss", min_delta=0.05, patience=3)
    assert 3 < fit_module(ClassifierModule(), 100, callbacks=[early_stopping]).current_epoch < 30


def test_training_step_returning_none_skips_batch():
    class SkippingModule(ClassifierModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else None

    model = SkippingModule()
    fit_module(model, 2, batch_size=24)
    assert model.row_count.compute() == 48


def test_mixin_does_not_affect_other_optimizers():
    class AdamModule(ClassifierModule):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    assert fit_module(AdamModule(), 12).callback_metrics["loss"] < 0.3


def test_multiple_ranks_without_ddp_are_rejected():
    strategy = SingleDeviceStrategy()
    strategy.world_size = 2
    with pytest.raises(InputError, match="whole model on each rank; got SingleDeviceStrategy"):
        fit_module(ClassifierModule(), 1, strategy=strategy)


def test_wrong_base_order_and_gradient_accumulation_are_rejected():
    with pytest.raises(InputError, match="must come first"):
        type("MixinLast", (pl.LightningModule, SwarmMixin), {})
    with pytest.raises(InputError, match="larger batch"):
        fit_module(ClassifierModule(), 1, accumulate_grad_batches=2)
