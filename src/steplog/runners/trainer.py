"""A thin trainer: the loops around an optimizer step, its callbacks, and its checkpoints."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.data import DataLoader

from steplog.loggers import Callback, Logger, ProgressLogger
from steplog.recording import hosting
from steplog.recording.run import Run
from steplog.runners import collectives, randomness
from steplog.runners.data.collation import Collator
from steplog.runners.data.feeding import Feeding
from steplog.runners.evaluation import Evaluation, Observer, check_runners, evaluate
from steplog.runners.executors import BaseRunner
from steplog.runners.models import ddp_of, device_of, pad_token_of, sharded_modules
from steplog.runners.rounds import execute
from steplog.runners.training import checkpoints
from steplog.runners.training.updates import Updater
from steplog.runtime.arguments import positive

#: How many trainers each run has had. Each has checkpoints of its own.
_trainers: WeakKeyDictionary[Run, int] = WeakKeyDictionary()


class Trainer(Updater):
    """Trains a model under a run. Make one on every rank.

    Args:
        run: The open run. Its loggers get the `Callback` hooks, on rank 0.
        model: Plain, or under DDP or FSDP2. What no wrapper keeps equal on the ranks, this does.
        optimizer: Of the model's parameters.
        loss: `loss(model, batch)` returns the batch's mean loss; with its weight as a pair, if the
            mean is not over the examples but, say, over tokens.
        scheduler: Stepped after each optimizer step.
        max_grad_norm: Clip the gradients to this norm, and log theirs.
        callbacks: They get the hooks on every rank.

    Attributes:
        global_step: The optimizer steps taken.
        evaluation: The result of the newest validation, or None.
    """

    def __init__(
        self,
        run: Run,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[[Any, Any], Any],
        *,
        scheduler: Any = None,
        max_grad_norm: float | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        kinds = (run, Run), (model, nn.Module), (optimizer, torch.optim.Optimizer)
        if not all(isinstance(*pair) for pair in kinds) or not callable(loss):
            got = ", ".join(type(each).__name__ for each in (run, model, optimizer, loss))
            raise TypeError(
                f"Trainer takes a Run, a module, an optimizer and a function, got {got}."
            )
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise TypeError(
                "Trainer steps its scheduler after each step, without a figure. Step a "
                "ReduceLROnPlateau in a callback's on_validate_end, from trainer.evaluation."
            )
        if sharded_modules(model) and checkpoints.outside(model, optimizer):
            raise ValueError(
                "Trainer: the optimizer has parameters that the sharded model has not. Put all of "
                "them in the model, and make the optimizer after fully_shard."
            )
        self._callbacks = list(callbacks)
        for each in self._callbacks:
            if isinstance(each, Logger) or not isinstance(each, Callback):
                raise TypeError(
                    f"Trainer: callbacks must be Callback instances, got {each!r:.60}. A logger "
                    "goes to Run(loggers=[...]), where it gets the rows too."
                )
        self._rank, size = collectives.place(hosting.is_local(run))
        wrappers = sharded_modules(model) if ddp_of(model) is None else [model]
        averaged = [each for wrapper in wrappers for each in wrapper.parameters()]
        super().__init__(loss, optimizer, scheduler, max_grad_norm, size, averaged)
        if size > 1:
            for held in dict.fromkeys([*model.parameters(), *self._own()]):
                if held not in self._averaged and collectives.can_travel(held):
                    held.detach().copy_(collectives.of_rank_zero(held))
        self.run, self.model = run, model
        self.device = device_of(model) or torch.device("cpu")
        self.global_step = run.global_step
        self.evaluation: Evaluation | None = None
        self._best: dict[str, float] = {}
        self._has_resumed = False
        _trainers[run] = number = _trainers.get(run, 0) + 1
        self._folder = "checkpoints" if number == 1 else f"checkpoints-{number}"
        for each in self._callbacks:
            each.setup(self)
            hosting.finalize_at_close(run, each, self)

    @property
    def model_dir(self) -> Path:
        """The run's folder. Checkpoints are in `checkpoints/` below it."""
        return self.run.model_dir

    def fit(
        self,
        dataset: Any,
        *,
        steps: int,
        batch_size: int,
        accumulate: int = 1,
        val_set: Any = None,
        runners: BaseRunner | Sequence[BaseRunner] = (),
        scores: Mapping[str, Any] | None = None,
        validate_every: int = 1000,
        minimize: str | None = None,
        maximize: str | None = None,
        checkpoint_every: int | None = None,
        print_every: int = 100,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        """Train until `global_step` is `steps`, from the folder's last checkpoint if it has one.

        Args:
            dataset: The whole dataset. A sized one is shuffled; an iterable is read in order.
            steps: The number of the last step, which is always validated and saved.
            batch_size: The examples in one step, over all ranks and micro-batches.
            accumulate: The micro-batches in one step on each rank.
            val_set: What `evaluate` gets, with `runners` and `scores`, each `validate_every` steps.
            minimize: Keep `best.pt` by this figure of the validation, such as "tokens/loss".
            maximize: Likewise, for a figure such as "labels/accuracy".
            checkpoint_every: Steps between saves of `last.pt`; by default `validate_every`.
            print_every: Steps between a `ProgressLogger`'s train lines.
            collate_fn: Makes a batch of a list of examples, for validation too.
            num_workers: Processes that load a sized dataset.
            seed: Of the order of the examples.
        """
        every = validate_every if checkpoint_every is None else checkpoint_every
        counts = {"steps": steps, "validate_every": validate_every, "print_every": print_every}
        for name, count in (counts | {"checkpoint_every": every}).items():
            positive("Trainer.fit", name, count)
        goal = _goal(val_set, runners, scores, minimize, maximize)
        place = self._rank, self._world_size
        collator = Collator(collate_fn, pad_token_of(self.model))
        feeding = Feeding(dataset, batch_size, accumulate, collator, num_workers, seed, *place)
        size = None if isinstance(val_set, DataLoader) else feeding.micro_batch_size
        options = {"scores": scores, "batch_size": size, "collate_fn": collate_fn}

        self._resume()
        if not self.model.training:  # Otherwise parts that the user froze in eval mode stay so.
            self.model.train()
        lines = _TrainLines(self._progress(), self, steps)
        self._hook("on_fit_start")
        try:
            batches = feeding.after(self.global_step)
            while self.global_step < steps:
                self._hook("on_train_start")
                validates = False
                while self.global_step < steps and not validates:
                    self._step(next(batches, None), lines, batch_size)
                    step, is_last = self.global_step, self.global_step == steps
                    validates = val_set is not None and (is_last or step % validate_every == 0)
                    if is_last or validates or step % print_every == 0:
                        lines.print()
                    if not validates and (is_last or step % every == 0):
                        self._save(["last"], is_last)
                self._hook("on_train_end")
                if validates:
                    is_best = self._improves(self.validate(val_set, runners, **options), goal)
                    if is_best or is_last or step % every == 0:
                        self._save(["best", "last"] if is_best else ["last"], is_last)
        except BaseException as error:
            self._hook("on_fit_exception", error)
            raise
        self._hook("on_fit_end")

    def validate(
        self, dataset: Any, runners: BaseRunner | Sequence[BaseRunner], **options: Any
    ) -> Evaluation:
        """Call `evaluate` with these arguments, between the validation hooks."""
        self._hook("on_validate_start")
        observer = Observer(self._hook)
        options = {"local": self._world_size == 1, **options}
        self.evaluation = evaluate(self.model, dataset, runners, _observer=observer, **options)
        if self.evaluation.losses:
            loss = next(iter(self.evaluation.losses.values()))
            for logger in self._progress():
                logger._print_pass(self, loss, observer.examples, observer.batches)
        self._hook("on_validate_end")
        return self.evaluation

    def _step(self, micro_batches: Any, lines: _TrainLines, batch_size: int) -> None:
        if micro_batches is None:
            raise ValueError(
                f"Trainer.fit: the examples ran out after step {self.global_step}. Pass fewer "
                "steps, or a dataset that can be read again."
            )
        batch, index = [each.data for each in micro_batches], self.global_step
        self._hook("on_train_batch_start", batch, index)
        self.optimizer.zero_grad()
        executable = self.get_executable(True, False, 1)
        (result,) = execute([executable], [(self.model, micro_batches, None)], (), len(batch))
        self.global_step += 1
        try:
            self._hook("on_train_batch_end", {"loss": result.losses[0]}, batch, index)
        finally:
            self.run.step(to=self.global_step)
        lines.add(result.losses[0], result.weight, batch_size)

    def _hook(self, hook: str, *arguments: Any) -> None:
        hosting.call_loggers(self.run, hook, self, *arguments)
        for callback in self._callbacks:
            getattr(callback, hook)(self, *arguments)

    def _warn(self, cause: str, message: str) -> None:
        hosting.warn(self.run, cause, message)

    def _progress(self) -> list[ProgressLogger]:
        return [each for each in hosting.callbacks(self.run) if isinstance(each, ProgressLogger)]

    def _improves(self, evaluation: Evaluation, goal: tuple[str, int] | None) -> bool:
        if goal is None:
            return False
        (name, sign), figures = goal, evaluation.losses | evaluation.scores
        if name not in figures:
            self._save(["last"], False)
            raise ValueError(f'Trainer.fit: the validation has no "{name}", only {list(figures)}.')
        if not sign * figures[name] > sign * self._best.get(name, -sign * math.inf):
            return False
        self._best = {name: figures[name]}
        return True

    def _save(self, names: list[str], is_last: bool) -> None:
        state = checkpoints.weights(self.model, self.optimizer)
        generators = randomness.get_state(self.device)
        state["random"] = collectives.of_each_rank(generators, self._world_size)
        if self._rank:
            return
        state |= {"step": self.global_step, "best": self._best, "run": None}
        newest = self.evaluation
        state["evaluation"] = newest and {"losses": newest.losses, "scores": newest.scores}
        state["scheduler"] = None if self.scheduler is None else self.scheduler.state_dict()
        try:
            state["run"] = self.run.state_dict()
            self.run.flush()  # A resume will not log these steps again.
        except (RuntimeError, TimeoutError) as error:
            self._warn("state", f"A resume from this checkpoint may lack rows or totals: {error}")
        for name in names:
            path = self.model_dir / self._folder / f"{name}.pt"
            try:
                if foreign := checkpoints.write(path, state):
                    self._warn("foreign", f"{path} {checkpoints.needs(foreign)}.")
            except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter.
                if is_last:
                    raise
                self._warn(f"save {name}", f"Cannot save {path}, so it stays older: {error}")

    def _resume(self) -> None:
        self.global_step = max(self.global_step, self.run.global_step)
        if self._has_resumed:
            return
        path = Path() if self._rank else self.model_dir / self._folder / "last.pt"
        parent = hosting.awaited_parent(self.run)
        is_new = bool(parent) and not self._rank and not path.exists()
        fault = checkpoints.inherit(Path(parent or "", self._folder), path) if is_new else ""
        state = checkpoints.read(path, self._rank, self._world_size)
        if state is None and parent:
            raise ValueError(
                f"Trainer.fit: cannot fork, since no checkpoint could be copied from {parent}"
                f"{fault}. Put the one to begin from at {self._folder}/last.pt in the new folder."
            )
        self._has_resumed = True
        if state is None or state["step"] < self.global_step:
            return
        if state["evaluation"] is not None:
            self.evaluation = Evaluation(**state["evaluation"])
        given = _first_rates(self.optimizer)
        checkpoints.set_weights(self.model, self.optimizer, state, self._world_size)
        if is_new and given != (loaded := _first_rates(self.optimizer)):
            self._warn(
                "rates",
                f"The parent's checkpoint has replaced the learning rates {given} with {loaded}. "
                "To fork with others, set them in a callback's on_fit_start.",
            )
        if self.scheduler is not None and state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        if self._rank < len(state["random"]):
            randomness.set_state(state["random"][self._rank], self.device)
        self.global_step, self._best = state["step"], state["best"]
        if state["run"] is None:
            self.run.rewind(self.global_step)
        else:
            self.run.load_state_dict(state["run"])


def _first_rates(optimizer: torch.optim.Optimizer) -> list[float]:
    """The learning rates before any schedule."""
    return [float(g.get("initial_lr", g.get("lr")) or 0) for g in optimizer.param_groups]


def _goal(
    val_set: Any, runners: Any, scores: Any, minimize: str | None, maximize: str | None
) -> tuple[str, int] | None:
    """Check the validation's arguments before any step. Return the best's name and direction."""
    name = minimize or maximize
    if minimize and maximize:
        raise ValueError("Trainer.fit: pass minimize or maximize, not both.")
    if val_set is None:
        if name or runners or scores:
            raise ValueError("Trainer.fit: runners, scores and a best checkpoint need a val_set.")
        return None
    if isinstance(val_set, Iterator):
        raise ValueError("Trainer.fit: val_set can be read only once. Pass list(val_set).")
    series = [runner.output_series for runner in check_runners(runners, scores)[0]]
    if name and not name.startswith(tuple(f"{each}/" for each in series)):
        raise ValueError(f'Trainer.fit: name the series of "{name}", as in "{series[0]}/loss".')
    return (name, 1 if maximize else -1) if name else None


class _TrainLines:
    """The weighted mean loss of all ranks since the last train line. Only `print` reads it."""

    def __init__(self, loggers: list[ProgressLogger], trainer: Trainer, steps: int) -> None:
        self._loggers, self._trainer = loggers, trainer
        self._total: Any = 0.0
        self._weight: Any = 0.0
        self._samples = 0
        for logger in loggers:
            logger._expect(steps, trainer.global_step)

    def add(self, loss: torch.Tensor, weight: torch.Tensor, samples: int) -> None:
        if self._loggers:
            self._total = self._total + torch.where(weight > 0, loss * weight, 0)
            self._weight, self._samples = self._weight + weight, self._samples + samples

    def print(self) -> None:
        for logger in self._loggers:
            logger.print_training_progress(self._trainer, self._total / self._weight, self._samples)
        self._total, self._weight, self._samples = 0.0, 0.0, 0
