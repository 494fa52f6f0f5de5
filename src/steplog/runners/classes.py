"""The runners of classes and tokens. An ensemble averages their probabilities."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from steplog.runners.common import Postprocess, Runner, mask_of, mean_probability, unpadded, widened
from steplog.runners.executors import BaseRunner
from steplog.runners.models import IGNORED, is_causal_lm, is_encoder_decoder
from steplog.runners.parts import Context, GenericModelPart, value


@dataclass(frozen=True)
class Classes(GenericModelPart):
    """A decoder's logits with the classes last, and the target that each row of them predicts."""

    decoder: Any
    shift: bool | None = None
    class_dim: int | None = None
    ignore_index: int = IGNORED

    @value
    def logits(self, context: Context) -> torch.Tensor:
        logits: torch.Tensor = context[self.decoder.logits]
        if logits.ndim == 1:
            logits = logits.unsqueeze(-1)
        elif self.class_dim is not None or logits.ndim > 3:
            logits = logits.movedim(1 if self.class_dim is None else self.class_dim, -1)
        if logits.shape[-1] == 1:
            return functional.pad(widened(logits), (1, 0))
        return widened(logits)

    @value
    def log_probabilities(self, context: Context) -> torch.Tensor:
        logits: torch.Tensor = context[self.logits]
        return logits.log_softmax(-1)

    @value
    def targets(self, context: Context) -> torch.Tensor:
        """One class for each row, or -100 where it does not count."""
        logits, mask = context[self.logits], context.resolve(mask_of(self.decoder))
        targets = _indices(context[self.decoder.targets], logits)
        if self.ignore_index != IGNORED:
            targets = targets.masked_fill(targets == self.ignore_index, IGNORED)
        mask = mask if mask is not None and mask.shape == targets.shape else None
        if mask is not None:
            targets = targets.masked_fill(mask == 0, IGNORED)
        if is_causal_lm(context.model) if self.shift is None else self.shift:
            # Shifting the targets spares a copy of the logits. Padding predicts nothing.
            targets = functional.pad(targets[..., 1:], (0, 1), value=IGNORED)
            targets = targets if mask is None else targets.masked_fill(mask == 0, IGNORED)
        elif self.shift is None and _repeats_the_input(targets, context):
            warnings.warn(
                "The targets equal the input, and are not shifted. For a model that predicts the "
                "next token, pass the runner shift=True; otherwise pass shift=False.",
                stacklevel=1,
            )
        found = targets.cpu().numpy()
        if (wrong := found[(found != IGNORED) & ((found < 0) | (found >= logits.shape[-1]))]).size:
            raise ValueError(
                f"Got the target {wrong[0]} for {logits.shape[-1]} classes. If it marks what does "
                f"not count, pass the runner ignore_index={wrong[0]}."
            )
        return targets

    @value
    def picked(self, context: Context) -> tuple[torch.Tensor, torch.Tensor]:
        """Each target's log-probability, or 0 where it does not count; and the targets."""
        scores, targets = context[self.log_probabilities], context[self.targets]
        losses = functional.nll_loss(scores.flatten(0, -2), targets.flatten(), reduction="none")
        return -losses.view_as(targets), targets


def _indices(targets: Any, logits: torch.Tensor) -> torch.Tensor:
    cure = "Pass class indices; for other targets, use compute_losses=False and a score."
    try:
        found = torch.as_tensor(targets, device=logits.device)
    except (TypeError, ValueError):
        raise TypeError(f"Got targets such as {targets[0]!r:.40}. {cure}") from None
    if [n for n in found.shape if n != 1] != [n for n in logits.shape[:-1] if n != 1]:
        raise ValueError(
            f"Got targets of shape {tuple(found.shape)} for rows of {logits.shape[-1]} classes in "
            f"the shape {tuple(logits.shape[:-1])}. If the classes lie elsewhere, pass the runner "
            f"class_dim. {cure}"
        )
    if found.is_floating_point() and not torch.equal(found, found.round()):
        raise ValueError(f"Got targets that are not whole numbers. {cure}")
    return found.reshape(logits.shape[:-1]).long()


def _repeats_the_input(targets: torch.Tensor, context: Context) -> bool:
    batch = context.batch
    if targets.ndim != 2 or is_encoder_decoder(context.model):
        return False
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.shape != targets.shape:
        return False
    counted = targets != IGNORED
    return bool(counted.sum() > len(ids)) and torch.equal(ids[counted].long(), targets[counted])


