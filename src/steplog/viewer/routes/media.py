"""The routes for values that are not numbers.

api/histograms ? run, name, points=100, bins=64, start, stop, attempt
    {count, edges: [bins + 1], steps, times, counts: [[bins] for each step], total, nonfinite,
     min: [num], max: [num], mean: [num], quantiles: {"0.05", "0.25", "0.5", "0.75", "0.95": [num]}}
    At most `points` of the `count` histograms with `start <= step < stop`, on one grid.

api/media ? run, name, points=500, start, stop, attempt
    {count, items: [{step, time, type: "text", text} or
                    {step, time, type: "image", url, width, height, caption?}]}
    At most `points` items, evenly spread, with the first and the last. `url` is relative: a PNG.
"""

from __future__ import annotations

from steplog.store.read.series import StoredPoints
from steplog.store.read.snapshot import Snapshot
from steplog.viewer import media
from steplog.viewer.params import Params, Refusal
from steplog.viewer.routes.base import Json, Routes


class MediaRoutes(Routes):
    NAMES = ("histograms", "media", "image")

    def histograms(self, params: Params) -> Json:
        limit, bins = params.whole("points", 1, 2000) or 100, params.whole("bins", 1, 512) or 64
        return media.histograms(self._objects(params), limit, bins)

    def media(self, params: Params) -> Json:
        limit = params.whole("points", 1, 10_000) or 500
        return media.items(self._objects(params), limit, params.required("run"))

    def image(self, params: Params) -> bytes:
        params.required("file")
        file = params.text("file", media.FILE, "a stored image")
        try:
            return self.reader(params).read(*file.split("/", 1))
        except (FileNotFoundError, NotADirectoryError):
            raise Refusal(404, f"There is no image {file!r} in this run.") from None

    def _objects(self, params: Params) -> StoredPoints:
        name, attempt = params.required("name"), params.whole("attempt")
        start, stop = params.whole("start"), params.whole("stop")

        def work(run: Snapshot) -> StoredPoints:
            points = run.only(attempt).points(name, start, stop)
            if not len(points.steps) and not run.has(name):
                raise Refusal(404, f"There is no series {name!r} in this run.")
            return points

        return self.reader(params).look(work)
