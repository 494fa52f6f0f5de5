"""Lays a `Status` out for a terminal. This module imports rich, so import it late.

No line is wider than asked: one that wrapped would throw the cursor arithmetic off.
"""

import io

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from steplog._base.escaping import encodable
from steplog.loggers.console.status import Status

_MAX_WIDTH = 120
_MAX_METRIC_LINES = 6
_MIN_BAR = 8
# Room for most values, so that columns hold still while the digits change.
_VALUE_WIDTH = 10
_GAP = "   "
_ALARMING = ("nan", "inf", "-inf")


def render(status: Status, width: int, height: int, encoding: str) -> list[str]:
    """At most `height` styled lines of at most `width` cells."""
    width = min(width, _MAX_WIDTH)
    # Escape before measuring: the escaped form is wider.
    cells = [(encodable(name, encoding), encodable(x, encoding)) for name, x in status.cells()]
    unicode = encodable("━…", encoding) == "━…"
    lines = [_headline(status, width, unicode)]
    if cells and height > 1:
        lines += _grid(cells, status.names, width, min(height - 1, _MAX_METRIC_LINES), unicode)
    buffer = io.StringIO()
    console = Console(file=buffer, force_terminal=True, force_jupyter=False, width=width)
    for line in lines:
        line.truncate(width, overflow="crop")
        console.print(line, soft_wrap=True)
    return buffer.getvalue().splitlines()


def _headline(status: Status, width: int, unicode: bool) -> Text:
    step = Text.assemble(("step ", "dim"), (status.step_text(), "bold"))
    facts = [Text(status.rate_text(), "cyan"), Text(status.time_text(), "yellow")]
    facts = [fact for fact in facts if fact]
    space = Text("  ")
    # On a narrow terminal the bar goes first, then the rate.
    while facts and len(space.join([step, *facts])) > width:
        del facts[0]
    if status.total:
        done = min(max(status.step / status.total, 0.0), 1.0)
        percent = Text(f"{min(max(100 * status.step // status.total, 0), 100):3}%")
        used = len(space.join([step, percent, *facts])) + len(space)
        # Rounded down, so that the bar does not twitch with each digit beside it.
        length = (width - used) // 4 * 4
        if length >= _MIN_BAR:
            filled = int(done * length)
            full, empty = "━─" if unicode else "#-"
            color = "green" if done == 1 else "magenta"
            bar = Text.assemble((full * filled, color), (empty * (length - filled), "dim"))
            facts = [bar, percent, *facts]
    return space.join([step, *facts])


def _grid(
    cells: list[tuple[str, str]], names: int, width: int, height: int, unicode: bool
) -> list[Text]:
    """As many aligned columns as fit, filled row by row so that priority reads like text."""
    for columns in range(min(len(cells), max(width // _VALUE_WIDTH, 1)), 0, -1):
        shown = cells[: columns * height]
        if len(shown) < names:
            shown = shown[: columns * height - 1]
            shown.append((f"+{names - len(shown)} more", ""))
        widths = [
            (
                max(cell_len(name) for name, _ in shown[column::columns]),
                max(_VALUE_WIDTH, *(cell_len(value) for _, value in shown[column::columns])),
            )
            for column in range(columns)
        ]
        if sum(sum(pair) + 1 + len(_GAP) for pair in widths) - len(_GAP) <= width:
            break
    else:
        # Not even one column fits: names give way to values.
        value_width = min(widths[0][1], width // 2)
        widths = [(max(width - 1 - value_width, 1), max(value_width, 1))]
    lines = []
    for start in range(0, len(shown), len(widths)):
        line = Text()
        for (name, value), (name_width, value_width) in zip(shown[start:], widths, strict=False):
            line.append(_fit(name, name_width, unicode) + " ", "dim")
            style = "bold red" if value in _ALARMING else "bold"
            line.append(_fit(value, value_width, unicode) + _GAP, style)
        line.rstrip()
        lines.append(line)
    return lines


def _fit(text: str, width: int, unicode: bool) -> str:
    if cell_len(text) > width:
        while cell_len(text) > width - 1:
            text = text[:-1]
        text += "…" if unicode else "~"
    return text + " " * (width - cell_len(text))
