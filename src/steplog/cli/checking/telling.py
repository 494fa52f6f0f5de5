"""What `steplog check` prints."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import Any

import msgspec

from steplog._base.escaping import printable
from steplog.analysis.failure import exception_in
from steplog.analysis.health.diagnosis import Trouble, troubles
from steplog.analysis.messages import Placed
from steplog.analysis.overview import Overview
from steplog.cli.arguments import place
from steplog.cli.checking.subjects import Subject
from steplog.cli.errors import say
from steplog.cli.screen import Printer, as_json
from steplog.cli.tailing import log_line
from steplog.store.format.files import without_password
from steplog.store.format.schema import LogRecord
from steplog.store.read.snapshot import Snapshot

_MOST_LATER, _MOST_PAST = 4, 5
_BEFORE, _AT, _AFTER = 3, 4, 2  # Log lines, by their step.
_SEARCHED = 400  # Log lines, among which those are chosen.
_LINE_LENGTH, _TRACEBACK_LINES = 240, 6
_ENDINGS = "failure", "interrupted", "lost"

Line = dict[str, Any]  # As in `tail --json`.


def tell(run: Snapshot, facts: Overview, subject: Subject, json: bool) -> None:
    found = troubles(run, facts.status)
    lasting = [trouble for trouble in found if not trouble.recovered]
    lines = _log_lines(run, lasting[0]) if lasting else []
    for gap in (gaps := subject.gaps(run)):
        say(f"warning: {gap}")
    if json:
        answer = {
            "healthy": facts.is_healthy,
            **{key: getattr(facts, key) for key in ("status", "health", "name", "step")},
            "path": without_password(subject.path),
            "findings": list(map(asdict, found)),
            "log": lines,
            "error": run.error,
        }
        print(as_json(answer, indent=2))
        return
    screen = Printer()
    word, style = ("healthy", "green") if facts.is_healthy else ("not healthy", "red")
    step = "with no step" if facts.step is None else f"at step {facts.step:,}"
    where = screen.paint(shlex.quote(place(subject.path)), "bold")
    proviso = ", as far as can be told" * bool(gaps and facts.is_healthy)
    print(f"{where} is {screen.paint(word, style)}{proviso}: {facts.condition} {step}.")
    _story(screen, lasting)
    if lines:
        is_end = lasting[0].kind in _ENDINGS
        screen.heading("Its last log lines" if is_end else f"Log around step {lasting[0].step:,}")
        for line in lines:
            record = msgspec.convert(line | {"message": _brief(line["message"])}, LogRecord)
            print("  " + log_line(screen, record, Placed(*(line[key] for key in Placed._fields))))
    if run.error and "\n" in run.error.strip():
        screen.heading("End of the traceback")
        ending = run.error.strip("\n").split("\n")[-_TRACEBACK_LINES:]
        screen.block("\n".join(printable(line.expandtabs(), _LINE_LENGTH) for line in ending))
    past = [trouble for trouble in found if trouble.recovered]
    # Nothing tells whether a slow rank still is.
    for heading, is_slow in ("Recovered from", False), ("Slow ranks", True):
        if texts := _folded([one for one in past if (one.kind == "straggler") is is_slow]):
            screen.heading(heading)
            _say(screen, [("", text) for text in _cut(texts, _MOST_PAST)])


def _story(screen: Printer, lasting: list[Trouble]) -> None:
    """The end of a run is told however much came before it."""
    ends = [trouble.message for trouble in lasting if trouble.kind in _ENDINGS]
    texts = _folded([trouble for trouble in lasting if trouble.kind not in _ENDINGS])
    texts = _cut(texts, 1 + _MOST_LATER) + ends
    words = ["First:", *["Then:"] * len(texts)] if texts[1:] else [""]
    _say(screen, list(zip(words, texts, strict=False)))


def _say(screen: Printer, pairs: list[tuple[str, str]]) -> None:
    """A pipe gets each on one line, for `grep` and for a chat message."""
    width = max((len(word) + 1 for word, _ in pairs if word), default=0)
    for word, text in pairs:
        text = printable(text, 4 * _LINE_LENGTH)
        lines = screen.wrapped(text, screen.width - width - 2) if screen.terminal else [text]
        for i, line in enumerate(lines):
            print(
                "  " + screen.paint(("" if i else word).ljust(width), "bold") + screen.clean(line)
            )


def _folded(found: list[Trouble]) -> list[str]:
    """The messages. Of the series that turn NaN in one step, the first stands for the others."""
    alike: dict[object, list[Trouble]] = {}
    for i, trouble in enumerate(found):
        alike.setdefault((trouble.step,) if trouble.kind == "nonfinite" else i, []).append(trouble)
    return [
        first.message + f" {len(rest):,} more series followed in that step." * bool(rest)
        for first, *rest in alike.values()
    ]


def _cut(texts: list[str], most: int) -> list[str]:
    return texts[:most] + [f"{len(texts) - most:,} more; see --json."] * (len(texts) > most)


def _brief(message: str) -> str:
    first, *rest = message.strip("\n").split("\n")
    first = exception_in(message) if first.startswith("Traceback") else first
    more = f" (and {len(rest):,} more line{'s' * (len(rest) > 1)})" * bool(rest)
    return printable(first.rstrip().expandtabs(), _LINE_LENGTH) + more


def _log_lines(run: Snapshot, first: Trouble) -> list[Line]:
    """A few of the trainer's, without those that only repeat a finding."""
    from steplog.viewer.logs import Filter, Pages

    step = None if first.kind in _ENDINGS else first.step
    if step is not None and first.kind == "stall":
        step += 1  # Its step is the last that ended.

    def around(rank: int | None) -> list[Line]:
        pages = Pages(run, Filter(rank=rank))
        page = (
            pages.before("", _SEARCHED)
            if step is None
            else pages.around(step, _SEARCHED, True, None)
        )
        return [line for line in page["lines"] if is_news(line)]

    def is_news(line: Line) -> bool:
        repeats = line["logger"] == "steplog" and line["message"].startswith(said)
        return not (repeats or line["abandoned"] or line["side_job"])

    said = tuple(filter(None, [run.error, *(event.message for event in run.events())]))
    lines = run.read(lambda _: around(None))
    # Among the lines of many ranks, those of the one at fault must not be crowded out.
    own = run.read(lambda _: around(first.ranks[0])) if first.ranks else []
    if step is None:
        chosen = own[-_BEFORE:] + lines[-_AT:]
    else:
        at = [line for line in own + lines if line["shown_step"] == step]
        chosen = [line for line in lines if (line["shown_step"] or 0) < step][-_BEFORE:]
        chosen += list({line["id"]: line for line in at}.values())[:_AT]
        chosen += [line for line in lines if (line["shown_step"] or 0) > step][:_AFTER]
    unique = {line["id"]: line for line in chosen}.values()
    ordered = sorted(unique, key=lambda line: (line["attempt"], line["time"]))
    return [{key: value for key, value in line.items() if key != "id"} for line in ordered]
