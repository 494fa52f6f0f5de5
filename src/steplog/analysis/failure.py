"""What ended a run: its traceback, the ranks that raised it, and the step that they were in."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from steplog._base.formatting import name_ranks
from steplog.analysis.messages import step_under_way
from steplog.store.format.schema import LogRecord
from steplog.store.read.logfile import files_of
from steplog.store.read.messages import ranks_of
from steplog.store.read.snapshot import Snapshot

_SEARCHED_BYTES = 2**22  # Of the log's end. Only other ranks say anything after a traceback.


@dataclass(frozen=True)
class Failure:
    """Where the traceback's own line was not stored, its rank and step may be unknown."""

    rank: int | None  # The first to raise it.
    ranks: tuple[int, ...]  # All that raised the same in that step.
    step: int | None  # Also None if no step had begun.
    attempt: int
    traceback: str

    @property
    def where(self) -> str:
        """Such as "in step 40 on rank 1". It may be empty."""
        step = "" if self.step is None else f"in step {self.step:,}"
        return f"{step} on {name_ranks(self.ranks)}".lstrip() if self.ranks else step

    @property
    def summary(self) -> str:
        return exception_in(self.traceback)

    @property
    def brief(self) -> str:
        """Both on one line, to follow a word such as "Error"."""
        return f"{self.where or 'at an unknown step'}: {self.summary}"

    def plain(self) -> dict[str, Any]:
        """As `show --json` and `api/runs` have it. Both give the traceback as `error`."""
        fields = asdict(self) | {"ranks": list(self.ranks)}
        del fields["traceback"]
        return fields | {"where": self.where, "summary": self.summary}


def exception_in(traceback: str) -> str:
    """The exception and the first line of its text. Notes and more lines may follow those."""
    lines = traceback.strip("\n").split("\n")
    frames = [i for i, line in enumerate(lines) if line.startswith('  File "')]
    rest = lines[frames[-1] :] if frames else lines[-1:]
    return next((line for line in rest if line[:1].strip()), lines[-1]).strip()


def failure(run: Snapshot) -> Failure | None:
    """None if the run has no error. Only a run with one is read, and only its log's end."""
    return run.read(_failure) if run.error else None


def _failure(run: Snapshot) -> Failure:
    attempt, text = run.speaker, run.error or ""
    crashes = [crash for crash in run.run.crashes.all() if crash.time >= attempt.manifest.created]
    lines = [line for crash in crashes if crash.error == text for line in crash.logs[-1:]]
    if not (lines := lines + _stored(run, text)):
        # An import has no process, and nothing is known of its ranks.
        is_alone = attempt.manifest.world_size == 1 and attempt.manifest.pid is not None
        ranks = (0,) if is_alone and not crashes else ()
        return Failure(0 if ranks else None, ranks, None, attempt.number, text)
    first = min(lines, key=lambda line: line.time)
    ranks_then = {rank for line in lines if line.step == first.step for rank in ranks_of(line)}
    step = step_under_way(first.step, attempt.manifest)
    return Failure(first.rank, tuple(sorted(ranks_then)), step, attempt.number, text)


def _stored(run: Snapshot, text: str) -> list[LogRecord]:
    """The lines with this traceback that closing has stored. A script may have logged it too."""
    found: list[LogRecord] = []
    searched = 0
    for file in reversed(files_of(run.speaker)):
        for start, block in file.blocks(file.size, False):
            records = (record for _, _, record in file.parsed(start, block))
            more = [each for each in records if each.message == text and each.logger == "steplog"]
            found += more
            searched += len(block)
            if (found and not more) or searched >= _SEARCHED_BYTES:
                return found
    return found
