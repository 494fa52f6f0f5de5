"""The table that every topic prints."""

from collections.abc import Iterable
from dataclasses import dataclass

HEADER = ("work", "figure", "peer's figure", "ratio", "target", "")


@dataclass(frozen=True)
class Row:
    """A figure, perhaps beside a peer's in the same unit, and at most one target."""

    work: str
    figure: float | str
    unit: str = ""
    peer: tuple[str, float] | None = None
    #: Targets: the figure itself; the figure over the peer's; the peer's over the figure.
    at_most: float | None = None
    ratio_at_most: float | None = None
    times_less: float | None = None

    def cells(self) -> tuple[str, ...]:
        if isinstance(self.figure, str):
            return self.work, self.figure, "", "", "", ""
        peer = ratio = target = ""
        met = None
        if self.peer is not None:
            name, theirs = self.peer
            peer = f"{self._amount(theirs)} {name}"
            if self.times_less is not None:
                ratio = f"{theirs / self.figure:,.1f}x less"
                target, met = f">= {self.times_less:g}x", self.figure * self.times_less <= theirs
            elif theirs > 0:
                ratio = f"{self.figure / theirs:.3f}x"
            if self.ratio_at_most is not None:
                target = f"<= {self.ratio_at_most:g}x"
                met = self.figure <= self.ratio_at_most * theirs
        if self.at_most is not None:
            target, met = f"<= {self._amount(self.at_most)}", self.figure <= self.at_most
        verdict = "" if met is None else "met" if met else "MISSED"
        return self.work, self._amount(self.figure), peer, ratio, target, verdict

    def _amount(self, value: float) -> str:
        number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return f"{number} {self.unit}".rstrip()


def render(rows: Iterable[Row]) -> str:
    lines = [HEADER, *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
