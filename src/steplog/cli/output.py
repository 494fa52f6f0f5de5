"""Where a command's file goes: never into a run, and never over a file unless asked to."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from steplog._base.files import replacing
from steplog.store.format.schema import attempts_in
from steplog.store.read.snapshot import Snapshot

STDOUT = "-"


def check_output(output: str, runs: Iterable[Snapshot], force: bool) -> None:
    if output == STDOUT:
        return
    if "://" in output:
        raise ValueError(f"--output {output}: pass a local file, or - for stdout.")
    target = Path(os.path.realpath(os.path.expanduser(output)))
    folders = {Path(os.path.realpath(run.path.removeprefix("file://"))) for run in runs}
    if not folders.isdisjoint(target.parents) or attempts_in(target.parent.parts):
        raise ValueError(f"{output} is inside a run's folder. Choose another place with --output.")
    if target.is_dir():
        raise ValueError(f"{output} is a folder. Pass a file's name to --output.")
    if not target.parent.is_dir():
        raise ValueError(f"There is no folder {target.parent} to write into. Make it first.")
    if target.is_file() and not force:
        raise ValueError(f"{output} exists. Pass --force to replace it, or another --output.")


@contextmanager
def opened(output: str, force: bool) -> Iterator[BinaryIO]:
    """A failure leaves no half-written file, and spares the one that was there."""
    if output == STDOUT:
        yield sys.stdout.buffer
        return
    target = Path(output).expanduser()
    if target.exists() and not target.is_file():  # A device or a named pipe.
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()
    with replacing(target) as draft, draft.open("wb") as file:
        yield file
        if not force and target.exists():  # Another command has written it meanwhile.
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), output)
