"""PyTorch Lightning: a callback for steps and checkpoints, with a logger for `self.log`.

The callback is made before any rank exists, and may be pickled or forked into the ranks. So the run
opens in `setup`, the first hook that has a process group.

Evaluation is diverted by wrapping the trainer's loops. Hooks would miss what the module and other
callbacks log in their own start and end hooks, and the tuner's trials, which run without callbacks.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.trainer.states import TrainerFn

from steplog import store
from steplog.integrations.adapter import Adapter
from steplog.recording.groups import discarding, group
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
        # Spawned ranks end with each `fit` or `test`, and cannot hand a folder to the next ones.
        root = os.environ.get("STEPLOG_DIR") or "runs"
        self._dir_if_spawned = store.new_run_dir(root, options.get("name")) if dir is None else None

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
        if stage != TrainerFn.FITTING:
            adapter.evaluate_at(trainer.global_step or None)
        others = [logger for logger in trainer.loggers if not isinstance(logger, _Logger)]
        trainer.loggers = [*others, _Logger(adapter, trainer)]
        loops: list[tuple[Any, str | None]] = [
            (trainer.fit_loop, None),
            (trainer.fit_loop.epoch_loop.val_loop, "val"),
            (trainer.validate_loop, "val"),
            (trainer.test_loop, "test"),
            (trainer.predict_loop, "predict"),
        ]
        for loop, name in loops:
            loop.run = functools.partial(self._run_loop, loop, name)

    def _run_loop(self, loop: Any, name: str | None) -> Any:
        trainer, run = loop.trainer, type(loop).run
        if trainer.sanity_checking or self not in trainer.callbacks:
            with discarding("trial"):
                return run(loop)
        if name is None:
            return run(loop)
        with group(name):
            return run(loop)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # As when another Trainer starts afresh, or this one goes on after an exception.
        self._adapter.train_from(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._adapter.advance(trainer.global_step)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._adapter.advance(trainer.global_step)  # An earlier callback may be the one that saves.
        if (state := self._adapter.state()) is not None:
            checkpoint[_KEY] = state

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._adapter.live is None:
            return
        if trainer.state.fn == TrainerFn.FITTING:
            self._adapter.restore(checkpoint.get(_KEY), checkpoint.get("global_step"))
        else:
            self._adapter.evaluate_at(checkpoint.get("global_step"))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # A SystemExit without a code would read as a success. Each package has its own class.
        stopped = type(exception).__name__ == "SIGTERMException"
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
    def version(self) -> int | str | None:
        # The progress bar joins the loggers' distinct versions, and would show "v_num=0_".
        others = (each for each in self._trainer.loggers if each is not self)
        return next((each.version for each in others), "")

    @property
    def save_dir(self) -> str:
        return self._trainer.default_root_dir

    def log_hyperparams(
        self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any
    ) -> None:
        self._adapter.configure(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # `step` is of no use: it is one behind `global_step` in training, and counts evaluation
        # batches in evaluation.
        trainer, run = self._trainer, self._adapter.run
        if run is not None and trainer.is_global_zero:
            batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
            # What is logged before a batch is done, such as a learning rate, is the coming step's.
            coming = trainer.training and batches.ready > batches.processed
            self._adapter.write(metrics, run.global_step + coming)
