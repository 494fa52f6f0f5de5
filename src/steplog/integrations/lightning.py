"""PyTorch Lightning: a callback for steps, checkpoints and `self.log`.

The callback is made before any rank exists, and may be pickled or forked into the ranks. So the run
opens in `setup`, the first hook that has a process group.

Evaluation is diverted by wrapping the trainer's loops. Hooks would miss what the module and other
callbacks log in their own start and end hooks, and the tuner's trials, which run without callbacks.

`self.log` is read where Lightning hands it to the loggers, so `logger=False` can stay without one.
"""

from __future__ import annotations

import copy
import multiprocessing
import os
import sys
import weakref
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from steplog.integrations.adapter import Adapter
from steplog.integrations.own_steps import OwnSteps
from steplog.integrations.patching import wrap
from steplog.recording.groups import discarding
from steplog.recording.run import Run
from steplog.store.format.paths import new_run_dir
from steplog.watching import offers


def _uses_older_name() -> bool:
    """Follow the script's import, as Lightning 2.2 refuses the other package's callbacks."""
    if sys.modules.get("lightning"):
        return False
    return bool(sys.modules.get("pytorch_lightning")) or (
        not find_spec("lightning") and bool(find_spec("pytorch_lightning"))
    )


if TYPE_CHECKING or not _uses_older_name():
    from lightning.fabric.loggers.logger import _DummyExperiment
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.trainer.states import TrainerFn
else:  # The same code under its older name.
    from lightning_fabric.loggers.logger import _DummyExperiment
    from pytorch_lightning import Callback, LightningModule, Trainer
    from pytorch_lightning.loggers import Logger
    from pytorch_lightning.trainer.states import TrainerFn

