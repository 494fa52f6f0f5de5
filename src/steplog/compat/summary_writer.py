"""`torch.utils.tensorboard.SummaryWriter`, storing a steplog run."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from typing_extensions import Self

from steplog import devices
from steplog.compat import board_values, boards, syncing
from steplog.compat.deferred import captured
from steplog.compat.running import QuietRun
from steplog.devices import Pending
from steplog.recording import capture
from steplog.recording.compile.tracing import outside_graph
from steplog.runtime.names import named
from steplog.store.format.paths import default_root, new_run_dir
from steplog.values import Image

#: A writer that is closed more often, as in a loop, stays open: each opening is an attempt.
_MOST_CLOSINGS = 10


def _no_counterpart(call: str) -> Callable[..., None]:
    def skip(self: SummaryWriter, *arguments: Any, **options: Any) -> None:
        self._run().warn(
            call,
            f"SummaryWriter.{call}() has no counterpart in steplog, and stores nothing. To keep "
            "it, give it to torch's SummaryWriter, in another folder.",
        )

    skip.__name__, skip.__doc__ = call, "Warn once, and store nothing."
    return skip


class SummaryWriter:
    """Takes the calls of torch's `SummaryWriter`, and stores a run in `log_dir`.

    Several numbers for one tag and step make one point, with their mean, low and high.
    `purge_step` hides what the folder holds from that step on. The last three arguments do nothing.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        if not log_dir:
            name = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
            log_dir = os.path.join(default_root(), name)
        self.log_dir, self.purge_step = log_dir, purge_step
        self.max_queue, self.flush_secs = max_queue, flush_secs
        self.filename_suffix = filename_suffix
        self._mirror = os.fspath(log_dir) if "://" in os.fspath(log_dir) else None
        folder = new_run_dir(default_root(), None) if self._mirror else log_dir
        self._folder = Path(os.path.realpath(os.path.expanduser(folder)))
        self._joined: QuietRun | None = None
        self._tags: set[str] = set()
        self._hparams: dict[str, Any] = {}
        self._closings = 0
        # Many scripts make a writer on every rank, and use only the first one's.
        if boards.is_first_rank():
            self._run()
        else:
            with contextlib.suppress(OSError):  # which the store reports, if it comes to that
                self._folder.mkdir(parents=True, exist_ok=True)

    def _run(self) -> QuietRun:
        """As with torch's, using a closed writer opens it again. So does a forked child."""
        if (run := self._joined) is None or not run.is_open:
            is_new, is_forked = run is None, run is not None and run.is_inherited
            run = self._joined = boards.join(self, self._folder, self._mirror, is_new=is_new)
            if is_forked:
                run.warn(
                    "forked",
                    "This SummaryWriter is used in a forked process. Where two processes give one "
                    "tag and step, one value shows. Give each its own tags, or use "
                    "steplog.attach(log_dir, name).",
                )
            if is_new and self.purge_step is not None and isinstance(run, boards.BoardRun):
                run.write_again_from(int(self.purge_step))
        return run

    @outside_graph
    def _add(
        self,
        call: str,
        given: Mapping[str, Any],
        take: Callable[[Any], Any],
        global_step: Any,
        walltime: float | None,
        averaged: bool = True,
    ) -> None:
        """`take` makes of a given value one that the caller can no longer change."""
        values = []
        for tag, value in given.items():
            try:
                if not isinstance(tag, str):
                    raise TypeError(f"a tag must be a str, got {type(tag).__name__}.")
                values.append((tag, take(value)))
            except (TypeError, ValueError) as error:
                raise named(error, call, tag) from None
        step, when = _step(call, global_step), float(walltime or time.time())
        if not self._tags:
            boards.end_forgotten()
        self._tags.update(given)
        run = self._run()
        run.put(values, step, when, averaged=averaged)
        for copy in syncing.copies:
            if copy.run is run:
                run.reach(step)
            elif copy.run.is_open:
                copy.put(self._folder, values, step, when, averaged)

    def get_logdir(self) -> str | os.PathLike[str]:
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Numbers are always stored as float64."""
        self._add("add_scalar", {tag: scalar_value}, _number, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Each is stored in this run, as `main_tag/tag`."""
        given = {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}
        self._add("add_scalars", given, _number, global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """Set this run's config. A metric that is also a curve is stored as `summary/<tag>`."""
        if not isinstance(hparam_dict, Mapping) or not isinstance(metric_dict, Mapping):
            raise TypeError("add_hparams: hparam_dict and metric_dict must be dicts.")
        config = {k: v.tolist() if devices.is_array(v) else v for k, v in hparam_dict.items()}
        run, shown = self._run(), {key: repr(value) for key, value in config.items()}
        if any(self._hparams.get(key, text) != text for key, text in shown.items()):
            run.warn(
                "hparams",
                "add_hparams() was called again with other values, which replace the run's config. "
                "To compare several, give each a SummaryWriter with a log_dir of its own.",
            )
        self._hparams |= shown
        for each in {run, *(copy.run for copy in syncing.copies if copy.run.is_open)}:
            each.add_config(config)
        curves = set(self._tags)
        given = {f"summary/{k}" if k in curves else k: v for k, v in metric_dict.items()}
        self._add("add_hparams", given, _number, global_step, None, averaged=False)
        self._tags = curves

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self._add("add_text", {tag: text_string}, str, global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        def take(values: Any) -> Any:
            return board_values.histogram(values, bins, max_bins)

        self._add("add_histogram", {tag: values}, take, global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        def take(counts: Any) -> Any:
            if len(bucket_limits) != len(counts):
                raise ValueError("bucket_limits and bucket_counts must be equally long.")
            return board_values.counted(min, max, sum, bucket_limits, counts)

        self._add("add_histogram_raw", {tag: bucket_counts}, take, global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        def take(data: Any) -> Any:
            return board_values.picture(data, dataformats)

        self._add("add_image", {tag: img_tensor}, take, global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """They are stored as one picture, eight in a row."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Any = None,
    ) -> None:
        texts = [labels] if isinstance(labels, str) else list(map(str, labels or ()))

        def take(data: Any) -> Any:
            return board_values.picture(data, dataformats, box_tensor, texts, rescale)

        self._add("add_image_with_boxes", {tag: img_tensor}, take, global_step, walltime)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """A list of figures is stored as a list of images."""

        def take(given: Any) -> Any:
            return captured(list(map(Image, given)) if isinstance(given, list) else Image(given))

        self._add("add_figure", {tag: figure}, take, global_step, walltime)
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")) is not None:
            for each in figure if isinstance(figure, list) else [figure]:
                pyplot.close(each)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        def take(data: Any) -> Any:
            return board_values.video(data, fps)

        self._add("add_video", {tag: vid_tensor}, take, global_step, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        def take(data: Any) -> Any:
            return board_values.sound(data, sample_rate)

        self._add("add_audio", {tag: snd_tensor}, take, global_step, walltime)

    add_custom_scalars = _no_counterpart("add_custom_scalars")
    add_custom_scalars_marginchart = _no_counterpart("add_custom_scalars_marginchart")
    add_custom_scalars_multilinechart = _no_counterpart("add_custom_scalars_multilinechart")
    add_embedding = _no_counterpart("add_embedding")
    add_graph = _no_counterpart("add_graph")
    add_mesh = _no_counterpart("add_mesh")
    add_onnx_graph = _no_counterpart("add_onnx_graph")
    add_pr_curve = _no_counterpart("add_pr_curve")
    add_pr_curve_raw = _no_counterpart("add_pr_curve_raw")
    add_tensor = _no_counterpart("add_tensor")

    def flush(self) -> None:
        """Wait until what was added can be read. A script needs this only to read its own run."""
        if self._joined is not None and self._joined.is_open:
            self._joined.save()

    def close(self) -> None:
        """Also happens at exit. While an exception is on its way, the run has failed."""
        self._close(self._joined.raised() if self._joined else None)

    def _close(self, error: BaseException | None) -> None:
        if (run := self._joined) is None or not run.is_open:
            return
        self._closings += 1
        if isinstance(run, boards.BoardRun) and (error or self._closings <= _MOST_CLOSINGS):
            run.end(error)
        else:
            run.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)


def _number(value: Any) -> Any:
    try:
        return capture.number(value)
    except TypeError as error:  # Its cure is for the native calls.
        problem = str(error).partition(". ")[0]
        raise TypeError(f"{problem}. Pass one number, or use add_histogram for many.") from None


def _step(call: str, step: Any) -> int | Pending:
    if type(step) is not int:
        if devices.is_array(step):
            return devices.capture_scalar(step)
        step = 0 if step is None else int(step)
    if not -(2**63) < step < 2**63:
        raise ValueError(f"{call}: global_step must fit into 64 bits, got {step}.")
    return int(step)
