"""Training a user's `LightningModule` with `swarmfit.PSO`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric, MetricCollection

from swarmfit.errors import InputError
from swarmfit.optim.optimizer import PSO

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule as Base
else:  # Without a base class, the mixin also works with the `lightning` package's module.
    Base = object


class _SkippedBatchError(Exception):
    """`training_step` returned `None`."""


class SwarmMixin(Base):
    """Put this before `LightningModule` among a module's bases, and return a `PSO` as optimizer.

    `training_step` then runs for each particle without a backward pass. Only its last run, with
    the best weights, logs and updates metrics. With any other optimizer, the mixin does nothing.
    """

    _is_in_pso_step = False
    _is_logging_disabled = False  # True while that step evaluates particles.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(
            base.__name__ == "LightningModule"
            for base in cls.__mro__[: cls.__mro__.index(SwarmMixin)]
        ):
            raise InputError(
                "SwarmMixin must come first among the base classes: "
                f"class {cls.__name__}(SwarmMixin, LightningModule)"
            )

    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Any,
        optimizer_closure: Callable[[], Any] | None = None,
    ) -> None:
        """Step a `PSO` with side effects for the best particle only, or defer to Lightning."""
        if not isinstance(optimizer, PSO) or optimizer_closure is None:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
            return
        self._validate_pso_trainer()
        metric_copies = [
            (parent, name, metric.clone()) for parent, name, metric in _find_metrics(self)
        ]

        def compute_quiet_loss() -> Tensor:
            with self._suppress_side_effects(metric_copies):
                loss = optimizer_closure()
            if loss is None:
                raise _SkippedBatchError
            return loss

        self._is_in_pso_step = True
        try:
            optimizer.step(closure=optimizer_closure, quiet=compute_quiet_loss)
        except _SkippedBatchError:
            optimizer_closure()
        finally:
            self._is_in_pso_step = False

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Skip the backward pass during a `PSO` step."""
        if not self._is_in_pso_step:
            super().backward(loss, *args, **kwargs)

    def optimizer_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Skip zeroing the gradients during a `PSO` step."""
        if not self._is_in_pso_step:
            super().optimizer_zero_grad(*args, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Skip logging while `PSO` evaluates particles."""
        if not self._is_logging_disabled:
            super().log(*args, **kwargs)

    def _validate_pso_trainer(self) -> None:
        trainer = self.trainer
        if trainer.accumulate_grad_batches != 1:
            raise InputError(
                f"accumulate_grad_batches must be 1; got {trainer.accumulate_grad_batches}. PSO "
                "has no gradients to accumulate, so use a larger batch instead"
            )
        if trainer.precision == "16-mixed":
            raise InputError(
                "precision=16-mixed scales gradients, and PSO has none. Use bf16-mixed"
            )
        strategy = trainer.strategy
        if trainer.world_size > 1 and not isinstance(strategy.model, DistributedDataParallel):
            raise InputError(
                f"strategy must keep the whole model on each rank; got {type(strategy).__name__}. "
                'Use "ddp" with PSO'
            )

    @contextmanager
    def _suppress_side_effects(
        self, metric_copies: Sequence[tuple[nn.Module, str, nn.Module]]
    ) -> Iterator[None]:
        """Disable logging, and swap in `metric_copies` to absorb the metric updates."""
        metrics = [(parent, name, getattr(parent, name)) for parent, name, _ in metric_copies]
        for parent, name, metric_copy in metric_copies:
            parent.add_module(name, metric_copy)
        self.__dict__["_is_logging_disabled"] = True
        try:
            yield
        finally:
            self.__dict__["_is_logging_disabled"] = False
            for parent, name, metric in metrics:
                parent.add_module(name, metric)


def _find_metrics(module: nn.Module) -> Iterator[tuple[nn.Module, str, Metric | MetricCollection]]:
    for name, child in module.named_children():
        if isinstance(child, Metric | MetricCollection):
            yield module, name, child
        else:
            yield from _find_metrics(child)
