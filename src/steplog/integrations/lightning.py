"""PyTorch Lightning: a callback for steps, evaluation and checkpoints, with a logger for `self.log`.

The callback is made before any rank exists, and may be pickled or forked into the ranks. So the run
opens in `setup`, the first hook that has a process group.
"""

from __future__ import annotations

import multiprocessing
import os
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from steplog import store
from steplog.integrations.adapter import Adapter
from steplog.recording.groups import Group, group
from steplog.recording.run import Run

_KEY = "steplog"


class LightningCallback(Callback):
    """Records a Lightning `Trainer`: `Trainer(callbacks=[LightningCallback("runs/baseline")])`.

    Args:
        dir: The run's folder, as for `Run`.
        prefix: Put before the names from `self.log`.
        **options: For `Run`. `loggers` defaults to none, as Lightning has its own progress bar.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        prefix: str = "lightning/",
        **options: Any,
    ) -> None:
        self._adapter = Adapter("LightningCallback", dir, prefix, {"loggers": [], **options})
        self._group: Group | None = None
        # Spawned ranks end with each `fit` or `test`, and cannot hand a folder to the next ones.
        root = os.environ.get("STEPLOG_DIR") or "runs"
        self._dir_if_spawned = store.new_run_dir(root, options.get("name")) if dir is None else None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_group": None}

    @property
    def run(self) -> Run:
        """The run. It opens when the trainer sets up, in each rank's process."""
        if self._adapter.run is None:
            raise RuntimeError(
                "LightningCallback.run: no run has opened in this process. Use it in a hook or "
                "after fit(); after ddp_spawn, read the folder with open_run()."
            )
        return self._adapter.run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        adapter = self._adapter
        if adapter.dir is None and multiprocessing.parent_process() is not None:
            adapter.dir = trainer.strategy.broadcast(self._dir_if_spawned)
        adapter.open()
        others = [logger for logger in trainer.loggers if not isinstance(logger, _Logger)]
        trainer.loggers = [*others, _Logger(adapter, trainer)]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run.global_step != trainer.global_step:  # as when another Trainer starts afresh
            self._adapter.restore(None, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._adapter.advance(trainer.global_step)

    def _enter(self, name: str) -> None:
        self._group = group(name).__enter__()

    def _leave(self, keep: bool = True) -> None:
        entered, self._group = self._group, None
        if entered is not None:  # A group that is left by an exception stores nothing.
            entered.__exit__(None if keep else Exception, None, None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("sanity_check" if trainer.sanity_checking else "val")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave(keep=not trainer.sanity_checking)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("test")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave()

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("predict")

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._adapter.advance(trainer.global_step)  # An earlier callback may be the one that saves.
        if (state := self._adapter.state()) is not None:
            checkpoint[_KEY] = state

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        run = self._adapter.live
        # Testing the best checkpoint after a fit must not take the run back to that step.
        if run is not None and (trainer.state.fn == TrainerFn.FITTING or not run.global_step):
            self._adapter.restore(checkpoint.get(_KEY), checkpoint.get("global_step"))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._leave(keep=False)
        # SIGTERMException is a SystemExit without a code, which would read as a success.
        stopped = isinstance(exception, SIGTERMException)
        self._adapter.fail(KeyboardInterrupt() if stopped else exception)


class _Logger(Logger):
    """Receives `self.log` values and hyperparameters, on every rank.

    Lightning derives paths from its first logger. With an empty name and version and the trainer's
    own root, checkpoints stay where `logger=False` puts them.
    """

    def __init__(self, adapter: Adapter, trainer: Trainer) -> None:
        self._adapter, self._trainer = adapter, trainer

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return self._trainer.default_root_dir

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        self._adapter.configure(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # `step` is of no use: it is one behind `global_step` in training, and counts evaluation
        # batches in evaluation.
        trainer, run = self._trainer, self._adapter.run
        if run is not None and trainer.is_global_zero:
            batches = trainer.fit_loop.epoch_loop.batch_progress.current
            # What is logged before a batch is done, such as a learning rate, is the coming step's.
            coming = trainer.training and batches.ready > batches.processed
            self._adapter.write(metrics, run.global_step + coming)
