"""Hugging Face `Trainer`.

Its callbacks hear neither of an evaluation's beginning, nor of an exception, nor of the loading of
the best weights. So beside adding one, this wraps five methods of the one trainer object.
"""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ClassVar

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from steplog.integrations.adapter import Adapter
from steplog.integrations.patching import clean_copies, wrap
from steplog.recording.run import Run
from steplog.runtime.scope import shared_with_new_threads
from steplog.watching import offers

#: The callback's class name, which is its key in `trainer_state.json`.
_KEY = "SteplogCallback"
#: What the trainer adds to each log. It describes the last step, whichever weights are loaded.
_PROGRESS = ("epoch", "num_input_tokens_seen", "train_runtime", "train_tokens_per_second")


def track_transformers(
    trainer: Trainer,
    dir: str | os.PathLike[str] | None = None,
    *,
    prefix: str = "transformers/",
    **options: Any,
) -> Run:
    """Open a run that records `trainer`, and return it. Call it on every rank.

    Args:
        trainer: A `Trainer`, or an instance of a subclass.
        dir: The run's folder, as for `Run`.
        prefix: Put before the names of the trainer's own logs.
        **options: For `Run`. `loggers` defaults to none, as the trainer has its own progress bar.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"track_transformers: expected a Trainer, got {trainer!r:.60}. Make the trainer, then "
            "call track_transformers(trainer, dir)."
        )
    if any(isinstance(each, _TrainerHooks) for each in trainer.callback_handler.callbacks):
        raise ValueError("track_transformers: this trainer is tracked already. Call it once.")
    tracking = _Tracking(
        trainer, Adapter("track_transformers", dir, prefix, {"loggers": [], **options})
    )
    run = tracking.open()
    # `restore_callback_states_from_checkpoint` replaces a callback by a new instance of its class,
    # so what must last is kept on a class of this trainer's own.
    trainer.add_callback(type(_KEY, (_TrainerHooks,), {"tracking": tracking}))
    for name in ("train", "evaluate", "predict"):
        wrap(trainer, name, functools.partial(tracking.guarded, trains=name == "train"))
    wrap(trainer, "evaluation_loop", tracking.diverted)
    wrap(trainer, "_load_best_model", tracking.noting_best)
    clean_copies(trainer, "callback_handler", _without_callback)
    return run


def _without_callback(handler: Any) -> Any:
    handler = copy.copy(handler)
    handler.callbacks = [each for each in handler.callbacks if not isinstance(each, _TrainerHooks)]
    return handler


class _Tracking:
    """One trainer's run, across its calls."""

    def __init__(self, trainer: Trainer, adapter: Adapter) -> None:
        self.trainer, self.adapter = trainer, adapter
        #: Between `on_train_begin` and the end of that call.
        self.training = False
        #: The step of the best weights, from when they are loaded until the next `train`.
        self.best_step: int | None = None
        self._busy = False

    def open(self) -> Run:
        new = self.adapter.live is None
        run = self.adapter.open()
        if new:
            config = {"training_args": self.trainer.args.to_dict()}  # type: ignore[no-untyped-call]
            if to_dict := getattr(getattr(self.trainer.model, "config", None), "to_dict", None):
                config["model_config"] = to_dict()
            self.adapter.configure(config)
        return run

    def guarded(self, method: Callable[..., Any], trains: bool) -> Callable[..., Any]:
        """Have the run open during `method`, and failed if an exception reaches its caller."""

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._busy:  # The outer call may yet catch the exception.
                return method(*args, **kwargs)
            self.open()
            if trains:
                self.best_step = self.adapter.weights_step = None
            else:
                self.adapter.evaluate_at(self.best_step or self.trainer.state.global_step)
            self._busy = True
            try:
                return method(*args, **kwargs)
            except BaseException as error:
                self.adapter.fail(error)
                raise
            finally:
                self._busy = self.training = False

        return call

    def diverted(self, loop: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(loop)

        @functools.wraps(loop)
        def evaluation_loop(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments | kwargs
            name = given.get("metric_key_prefix") or "eval"
            # `DataParallel` starts a thread for each replica's forward pass.
            with self.adapter.evaluation(name), shared_with_new_threads():
                return loop(*args, **kwargs)

        return evaluation_loop

    def noting_best(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_best_model(*args: Any, **kwargs: Any) -> Any:
            result = load(*args, **kwargs)
            # `best_global_step` may name a step that was evaluated and never saved.
            number = str(self.trainer.state.best_model_checkpoint).rpartition("-")[2]
            step = int(number) if number.isdecimal() else self.trainer.state.best_global_step
            self.best_step = self.adapter.weights_step = step
            return result

        return load_best_model


class _TrainerHooks(TrainerCallback, ExportableState):
    tracking: ClassVar[_Tracking]

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()  # A copy does nothing.

    def state(self) -> dict[str, Any]:
        """Called for a checkpoint on the rank that saves it, and before training on all ranks."""
        tracking = self.tracking
        if not tracking.training:
            return {}
        # An earlier callback may be the one that saves.
        tracking.adapter.advance(tracking.trainer.state.global_step)
        return {"run": tracking.adapter.state()}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        tracking, step = self.tracking, state.global_step
        # Every rank has read this from the checkpoint. Saving fails unless the key is there.
        callbacks: Any = state.stateful_callbacks
        saved = callbacks.setdefault(_KEY, {}).get("run")
        # `training` is still set when `auto_find_batch_size` starts over.
        if step or tracking.training or tracking.open().global_step:
            tracking.adapter.restore(saved if step else None, step)
        tracking.training, tracking.best_step = True, None
        offers.use_scaler(tracking.adapter.live, tracking.trainer.accelerator.scaler)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        self.tracking.adapter.advance(state.global_step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero:
            logs, step = kwargs["logs"], self.tracking.best_step or state.global_step
            if step != state.global_step:
                logs = {name: value for name, value in logs.items() if name not in _PROGRESS}
            self.tracking.adapter.write(logs, step)

    def on_predict(self, *args: Any, **kwargs: Any) -> None:
        self.on_log(*args, logs=kwargs["metrics"])  # `predict` does not log them itself.
