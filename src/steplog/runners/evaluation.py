"""`evaluate`: runners over a dataset, exactly, on any number of ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from steplog import ranks
from steplog.recording import writes
from steplog.recording.groups import discarding, group
from steplog.recording.scalars import log_last
from steplog.runners import collectives, randomness
from steplog.runners.data.batches import Turns
from steplog.runners.data.collation import Collated, Collator, to_device
from steplog.runners.executors import BaseRunner
from steplog.runners.models import device_of, pad_token_of, sharded_modules, unbound
from steplog.runners.parts import reachable
from steplog.runners.passes import untouched
from steplog.runners.passes.gathering import Collector, Done
from steplog.runners.passes.progress import Progress
from steplog.runners.passes.scores import score
from steplog.runners.results import concatenate, detached, reduce_execution_results
from steplog.runners.rounds import execute
from steplog.runtime import scope
from steplog.runtime.arguments import positive
from steplog.values import Image


@dataclass
class Evaluation:
    """What `evaluate` returns, the same on every rank.

    `outputs` is by series, in dataset order. The rest is by `series/name`.
    """

    outputs: dict[str, Any] = field(default_factory=dict, repr=False)
    losses: dict[str, float] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    summaries: dict[str, Any] = field(default_factory=dict)


@dataclass
class Observer:
    """How the trainer follows an evaluation: it gets the batches' hooks, and then the counts."""

    hook: Callable[..., None] = lambda *_: None
    examples: int = 0
    batches: int = 0


def check_runners(
    runners: BaseRunner | Sequence[BaseRunner], scores: Mapping[str, Any] | None
) -> tuple[list[BaseRunner], list[tuple[str, BaseRunner, Any]]]:
    """Return the runners as a list, and each score's full name, runner and function."""
    listed: list[Any] = list(runners) if isinstance(runners, list | tuple) else [runners]
    if not listed or not all(isinstance(runner, BaseRunner) for runner in listed):
        raise TypeError(
            f"evaluate: expected runners such as [ClassificationRunner()], got {runners!r:.80}."
        )
    names = [runner.output_series for runner in listed]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f'evaluate: two runners make "{repeated[0]}". Give each series a name.')
    assigned = []
    for name, function in (scores or {}).items():
        if not callable(function):
            raise TypeError(f'evaluate: the score "{name}" must be callable, got {function!r:.60}.')
        owners = [runner for runner in listed if name.startswith(f"{runner.output_series}/")]
        if not owners and len(listed) > 1:
            raise ValueError(
                f'evaluate: say which series the score "{name}" is of, as in "{names[0]}/{name}".'
            )
        runner = max(owners, key=lambda each: len(each.output_series), default=listed[0])
        assigned.append((name if owners else f"{runner.output_series}/{name}", runner, function))
    return listed, assigned


