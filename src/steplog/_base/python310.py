"""What Python 3.11 added and 3.10 lacks. Each stands for the call that its docstring names."""

import logging
import sys


def level_names() -> dict[str, int]:
    """`logging.getLevelNamesMapping()`."""
    return dict(logging._nameToLevel)


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`. Python 3.10 prints no notes, so there it joins the message."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({note})"
    else:
        error.args = (*error.args, note)
