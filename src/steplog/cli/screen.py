"""Lines and tables on stdout.

Text passes through `clean` before it is measured or painted, and is never parsed as markup. Rich
decides on colour and measures cells; its own tables take a second for a thousand rows.
"""

from __future__ import annotations

import json
import locale
import os
import sys
import time
from collections.abc import Container, Iterator, Sequence
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style

from steplog._base.escaping import encodable, printable
from steplog.analysis.labels import shorten
from steplog.store.format.schema import spelled

GAP = 2
STATUS_STYLES = {"running": "cyan", "finished": "green", "failed": "red"}

Cell = tuple[str, str]  # Text and style.


class Printer:
    def __init__(self, ascii: bool = False) -> None:
        console = Console()
        self.terminal = sys.stdout.isatty()
        self.width = max(console.width, 40)
        # Under LC_ALL=C, Python writes UTF-8 although the terminal may not read it.
        encodings = (
            console.encoding,
            "utf-8" if os.name == "nt" else locale.nl_langinfo(locale.CODESET),
        )
        self.unicode = not ascii and all(e.lower().startswith("utf") for e in encodings)
        self._color = console.color_system is not None and not console.no_color

    def clean(self, text: str) -> str:
        text = printable(text)
        return text if self.unicode else encodable(text, "ascii")

    def paint(self, text: str, style: str = "") -> str:
        text = self.clean(text)
        if not (style and self._color):
            return text
        return Style.parse(style).render(text, color_system=ColorSystem.STANDARD)

    def measure(self, text: str) -> int:
        return cell_len(self.clean(text))

    def fit(self, text: str, width: int) -> str:
        return self.fit_all([text], width)[0]

    def fit_all(self, texts: Sequence[str], width: int) -> list[str]:
        """Each in `width` cells, without what they share, so that different ones stay so."""
        fitted = texts = list(map(self.clean, texts))
        letters = width  # Fewer, if some take two cells.
        while max(map(cell_len, fitted), default=0) > width and letters > 0:
            fitted = [t if self.unicode else t.replace("…", "..") for t in shorten(texts, letters)]
            letters -= max((max(map(cell_len, fitted)) - width) // 2, 1)
        return fitted

    def widths(self, rows: Sequence[Sequence[Cell]]) -> list[int]:
        return [max(self.measure(text) for text, _ in c) for c in zip(*rows, strict=True)]

    def table(
        self, rows: Sequence[Sequence[Cell]], widths: Sequence[int], right: Container[int] = ()
    ) -> None:
        """Cells beyond the last width are left out."""
        columns = [
            self.fit_all([row[i][0] for row in rows], width) for i, width in enumerate(widths)
        ]
        for row, texts in zip(rows, zip(*columns, strict=True), strict=True):
            cells = []
            for i, ((_, style), text, width) in enumerate(zip(row, texts, widths, strict=False)):
                gap, text = " " * (width - cell_len(text)), self.paint(text, style)
                cells.append(gap + text if i in right else text + gap)
            print((" " * GAP).join(cells).rstrip())

    def heading(self, text: str) -> None:
        print("\n" + self.paint(text, "bold"))

    def pairs(self, pairs: Sequence[tuple[str, str]], style: str = "") -> None:
        """Indented keys, with their texts wrapped beside them. A pipe gets the keys uncut."""
        keys = [key for key, _ in pairs]
        width = min(max(map(self.measure, keys)), self.width // 2)
        for key, (_, text) in zip(
            self.fit_all(keys, width) if self.terminal else keys, pairs, strict=True
        ):
            lead = self.paint(key, style) + " " * (width - self.measure(key))
            for line in self.wrapped(text, self.width - width - 2 * GAP):
                print(f"  {lead}  {line}".rstrip())
                lead = " " * width

    def note(self, text: str, style: str = "dim") -> None:
        for line in self.wrapped(text, self.width):
            print(self.paint(line, style))

    def block(self, text: str, style: str = "") -> None:
        """Indented, with the text's own lines."""
        for line in text.strip("\n").split("\n"):
            print("  " + self.paint(line.expandtabs(), style))

    def wrapped(self, text: str, width: int) -> Iterator[str]:
        line = None
        for word in self.clean(text).split(" "):
            if line is not None and cell_len(f"{line} {word}") <= width:
                line += f" {word}"
                continue
            if line is not None:
                yield line
            *whole, line = chop_cells(word, width) or [""]
            yield from whole
        yield line or ""


def status_style(status: str) -> str:
    return STATUS_STYLES.get(status, "yellow")


def ago(moment: float) -> str:
    seconds = max(time.time() - moment, 0)
    units = ("d", 86400), ("h", 3600), ("m", 60)
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("s", 1))
    return f"{seconds // size:.0f}{unit} ago" if moment else "-"


def as_json(data: Any, indent: int | None = None) -> str:
    """Strict and ASCII, with non-finite numbers spelled as in the store."""
    return json.dumps(spelled(data), indent=indent, allow_nan=False)