def evaluate(
    model: Any,
    dataset: Any,
    runners: BaseRunner | Sequence[BaseRunner],
    *,
    scores: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    name: str = "val",
    compute_losses: bool = True,
    output: str | os.PathLike[str] | None = None,
    local: bool = False,
    progress: bool = True,
    max_rounds: int = 10_000,
    _observer: Observer | None = None,
) -> Evaluation:
    """Run `runners` over every example once. Call it on every rank, with the whole dataset.

    Args:
        model: An `nn.Module` or Hugging Face model, perhaps under DDP or FSDP2. A list is an
            ensemble.
        dataset: A sized dataset, an iterable of examples, or a DataLoader.
        runners: What to compute. Those that need the same value share it.
        scores: By `series/name`, functions of a series' outputs and references. Those of
            scikit-learn, sacrebleu and torchmetrics can be passed as they are.
        batch_size: Examples in a batch; 32 by default.
        collate_fn: Makes a batch of a list of examples. The default stacks and pads.
        name: The group under which an open `Run` stores losses, scores and summaries.
        compute_losses: False for a dataset without targets.
        output: A JSON Lines file that takes the outputs instead of memory.
        local: Evaluate the whole dataset on this rank alone.
        progress: Show progress on rank 0's stderr.
        max_rounds: The most rounds that a runner may take on one batch.
    """
    runners, assigned = check_runners(runners, scores)
    positive("evaluate", "max_rounds", max_rounds)
    models = list(map(unbound, model if isinstance(model, list | tuple) else [model]))
    if not models:
        raise ValueError("evaluate: the ensemble is empty. Pass a model, or a list of models.")
    rank, size = collectives.place(local)
    lockstep = any(map(sharded_modules, models)) and ranks.get_world_size() > 1
    if lockstep and local:
        raise ValueError("evaluate: a sharded model needs all ranks. Leave out local=True.")
    series = [runner.output_series for runner in runners]
    data_ids = [runner.decoder_data_id for runner in runners]
    scored = list({runner.decoder_data_id for _, runner, _ in assigned})
    collator = Collator(collate_fn, pad_token_of(models[0]), data_ids, scored)
    turns = Turns(dataset, batch_size, collator, rank, size)
    gathering = Collector(series, rank, size, output, {r.output_series for _, r, _ in assigned})
    parts = reachable(runners)
    devices = list(map(device_of, models))
    observer = _observer or Observer()
    on_any_rank = collectives.on_any_rank if lockstep else None
    shown = Progress(name, turns.total, progress and rank == 0)

    def run(batch: Collated, called: list[Any]) -> Done:
        executables = [
            runner.get_executable(compute_losses, True, len(models)) for runner in runners
        ]
        sessions = [
            (each, to_device(batch.data, device), to_device(batch.padding, device))
            for each, device in zip(called, devices, strict=True)
        ]
        results = execute(executables, sessions, parts, max_rounds, on_any_rank)
        return Done(batch.size, list(map(detached, results)), batch.references)

    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.restored())
        stack.enter_context(torch.no_grad())
        stack.callback(shown.end)
        called = [
            stack.enter_context(untouched.evaluating(m, with_all_ranks=size > 1)) for m in models
        ]
        if recorded := scope.current() is not None:
            stack.enter_context(group(name, local=size == 1))
        for index, (batch, own) in enumerate(turns):
            if own:
                observer.hook("on_validate_batch_start", batch.data, index)
                gathering.add(done := run(batch, called))
                results = dict(zip(series, done.results, strict=True))
                observer.hook("on_validate_batch_end", results, batch.data, index)
            else:
                if lockstep:  # What the model logs of a stand-in must not count.
                    with discarding("stand-in"):
                        run(batch, called)
                gathering.add(None)
            shown.update(turns.seen)
        batches = gathering.finish()
        evaluation = _reduce(batches, runners, assigned, compute_losses, models[0])
        if not batches and rank == 0:
            warnings.warn(
                "evaluate: the dataset has no examples. A generator can be read only once.",
                stacklevel=2,
            )
        observer.examples, observer.batches = turns.seen, len(batches)
        if output is not None:
            evaluation.outputs.clear()
        if recorded and rank == 0:
            _store(evaluation)
    return evaluation


def _reduce(
    batches: list[Done],
    runners: list[BaseRunner],
    assigned: list[tuple[str, BaseRunner, Any]],
    compute_losses: bool,
    model: Any,
) -> Evaluation:
    evaluation = Evaluation()
    for position, runner in enumerate(runners):
        series = runner.output_series
        result = reduce_execution_results(done.results[position] for done in batches)
        evaluation.outputs[series] = result.outputs
        if compute_losses and batches:
            if len(result.losses) != len(runner.loss_names):
                raise ValueError(
                    f"{type(runner).__name__} gave {len(result.losses)} losses, and its loss_names "
                    f"are {runner.loss_names}. Give one loss for each name."
                )
            losses = dict(zip(runner.loss_names, result.losses, strict=True))
            losses |= runner.derive(losses)
            evaluation.losses |= {f"{series}/{key}": loss for key, loss in losses.items()}
        images = {
            key: image if isinstance(image, Image) else Image(image)
            for key, image in (result.image_summaries or {}).items()
        }
        for summaries in (result.scalar_summaries, result.histogram_summaries, images):
            evaluation.summaries |= {f"{series}/{k}": v for k, v in (summaries or {}).items()}
    for name, runner, function in assigned if batches else ():
        if runner.decoder_data_id not in batches[0].references:
            raise ValueError(
                f'evaluate: the score "{name}" needs references, and the examples have none. Name '
                "them with ModelPart(data_id=...)."
            )
        references = concatenate(done.references[runner.decoder_data_id] for done in batches)
        outputs = evaluation.outputs[runner.output_series]
        counted = functools.partial(runner._counted, model=model)
        evaluation.scores |= score(name, function, outputs, references, counted)
    return evaluation


def _store(evaluation: Evaluation) -> None:
    """Add the figures to the group that is open, and write the other summaries beside them."""
    others = {}
    for name, figure in (evaluation.losses | evaluation.scores | evaluation.summaries).items():
        if isinstance(figure, float):
            log_last(name, figure)
        else:
            others[name] = figure
    current = scope.current()
    if others and current is not None and current.session.plan.target is not None:
        named = {current.books[0].prefix + name: figure for name, figure in others.items()}
        writes.write(current.session, named, current.session.step, "evaluate")
