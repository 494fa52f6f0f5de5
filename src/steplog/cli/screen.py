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
from collections.abc import Container, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style

from steplog._base.escaping import encodable, printable
from steplog.store.format.schema import spelled

GAP = 2
STATUS_STYLES = {"running": "cyan", "finished": "green", "failed": "red"}

Cell = tuple[str, str]  # Text and style.


class Screen:
    def __init__(self, ascii: bool = False) -> None:
        console = Console()
        self.terminal = sys.stdout.isatty()
        self.width = max(console.width, 40)
        # Under LC_ALL=C, Python writes UTF-8 although the terminal may not read it.
        encodings = console.encoding, "utf-8" if os.name == "nt" else locale.getencoding()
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
        """Shortened in the middle, as names tend to differ at their ends."""
        if cell_len(text := self.clean(text)) <= width:
            return text
        dots = "…" if self.unicode else ".."
        head = (width - len(dots)) // 2
        end = set_cell_size(text[::-1], width - len(dots) - head).rstrip()[::-1]
        return set_cell_size(text, head).rstrip() + dots + end

    def widths(self, rows: Sequence[Sequence[Cell]]) -> list[int]:
        return [max(self.measure(text) for text, _ in c) for c in zip(*rows, strict=True)]

    def table(
        self, rows: Sequence[Sequence[Cell]], widths: Sequence[int], right: Container[int] = ()
    ) -> None:
        """Cells beyond the last width are left out."""
        for row in rows:
            cells = []
            for i, ((text, style), width) in enumerate(zip(row, widths, strict=False)):
                text = self.fit(text, width)
                gap, text = " " * (width - cell_len(text)), self.paint(text, style)
                cells.append(gap + text if i in right else text + gap)
            print((" " * GAP).join(cells).rstrip())


def status_style(status: str) -> str:
    return STATUS_STYLES.get(status, "yellow")


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def ago(moment: float) -> str:
    return f"{duration(time.time() - moment)} ago" if moment else "-"


def as_json(data: Any, indent: int | None = None) -> str:
    """Strict and ASCII, with non-finite numbers spelled as in the store."""
    return json.dumps(spelled(data), indent=indent, allow_nan=False)
