"""Makes findings of the names that have become non-finite, in the light of one another.

The series of `watch` fail by the hundred, and give one finding that names the first layer. A
gradient norm fails in each step that a gradient scaler skips, and that is no finding.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from steplog.analysis.findings import layers
from steplog.analysis.findings.names import is_gradient, role_of
from steplog.health.finding import Finding
from steplog.health.nonfinite import Spoilt, finding_of
from steplog.health.spikes import Spikes
from steplog.values.layers import is_watched, layer_series

#: A gradient scaler that has skipped this many steps in a row is not finding its scale.
_MOST_SKIPS = 32
#: Steps in which failing layers are put down to an earlier fault. A scaler delays the gradients'.
_AFTERMATH = 2 * _MOST_SKIPS


class Faults:
    """For the steps between two returns to a checkpoint."""

    def __init__(self, spikes: Spikes) -> None:
        self._spikes = spikes
        #: The last step at which a loss, a gradient or a layer failed, and whether a weight has.
        self._failed_at: int | None = None
        self._weights_failed = False
        #: The gradient norms whose failure was put down to a scaler.
        self._excused: dict[str, Spoilt] = {}
        self._has_scaler = False
        #: For each loss and gradient norm that has failed: the step of its newest finding, and how
        #: many non-finite points in a row make another. That doubles, so a habit gives few.
        self._told: dict[str, tuple[int, int]] = {}

    def findings(self, spoilt: list[Spoilt]) -> list[Finding]:
        found: list[Finding] = []
        for step, its in groupby(spoilt, attrgetter("step")):
            found += map(self._noted, self._of_step(step, list(its)))
        for name, first in list(self._excused.items()):
            count, step, value = self._spikes.detector.unbroken_nonfinite(name)
            if count >= _MOST_SKIPS:
                finding = finding_of(self._excused.pop(name)._replace(step=step, value=value))
                said = f'"{name}" became {layers.spelled(value)} at step {step}, and has stayed '
                said += "non-finite for longer than a gradient scaler needs to find its scale."
                ranks = first.ranks * (step == first.step)
                found.append(self._noted(replace(finding, ranks=ranks, message=said)))
        return [*found, *self._relapses()]

    def _noted(self, finding: Finding) -> Finding:
        if finding.name and self._spikes.detector.is_judged(finding.name):
            self._told[finding.name] = finding.step, _MOST_SKIPS
        return finding

    def _relapses(self) -> Iterator[Finding]:
        """A NaN that passed must not use up the alarm for one that stays."""
        detector = self._spikes.detector
        for name, (told, enough) in self._told.items():
            count, step, value = detector.unbroken_nonfinite(name)
            if count < enough or not detector.was_finite_after(name, told):
                continue
            self._told[name] = step, 2 * enough
            said = f'"{name}" became {layers.spelled(value)} again at step {step}, and stayed so.'
            if (culprit := self._spikes.layers.first_nonfinite(step)) is None:
                yield Finding("nonfinite", step, (), said, name)
                continue
            ranks = culprit.ranks if detector.world_size > 1 else ()
            said += f" {culprit._replace(ranks=ranks, in_loss=role_of(name) == 'loss').sentence}"
            yield Finding("nonfinite", step, ranks, said, name, layer=culprit.layer)

    def _of_step(self, step: int, spoilt: list[Spoilt]) -> list[Finding]:
        own = [each for each in spoilt if not is_watched(each.name)]
        if self._is_skipped(spoilt):
            self._excused |= {each.name: each for each in own if role_of(each.name)}
            return []
        # A step that was skipped cannot have spoilt the next.
        unskipped = [each for each in self._excused.values() if each.step == step - 1]
        if unskipped and self._failed_at is None:
            self._failed_at, self._excused = step - 1, {}
            return [*map(finding_of, unskipped), *self._of_step(step, spoilt)]
        found, culprit = list(map(finding_of, own)), self._culprit(step, spoilt)
        if culprit is not None or any(role_of(each.name) for each in own):
            self._failed_at = step
        if culprit is None:
            return found
        if not found:
            found = [finding_of(next(each for each in spoilt if each.name == culprit.name))]
        culprit = culprit._replace(in_loss=any(role_of(each.name) == "loss" for each in own))
        ranks = culprit.ranks or found[0].ranks
        sentence = (culprit._replace(ranks=()) if ranks == found[0].ranks else culprit).sentence
        if (earlier := self._spikes.detector.culprit_before(step)) is not None:
            (since, culprit), ranks = earlier, found[0].ranks
            sentence = f'It follows from step {since:,}, when layer "{culprit.layer}" went wrong.'
        elif all(is_gradient(each.name) for each in spoilt) and _has_grad_scaler():
            sentence += " If a GradScaler skipped that step, pass it to watch as scaler=."
        first, *rest = (replace(each, layer=culprit.layer) for each in found)
        return [replace(first, ranks=ranks, message=f"{first.message} {sentence}"), *rest]

    def _culprit(self, step: int, spoilt: list[Spoilt]) -> layers.Culprit | None:
        """Return None also if these layers have only followed an earlier step's failure."""
        wrong = {each.name: each for each in spoilt if layer_series(each.name)}
        self._weights_failed |= any("/weight_norm/" in name for name in wrong)
        before = self._failed_at
        follows = before is not None and (self._weights_failed or step - before <= _AFTERMATH)
        detector, told = self._spikes.detector, self._told.items()
        goes_on = any(at == before and not detector.was_finite_after(n, at) for n, (at, _) in told)
        if not wrong or follows or goes_on:
            return None
        name = layers.first_wrong(dict.fromkeys([*self._spikes.layers.names, *wrong]), wrong)
        assert name is not None
        return layers.culprit(name, wrong[name].ranks, layers.spelled(wrong[name].value))

    def _is_skipped(self, spoilt: list[Spoilt]) -> bool:
        if self._failed_at is not None or not all(is_gradient(each.name) for each in spoilt):
            return False
        if any(is_watched(each.name, taking_scaler=True) for each in spoilt):
            return False
        self._has_scaler = self._has_scaler or self._spikes.has_loss_scale or _has_grad_scaler()
        return self._has_scaler


def _has_grad_scaler() -> bool:
    """Whether this process has one of torch's, switched on.

    Torch keeps no list of them, so this asks the garbage collector. That costs less than one of its
    own full passes, and is done only when a gradient norm first fails.
    """
    if (module := sys.modules.get("torch.amp.grad_scaler")) is None:
        return False
    classes = [module.GradScaler]
    for each in classes:
        classes += each.__subclasses__()
    scalers = (each for each in gc.get_referrers(*classes) if type(each) in classes)
    return any(vars(each).get("_enabled") for each in scalers)
