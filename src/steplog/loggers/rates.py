"""Rates, as plain objects that are handed the time."""

from collections import deque

_WINDOW_SECONDS = 20.0
_SMOOTHING = 0.4


class StepRate:
    """Steps a second, from sightings of the newest step and the time at which it arrived.

    Only differences between sightings count, so the first step may be any number. Sighting the
    ends of bursts, not each row, keeps rows that arrive together from looking infinitely fast.
    """

    def __init__(self) -> None:
        self._first = (0, 0.0)
        self._recent: deque[tuple[int, float]] = deque(maxlen=1000)

    def see(self, step: int, time: float) -> None:
        recent = self._recent
        # Step 0 holds what was written before training, perhaps ahead of a jump to a checkpoint.
        if step <= 0 or (recent and step == recent[-1][0]):
            return
        if not recent or step < recent[-1][0]:
            recent.clear()
            self._first = (step, time)
        recent.append((step, time))
        while len(recent) > 2 and time - recent[1][1] >= _WINDOW_SECONDS:
            recent.popleft()

    @property
    def recent(self) -> float | None:
        return self._since(self._recent[0]) if self._recent else None

    @property
    def overall(self) -> float | None:
        return self._since(self._first) if self._recent else None

    def _since(self, start: tuple[int, float]) -> float | None:
        step, time = self._recent[-1]
        return (step - start[0]) / (time - start[1]) if time > start[1] else None


class SampleRate:
    """Samples a second: `smoothed` follows the latest batches, `overall` covers them all."""

    def __init__(self) -> None:
        self.smoothed = 0.0
        self._samples = 0.0
        self._seconds = 0.0

    def add(self, samples: float, seconds: float) -> None:
        if seconds > 0:
            past = _SMOOTHING if self._seconds else 0.0
            self.smoothed = past * self.smoothed + (1 - past) * samples / seconds
        self._samples += samples
        self._seconds += seconds

    @property
    def overall(self) -> float:
        return self._samples / self._seconds if self._seconds else 0.0
