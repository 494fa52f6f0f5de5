"""One optimizer step as an executor: a round for each micro-batch, then the update."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from steplog.recording.scalars import log_averaged, log_last, log_max, log_summed
from steplog.runners.common import widened
from steplog.runners.data.collation import to_device
from steplog.runners.executors import GraphExecutor, NextExecute
from steplog.runners.models import device_of
from steplog.runners.parts import Context, GenericModelPart, value
from steplog.runners.training import gradients
from steplog.watching import offers


class Objective(GenericModelPart):
    """The user's loss. The context's batch is a step's list of micro-batches."""

    takes_input = True
    has_weights = True

    def __init__(self, loss: Callable[[Any, Any], Any]) -> None:
        self._loss = loss

    @value
    def backward(self, context: Context) -> tuple[torch.Tensor, bool]:
        """Add the fed micro-batch's gradient, times its weight.

        Gives the weighted loss and the weight as one tensor, and whether that was the last.
        """
        model, index = context.model, context.feed[self]
        batch, is_last = context.batch[index], index == len(context.batch) - 1
        unsynced = None if is_last else getattr(model, "no_sync", None)
        with (unsynced or contextlib.nullcontext)():
            given = self._loss(model, to_device(batch.data, device_of(model)))
            loss, weight = given if isinstance(given, tuple) else (given, batch.size)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                got = (
                    f"shape {tuple(loss.shape)}" if hasattr(loss, "shape") else type(loss).__name__
                )
                raise TypeError(
                    f"Trainer: loss(model, batch) must return the batch's mean loss as a tensor, "
                    f"or that and its weight; got {got}."
                )
            loss = widened(loss.reshape(()))
            log_averaged("train/loss", loss, weight=weight)
            log_summed("train/samples", batch.size, reset=False)
            counts = bool(weight != 0)
            if isinstance(weight, torch.Tensor):
                weight = weight.detach().to(loss).reshape(())
            else:
                weight = loss.new_full((), weight)
            if not counts:
                gradients.backward_of_nothing(loss)
                return weight.new_zeros(2), is_last
            torch.autograd.backward(loss * weight)
        return torch.stack([loss.detach() * weight, weight]), is_last


class Updater(GraphExecutor):
    """Its executable leaves the gradients that one batch of all ranks' examples would give."""

    class Executable(GraphExecutor.Executable["Updater"]):
        _rounds = 0
        _sums: Any = 0

        def next_to_execute(self) -> NextExecute:
            return self.executor.fetches, [{self.executor._objective: self._rounds}]

        def collect_results(self, results: list[dict[str, Any]]) -> None:
            sums, is_last = results[0]["backward"]
            self._sums, self._rounds = self._sums + sums, self._rounds + 1
            if is_last:
                self.executor._update(self._sums)
                total, weight = self._sums
                self.set_result([], [total / weight], None, None, None, weight)

    def __init__(
        self,
        loss: Callable[[Any, Any], Any],
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        max_grad_norm: float | None,
        world_size: int,
        averaged: Collection[torch.Tensor],
    ) -> None:
        """`averaged` are the parameters whose gradients a wrapper averages over the ranks."""
        self._averaged = set(averaged)
        self._objective = Objective(loss)
        super().__init__([self._objective])
        self.optimizer, self.scheduler = optimizer, scheduler
        self._max_grad_norm, self._world_size = max_grad_norm, world_size

    @property
    def fetches(self) -> dict[str, Any]:
        return {"backward": self._objective.backward}

    def _own(self) -> list[torch.Tensor]:
        """Return the optimizer's parameters that no wrapper keeps equal on the ranks."""
        groups = self.optimizer.param_groups
        return [each for group in groups for each in group["params"] if each not in self._averaged]

    def _update(self, sums: torch.Tensor) -> None:
        """Turn this rank's `sums` into all ranks', and take the optimizer's step."""
        if self._world_size > 1:
            dist.all_reduce(sums)
            gradients.average(
                [each for each in self._own() if each.requires_grad], self._world_size
            )
        groups = self.optimizer.param_groups
        trained = [each for group in groups for each in group["params"] if each.grad is not None]
        if not trained:
            raise ValueError("Trainer: the loss reaches none of the optimizer's parameters.")
        # Averaging has divided the weighted sum by the number of ranks.
        scale = torch.where(sums[1] > 0, self._world_size / sums[1], 0)
        torch._foreach_mul_([each.grad for each in trained], scale)
        offers.gradients_changed()
        if self._max_grad_norm is not None:
            norm: Any = torch.nn.utils.clip_grad_norm_(trained, self._max_grad_norm)
            log_max("train/grad_norm", norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        log_last("train/lr", groups[0]["lr"])
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
