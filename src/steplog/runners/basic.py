"""The runners that need one forward pass. An ensemble averages probabilities, or else outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from steplog.runners.executors import BaseRunner
from steplog.runners.models import IGNORED, ModelPart, Tap, is_causal_lm
from steplog.runners.parts import Context, Fetch, GenericModelPart, value
from steplog.runners.results import on_host

#: Takes a batch's outputs, and returns one output for each of them.
Postprocess: TypeAlias = Callable[[Any], Any] | None


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in float32, unless it is in float64."""
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def mean_probability(log_probabilities: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the logarithm of the mean of the sessions' probabilities."""
    first = log_probabilities[0]
    if len(log_probabilities) == 1:
        return first
    stacked = torch.stack([each.to(first.device) for each in log_probabilities])
    peak = stacked.amax(0).nan_to_num(nan=math.nan, neginf=0.0)
    return peak + (stacked - peak).exp().mean(0).log()  # exact where the sessions agree


def _mean(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first
    return torch.stack([widened(each).to(first.device) for each in tensors]).mean(0)


def _mask_of(decoder: Any) -> Fetch | None:
    return getattr(decoder, "output_mask", None)


def _is_positional(tensor: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Say whether the tensor has a vector for each of the mask's positions."""
    return mask is not None and tensor.ndim > mask.ndim and tensor.shape[: mask.ndim] == mask.shape


def _unpadded(tensor: torch.Tensor, mask: torch.Tensor | None) -> Any:
    """Return each example's positions that are not padding, if the tensor has one for each."""
    if mask is None or not _is_positional(tensor, mask):
        return on_host(tensor)
    return [row[keep] for row, keep in zip(on_host(tensor), on_host(mask != 0), strict=True)]


class Runner(BaseRunner):
    """A runner of this package: it has a default decoder, and a `postprocess`."""

    def __init__(
        self, output_series: str, decoder: GenericModelPart | None, postprocess: Postprocess
    ) -> None:
        super().__init__(output_series, ModelPart() if decoder is None else decoder)
        self._postprocess = postprocess

    def finished(self, outputs: Any) -> Any:
        if self._postprocess is None:
            return outputs
        processed = self._postprocess(outputs)
        if len(processed) != len(outputs):
            raise ValueError(
                f'The postprocess of "{self.output_series}" turned a batch of {len(outputs)} '
                f"outputs into {len(processed)}. It must return one for each."
            )
        return processed


class ClassificationRunner(Runner):
    """Predicted labels, or with `probabilities` each class's, with the loss and the accuracy.

    Classes are the last dimension of the logits. A single logit is that of class 1.
    """

    class Executable(BaseRunner.Executable["ClassificationRunner"]):
        def collect_results(self, results: list[dict[str, Any]]) -> None:
            scores = mean_probability([_class_scores(each["logits"]) for each in results])
            labels, mask = scores.argmax(-1).cpu(), results[0]["mask"]
            losses: list[Any] = []
            weight = None
            if self.compute_losses:
                targets = _class_targets(results[0]["loss"], scores)
                if mask is not None and mask.shape == targets.shape:
                    targets = targets.masked_fill(mask == 0, IGNORED)
                each = functional.nll_loss(
                    scores.flatten(0, -2), targets.flatten(), reduction="none"
                )
                expected = targets.cpu().numpy()
                loss = each.cpu().numpy().sum(dtype=np.float64)
                hits = np.count_nonzero(labels.numpy() == expected)
                weight = np.count_nonzero(expected != IGNORED)
                losses = [loss / weight, hits / weight] if weight else [math.nan] * 2
            runner = self.executor
            if runner.probabilities:
                outputs = _unpadded(scores.exp(), mask)
            elif labels.ndim == 1:
                outputs = labels.numpy()
            else:
                outputs = [row[..., 0] for row in _unpadded(labels.unsqueeze(-1), mask)]
            self.set_result(runner.finished(outputs), losses, None, None, None, weight)

    def __init__(
        self,
        output_series: str = "labels",
        decoder: GenericModelPart | None = None,
        *,
        probabilities: bool = False,
        postprocess: Postprocess = None,
    ) -> None:
        super().__init__(output_series, decoder, postprocess)
        self.probabilities = probabilities

    @property
    def fetches(self) -> dict[str, Any]:
        # The loss is of the whole ensemble, so all that it needs from a session is the targets.
        decoder = self.decoder
        return {"logits": decoder.logits, "mask": _mask_of(decoder), "loss": decoder.targets}

    @property
    def loss_names(self) -> list[str]:
        return ["loss", "accuracy"]


def _class_scores(logits: torch.Tensor) -> torch.Tensor:
    logits = widened(logits.unsqueeze(-1) if logits.ndim == 1 else logits)
    if logits.shape[-1] == 1:
        return functional.logsigmoid(torch.cat([-logits, logits], -1))
    return logits.log_softmax(-1)


def _class_targets(targets: Any, scores: torch.Tensor) -> torch.Tensor:
    found = torch.as_tensor(targets, device=scores.device)
    if found.numel() != scores.shape[:-1].numel():
        raise ValueError(
            f"Got targets of shape {tuple(found.shape)} for logits of shape {tuple(scores.shape)}. "
            "Pass one class index for each row of logits, whose last dimension is the classes."
        )
    return found.reshape(scores.shape[:-1]).long()


class RegressionRunner(Runner):
    """Predictions, with their mean squared and mean absolute error."""

    class Executable(BaseRunner.Executable["RegressionRunner"]):
        def collect_results(self, results: list[dict[str, Any]]) -> None:
            predictions = _mean([each["predictions"] for each in results])
            mask = results[0]["mask"]
            if not _is_positional(predictions, mask):
                mask = None
            outputs = _unpadded(predictions, mask)
            if predictions.ndim > 1 and predictions.shape[-1] == 1:
                outputs = outputs[..., 0] if mask is None else [row[..., 0] for row in outputs]
            losses, weight = [], None
            if self.compute_losses:
                targets = torch.as_tensor(results[0]["mse"]).cpu()
                if targets.numel() != predictions.numel():
                    raise ValueError(
                        f"Got targets of shape {tuple(targets.shape)} for predictions of shape "
                        f"{tuple(predictions.shape)}. Pass one target for each prediction."
                    )
                targets = targets.reshape(predictions.shape)
                errors = predictions.cpu().double() - targets
                if mask is not None:
                    errors = errors[mask.cpu() != 0]
                elif (padded := results[0]["mask"]) is not None and padded.shape == errors.shape:
                    # These may be positions or features. Only padded targets tell which.
                    errors = errors[(padded.cpu() != 0) | (targets != IGNORED)]
                losses, weight = [errors.square().mean(), errors.abs().mean()], errors.numel()
            outputs = self.executor.finished(outputs)
            self.set_result(outputs, losses, None, None, None, weight)

    def __init__(
        self,
        output_series: str = "predictions",
        decoder: GenericModelPart | None = None,
        *,
        postprocess: Postprocess = None,
    ) -> None:
        super().__init__(output_series, decoder, postprocess)

    @property
    def fetches(self) -> dict[str, Any]:
        decoder = self.decoder
        return {"predictions": decoder.logits, "mask": _mask_of(decoder), "mse": decoder.targets}

    @property
    def loss_names(self) -> list[str]:
        return ["mse", "mae"]


@dataclass(frozen=True)
class TokenScores(GenericModelPart):
    """The log-probability of each target token."""

    decoder: Any
    shift: bool | None

    @value
    def scores(self, context: Context) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores, 0 where a position does not count, and which positions do."""
        logits = context[self.decoder.logits]
        targets = torch.as_tensor(context[self.decoder.targets], device=logits.device).long()
        if targets.shape != logits.shape[:-1]:
            raise ValueError(
                f"Got targets of shape {tuple(targets.shape)} for logits of shape "
                f"{tuple(logits.shape)}. Pass one token for each position, and -100 for padding."
            )
        mask = context.resolve(_mask_of(self.decoder))
        if mask is not None and mask.shape == targets.shape:
            targets = targets.masked_fill(mask == 0, IGNORED)
        else:
            mask = None
        if is_causal_lm(context.model) if self.shift is None else self.shift:
            # Shifting the targets spares a copy of the logits. Padding predicts nothing.
            targets = functional.pad(targets[..., 1:], (0, 1), value=IGNORED)
            targets = targets if mask is None else targets.masked_fill(mask == 0, IGNORED)
        flat = widened(logits).flatten(0, -2)
        losses = functional.cross_entropy(flat, targets.flatten(), reduction="none")
        return -losses.view_as(targets), targets != IGNORED


class PerplexityRunner(Runner):
    """Each example's mean token cross-entropy, and the set's `loss` and `perplexity` over tokens.

    Targets of -100 and masked positions do not count. With `shift`, position t predicts target
    t + 1; that is the default for a Hugging Face causal language model, and only for that.
    """

    class Executable(BaseRunner.Executable["PerplexityRunner"]):
        def collect_results(self, results: list[dict[str, Any]]) -> None:
            if not self.compute_losses:
                self.set_result([], [], None, None, None)
                return
            scores = mean_probability([each["loss"][0] for each in results]).cpu().double()
            totals = -scores.reshape(len(scores), -1).sum(1)
            counts = results[0]["loss"][1].reshape(len(scores), -1).sum(1).cpu()
            outputs = self.executor.finished((totals / counts).numpy())
            self.set_result(outputs, [totals.sum() / counts.sum()], None, None, None, counts.sum())

    def __init__(
        self,
        output_series: str = "tokens",
        decoder: GenericModelPart | None = None,
        *,
        shift: bool | None = None,
        postprocess: Postprocess = None,
    ) -> None:
        super().__init__(output_series, decoder, postprocess)
        self._tokens = TokenScores(self.decoder, shift)

    @property
    def fetches(self) -> dict[str, Any]:
        return {"loss": self._tokens.scores}

    @property
    def loss_names(self) -> list[str]:
        return ["loss"]

    def derive(self, losses: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.inf if losses["loss"] > 709 else math.exp(losses["loss"])}


class TensorRunner(Runner):
    """Any tensor, split into examples and without padded positions.

    `source` is the name of a submodule, whose output it takes; a function of the model's output;
    or a part's value. With `pool`, each example's positions are averaged into one representation.
    """

    class Executable(BaseRunner.Executable["TensorRunner"]):
        def collect_results(self, results: list[dict[str, Any]]) -> None:
            runner = self.executor
            tensors = [runner._select(each["tensor"]) for each in results]
            # An encoder's positions are the input's, and all others the output's.
            encoded = getattr(results[0]["tensor"], "encoder_last_hidden_state", None)
            is_encoded = runner._taps_encoder or tensors[0] is encoded
            tensor = _mean(tensors)
            outputs = _unpadded(tensor, results[0]["input_mask" if is_encoded else "mask"])
            if runner._pool and tensor.ndim > 2:
                outputs = [example.mean(0) for example in outputs]
            self.set_result(runner.finished(outputs), [], None, None, None)

    def __init__(
        self,
        output_series: str,
        source: str | Fetch | Callable[[Any], torch.Tensor],
        decoder: GenericModelPart | None = None,
        *,
        pool: bool = False,
        postprocess: Postprocess = None,
    ) -> None:
        super().__init__(output_series, decoder, postprocess)
        self._pool = pool
        self._select = source if callable(source) else lambda tensor: tensor
        self._taps_encoder = isinstance(source, str) and "encoder" in source.split(".")
        if isinstance(source, str):
            source = Tap(self.decoder.forward, source).tensor
        self._fetch: Fetch = source if isinstance(source, Fetch) else self.decoder.output
        self._dependencies.add(self._fetch.part)

    @property
    def fetches(self) -> dict[str, Any]:
        input_mask = getattr(self.decoder, "mask", None)
        return {"tensor": self._fetch, "mask": _mask_of(self.decoder), "input_mask": input_mask}


class LogitsRunner(TensorRunner):
    """The logits of each example, without padded positions."""

    def __init__(
        self,
        output_series: str = "logits",
        decoder: GenericModelPart | None = None,
        *,
        postprocess: Postprocess = None,
    ) -> None:
        part: Any = ModelPart() if decoder is None else decoder
        super().__init__(output_series, part.logits, part, postprocess=postprocess)