class ClassificationRunner(Runner):
    """Predicted labels, or with `probabilities` each class's, with the loss and the accuracy.

    Args:
        class_dim: The logits' dimension of classes: 1 for images (NCHW), else the last. A single
            logit is that of class 1.
        ignore_index: A target that does not count, as -100 and masked positions never do.
        shift: Whether position t predicts target t + 1. That is the default for a Hugging Face
            causal language model, and only for that.
    """

    class Executable(BaseRunner.Executable["ClassificationRunner"]):
        def collect_results(self, results: list[dict[str, Any]]) -> None:
            runner, mask = self.executor, results[0]["mask"]
            scores = mean_probability([each["scores"] for each in results])
            labels = scores.argmax(-1).cpu()
            losses: list[Any] = []
            weight = None
            if self.compute_losses:
                picked = mean_probability([each["loss"][0] for each in results])
                loss = -picked.cpu().numpy().sum(dtype=np.float64)
                targets = results[0]["loss"][1].cpu().numpy()
                hits = np.count_nonzero(labels.numpy() == targets)
                weight = np.count_nonzero(targets != IGNORED)
                losses = [loss / weight, hits / weight] if weight else [math.nan] * 2
            if runner._probabilities:
                outputs = unpadded(scores.exp(), mask)
            elif labels.ndim == 1:
                outputs = labels.numpy()
            else:
                outputs = [row[..., 0] for row in unpadded(labels.unsqueeze(-1), mask)]
            self.set_result(runner.finished(outputs), losses, None, None, None, weight)

    def __init__(
        self,
        output_series: str = "labels",
        decoder: GenericModelPart | None = None,
        *,
        probabilities: bool = False,
        class_dim: int | None = None,
        ignore_index: int = IGNORED,
        shift: bool | None = None,
        postprocess: Postprocess = None,
    ) -> None:
        super().__init__(output_series, decoder, postprocess)
        self._probabilities = probabilities
        self._classes = Classes(self.decoder, shift, class_dim, ignore_index)

    @property
    def fetches(self) -> dict[str, Any]:
        classes, mask = self._classes, mask_of(self.decoder)
        return {"scores": classes.log_probabilities, "mask": mask, "loss": classes.picked}

    @property
    def loss_names(self) -> list[str]:
        return ["loss", "accuracy"]

    def _counted(self, outputs: Any, references: Any, model: Any) -> tuple[Any, Any]:
        """Return one output and one reference for each example or position that counts."""
        if self._postprocess is not None:
            return outputs, references
        shift = is_causal_lm(model) if self._classes.shift is None else self._classes.shift
        rows, targets = [], []
        for output, reference in zip(outputs, references, strict=True):
            rows.append(np.reshape(output, (-1, output.shape[-1]) if self._probabilities else -1))
            targets.append(np.ravel(reference)[: len(rows[-1])])
            if len(targets[-1]) != len(rows[-1]) or targets[-1].dtype.kind not in "biuf":
                return outputs, references
            if np.size(reference) > 1 == len(rows[-1]):  # one-hot or multi-label
                return outputs, references
            if shift:
                rows[-1], targets[-1] = rows[-1][:-1], targets[-1][1:]
        flat = np.concatenate(targets)
        counts = (flat != IGNORED) & (flat != self._classes.ignore_index)
        return np.concatenate(rows)[counts], flat[counts]


class PerplexityRunner(Runner):
    """Each example's mean token cross-entropy, and the set's `loss` and `perplexity` over tokens.

    `class_dim`, `ignore_index` and `shift` are those of `ClassificationRunner`.
    """

    class Executable(BaseRunner.Executable["PerplexityRunner"]):
        def collect_results(self, results: list[dict[str, Any]]) -> None:
            if not self.compute_losses:
                self.set_result([], [], None, None, None)
                return
            scores = mean_probability([each["loss"][0] for each in results]).cpu().double()
            totals = -scores.reshape(len(scores), -1).sum(1)
            counts = (results[0]["loss"][1] != IGNORED).reshape(len(scores), -1).sum(1).cpu()
            outputs = self.executor.finished((totals / counts).numpy())
            self.set_result(outputs, [totals.sum() / counts.sum()], None, None, None, counts.sum())

    def __init__(
        self,
        output_series: str = "tokens",
        decoder: GenericModelPart | None = None,
        *,
        class_dim: int | None = None,
        ignore_index: int = IGNORED,
        shift: bool | None = None,
        postprocess: Postprocess = None,
    ) -> None:
        super().__init__(output_series, decoder, postprocess)
        self._classes = Classes(self.decoder, shift, class_dim, ignore_index)

    @property
    def fetches(self) -> dict[str, Any]:
        return {"loss": self._classes.picked}

    @property
    def loss_names(self) -> list[str]:
        return ["loss"]

    def derive(self, losses: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.inf if losses["loss"] > 709 else math.exp(losses["loss"])}
