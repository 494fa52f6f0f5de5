"""The runners of real-valued outputs, which an ensemble averages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from steplog.runners.common import Postprocess, Runner, is_positional, mask_of, unpadded, widened
from steplog.runners.executors import BaseRunner
from steplog.runners.models import IGNORED, ModelPart, Tap
from steplog.runners.parts import Fetch, GenericModelPart


def _mean(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first
    return torch.stack([widened(each).to(first.device) for each in tensors]).mean(0)


class RegressionRunner(Runner):
    """Predictions, with their mean squared and mean absolute error."""

    class Executable(BaseRunner.Executable["RegressionRunner"]):
        def collect_results(self, results: list[dict[str, Any]]) -> None:
            predictions = _mean([each["predictions"] for each in results])
            mask = results[0]["mask"]
            if not is_positional(predictions, mask):
                mask = None
            outputs = unpadded(predictions, mask)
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
        return {"predictions": decoder.logits, "mask": mask_of(decoder), "mse": decoder.targets}

    @property
    def loss_names(self) -> list[str]:
        return ["mse", "mae"]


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
            outputs = unpadded(tensor, results[0]["input_mask" if is_encoded else "mask"])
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
        return {"tensor": self._fetch, "mask": mask_of(self.decoder), "input_mask": input_mask}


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