_KEY, _OWN_STEPS = "steplog", "steplog_own_steps"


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
        self._dir_if_spawned = new_run_dir(root, options.get("name")) if dir is None else None
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        adapter = copy.copy(self._adapter)  # so that not even a shallow copy shares the run
        return vars(self) | {"_adapter": adapter, "_own_steps": None, "_loaded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also gives a copy, or a pickle of an earlier version, what is never handed on."""
        vars(self).update(state)
        self._own_steps = OwnSteps(self._adapter)
        #: The module into which an evaluation has loaded a checkpoint, and the checkpoint's step.
        self._loaded: tuple[weakref.ref[LightningModule], int] | None = None

    @property
    def run(self) -> Run:
        """The run. It opens when the trainer sets up, in each rank's process."""
        if self._adapter.run is None:
            raise RuntimeError(
                "LightningCallback.run: no run has opened in this process. Use it in a hook or "
                "after fit(); after ddp_spawn, read the folder with open_run()."
            )
        return self._adapter.run

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        adapter = self._adapter
        trainer.loggers = [each for each in trainer.loggers if not isinstance(each, _LogRelay)]
        if adapter.is_copy:
            adapter.warn(
                "copy",
                "This LightningCallback is a copy of one that has opened its run, so it records "
                "nothing. Give the trainer a new LightningCallback with a folder of its own.",
            )
            return
        if adapter.dir is None and multiprocessing.parent_process() is not None:
            adapter.dir = trainer.strategy.broadcast(self._dir_if_spawned)
        adapter.open()
        if stage == TrainerFn.FITTING:
            self._loaded = adapter.weights_step = None
        elif self._loaded is not None and self._loaded[0]() is pl_module:
            adapter.evaluate_at(self._loaded[1])
        else:
            adapter.evaluate_at(trainer.global_step or None)
        logger = _LogRelay(adapter, self._own_steps, trainer)
        if trainer.loggers or any(map(_needs_logger, trainer.callbacks)):
            trainer.loggers = [*trainer.loggers, logger]
        wrap(trainer._logger_connector, "log_metrics", logger.beside)
        checkpoints = trainer._checkpoint_connector
        wrap(checkpoints, "resume_end", lambda end: partial(self._resumed, trainer, end))
        loops: list[tuple[Any, str | None]] = [
            (trainer.fit_loop, None),
            (trainer.fit_loop.epoch_loop.val_loop, "val"),
            (trainer.validate_loop, "val"),
            (trainer.test_loop, "test"),
            (trainer.predict_loop, "predict"),
        ]
        for loop, name in loops:
            wrap(loop, "run", partial(self._diverted, trainer, name))

    def _resumed(self, trainer: Any, resume_end: Callable[[], None]) -> None:
        """Called before each loop, when the weights and the hyperparameters are in place."""
        module, checkpoint = trainer.lightning_module, trainer._checkpoint_connector
        # `on_load_checkpoint` does not hear of a checkpoint that has only weights.
        step = checkpoint._loaded_checkpoint.get("global_step")
        if step is not None and trainer.state.fn != TrainerFn.FITTING:
            self._loaded = weakref.ref(module), step
            self._adapter.evaluate_at(step)
        if getattr(trainer, "enable_autolog_hparams", True) and self in trainer.callbacks:
            for source in (trainer.datamodule, module):
                if source is not None and source._log_hyperparams:
                    given = source.hparams_initial
                    self._adapter.configure({k: v for k, v in given.items() if k != "_class_path"})
        resume_end()

    def _diverted(
        self, trainer: Any, name: str | None, run: Callable[[], Any]
    ) -> Callable[[], Any]:
        def run_loop() -> Any:
            if trainer.sanity_checking or self not in trainer.callbacks:
                try:
                    with discarding("trial"):
                        return run()
                finally:
                    offers.trial_ended()
            if name is None:
                return run()
            with self._adapter.evaluation(name):
                return run()

        return run_loop

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # As when another Trainer starts afresh, or this one goes on after an exception.
        adapter, step = self._adapter, trainer.global_step
        offers.use_scaler(adapter.live, getattr(trainer.precision_plugin, "scaler", None))
        if adapter.is_copy or not adapter.train_from(step):
            return
        if step:
            self._own_steps.restore(self._own_steps.state(), step)
        else:
            self._own_steps.clear()

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._adapter.advance(trainer.global_step)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._adapter.advance(trainer.global_step)  # An earlier callback may be the one that saves.
        if (state := self._adapter.state()) is not None:
            checkpoint[_KEY] = state
        if (points := self._own_steps.state()) is not None:
            checkpoint[_OWN_STEPS] = points

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._adapter.live is None:
            return
        if trainer.state.fn == TrainerFn.FITTING:
            self._adapter.restore(checkpoint.get(_KEY), checkpoint.get("global_step"))
            if trainer.is_global_zero:
                self._own_steps.restore(checkpoint.get(_OWN_STEPS), self._adapter.step)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # A SystemExit without a code would read as a success. Each package has its own class.
        stopped = type(exception).__name__ == "SIGTERMException"
        self._adapter.fail(KeyboardInterrupt() if stopped else exception)


def _needs_logger(callback: Callback) -> bool:
    """Whether Lightning refuses it under `logger=False`. Each package has its own classes."""
    names = {kind.__name__ for kind in type(callback).__mro__}
    return not names.isdisjoint(("LearningRateMonitor", "DeviceStatsMonitor"))


class _LogRelay(Logger):
    """Receives what is sent to all of `trainer.loggers`, and through `beside`, `self.log`.

    Lightning derives paths from its first logger. With an empty name and version and the trainer's
    own root, checkpoints stay where `logger=False` puts them.
    """

    def __init__(self, adapter: Adapter, own_steps: OwnSteps, trainer: Trainer) -> None:
        self._adapter, self._own_steps, self._trainer = adapter, own_steps, trainer

    def __bool__(self) -> bool:
        return False  # It is `self.logger` only under `logger=False`.

    @property
    def experiment(self) -> Any:
        """Takes any call, for code that uses the `experiment` of each logger."""
        return _DummyExperiment()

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
        # Lightning's monitors give a count of batches that only stands for "now". By its value it
        # cannot be told from a step that the user has chosen.
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        self._write(metrics, None if caller in ("lightning", "pytorch_lightning") else step)

    def beside(self, log_metrics: Callable[..., None]) -> Callable[..., None]:
        """Wrap the call that hands `self.log`'s values to the loggers, if there are any."""
        trainer = self._trainer

        def log_to_both(metrics: Mapping[str, Any], step: int | None = None) -> None:
            loggers = trainer.loggers
            trainer.loggers = [each for each in loggers if each is not self]
            try:
                log_metrics(metrics, step)
            finally:
                trainer.loggers = loggers
            if not metrics or not self._writes():
                return
            row = dict(metrics)
            if step is not None and trainer.evaluating:
                self._own_steps.write_batch(row, step)
                return
            if step is None and "step" in row:
                step = int(row.pop("step"))
            elif step is None and trainer.state.fn == TrainerFn.FITTING:
                row.setdefault("epoch", trainer.current_epoch)
            self._write(row, step)

        return log_to_both

    def _writes(self) -> bool:
        trainer: Any = self._trainer
        # The tuner takes the callbacks away for its trials.
        is_trial = not any(isinstance(each, LightningCallback) for each in trainer.callbacks)
        return self._adapter.run is not None and trainer.is_global_zero and not is_trial

    def _write(self, metrics: Mapping[str, Any], step: int | None) -> None:
        if not self._writes():
            return
        if step is not None:
            self._own_steps.write(metrics, step)
            return
        batches: Any = self._trainer.fit_loop.epoch_loop.batch_progress.current
        # What is logged before a batch is done, such as a learning rate, is the coming step's.
        coming = self._trainer.training and batches.ready > batches.processed
        self._adapter.write(metrics, self._adapter.step + coming)
