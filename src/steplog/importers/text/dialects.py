"""The tools whose tables need more than the general rules. To add one, give it a row below."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from steplog.importers.source import SourceError, listed, shown
from steplog.importers.text.sheet import LABEL_NAMES, ROW, Cells, Sheet, plain, step_names


class Dialect(NamedTuple):
    knows: Callable[[Collection[str]], bool]  # By the names of the columns.
    #: Rewrites one run's sheet, once its numbers are read, so that the general rules fit it.
    adapt: Callable[[Sheet], None] = lambda sheet: None
    has_step: bool = False  # `adapt` says which column it is, so none need be named like one.
    ignored: str = ""  # A pattern for the columns that are left out.
    #: For a table with its runs side by side: a column's run and series.
    owner: Callable[[str], tuple[str, str]] | None = None


def dialect_of(names: Collection[str]) -> Dialect:
    return next((each for each in DIALECTS.values() if each.knows(names)), Dialect(bool))


def drop_ignored(sheet: Sheet, dialect: Dialect) -> None:
    if dialect.ignored and (names := [n for n in sheet.columns if re.match(dialect.ignored, n)]):
        for name in names:
            del sheet.columns[name]
        sheet.skips.add("The tool's own bookkeeping", listed(names))


def side_by_side(sheet: Sheet, owner: Callable[[str], tuple[str, str]]) -> dict[str, Sheet]:
    """A sheet for each run. All have the columns that are no run's."""
    runs: dict[str, dict[str, Cells]] = {}
    for name, column in sheet.columns.items():
        run, series = owner(name)
        runs.setdefault(run, {})[series] = column
    common = runs.pop("", {})
    return {run: sheet.share(sheet.lines, common | own) for run, own in runs.items()}


def tell_namesakes(header: list[str]) -> list[str]:
    """Where a format has its runs side by side, two of them may have one name."""
    if (owner := dialect_of(header).owner) is None:
        return header
    seen: Counter[str] = Counter()
    names = []
    for name in header:
        seen[name] += 1
        run, _ = owner(name)
        is_second = run and seen[name] > 1
        names.append(f"{run} ({seen[name]}){name.removeprefix(run)}" if is_second else name)
    return names


def _is_monitor(names: Collection[str]) -> bool:
    return {"r", "l", "t"} <= set(map(str.lower, names)) and not step_names(names)


def _adapt_monitor(sheet: Sheet) -> None:
    """A row is an episode: its return, its length, and the seconds since the title's `t_start`."""
    names = {name.lower(): name for name in sheet.columns}
    lengths = sheet.columns[names["l"]]
    for row, length in zip(lengths.rows, lengths.values, strict=True):
        if isinstance(length, str):
            problem = f"an episode's length is {shown(length)}. Correct or remove the line."
            raise SourceError.at(sheet.path, sheet.lines[row], problem)
    sheet.step = "total_timesteps"
    sheet.columns[sheet.step] = Cells(lengths.rows, list(accumulate(lengths.values)))
    sheet.notes.append("The step is the sum of the episodes' lengths so far.")
    # It is JSON, until a spreadsheet has cut it into cells and put quotes around them.
    for line, title in list(sheet.titles.items()):
        if start := re.search(r"t_start\W+(\d+(\.\d+)?)", title):
            del sheet.titles[line]
            if env := re.search(r'env_id"+:\s*"+([^"]+)"', title):
                sheet.config["env_id"] = env[1]
            seconds = sheet.columns[names["t"]]
            with suppress(TypeError):  # The general rules say which cell is no number.
                times = [float(start[1]) + each for each in seconds.values]
                if min(times, default=0) >= 1e9:
                    sheet.columns["wall_time"] = Cells(sheet.columns.pop(names["t"]).rows, times)
            break


def _is_history(names: Collection[str]) -> bool:
    """It has a loss and its `val_loss`, and every name is of a split, or has such a twin.

    Only a learning rate may follow. In front, it is rather that of a sweep with a row for each run.
    """
    first, *rest = [*map(plain, filter(None, names))] or [""]
    metrics = [first, *(name for name in rest if name not in ("lr", "learningrate"))]
    stems = [re.sub("^(train(ing)?|val(id(ation)?)?|test)", "", name) for name in metrics]
    counts = Counter(stems)
    is_split = (name != stem or counts[stem] > 1 for name, stem in zip(metrics, stems, strict=True))
    return counts["loss"] + counts["losses"] > 1 and all(is_split)


def _adapt_history(sheet: Sheet) -> None:
    sheet.step = ROW
    sheet.number_rows()


def _is_wandb_chart(names: Collection[str]) -> bool:
    lower = set(map(str.lower, names))
    ranged = (name.removesuffix("__min") for name in lower if name.endswith("__min"))
    return any({name, f"{name}__max"} <= lower for name in ranged)


def _wandb_owner(name: str) -> tuple[str, str]:
    run, _, series = name.rpartition(" - ")
    return run.strip(), series.strip()


def _adapt_wandb_chart(sheet: Sheet) -> None:
    """The first column is the chart's x axis. If that is not W&B's own step, each run has one."""
    columns, names = sheet.columns, {name.lower(): name for name in sheet.columns}
    for name in list(columns):
        low, high = (names.get(f"{name.lower()}__{end}", "") for end in ("min", "max"))
        if low in columns and high in columns:
            sheet.bounds[name] = columns.pop(low), columns.pop(high)
    others = [name for name in columns if name not in sheet.bounds]
    for axis in (step_names(others) or others)[:1]:
        sheet.step = axis if "_step" not in columns or _counts(columns[axis]) else "_step"


def _counts(column: Cells) -> bool:
    return all(not isinstance(value, str) and value % 1 == 0 for value in column.values)


def is_tensorboard_chart(names: Collection[str]) -> bool:
    has_only_those = sorted(filter(None, map(plain, names))) == ["step", "value", "walltime"]
    return has_only_those or (
        list(names)[:3] == ["Wall time", "Step", "Value"]
        and not any(plain(name) in LABEL_NAMES for name in names)
    )


def tensorboard_names(path: Path) -> tuple[str | None, str]:
    """The run and the series of a download. Only the Scalars tab puts both in the file's name."""
    if match := re.fullmatch(r"run[-_](.*?)(?:-tag-|,tag_)(.+)", path.stem):
        return match[1], match[2]
    return None, path.stem


def _adapt_tensorboard_chart(sheet: Sheet) -> None:
    columns, series = sheet.columns, tensorboard_names(sheet.path)[1]
    value = next(name for name in columns if plain(name) == "value")
    if series not in columns:
        columns[series] = columns.pop(value)
        sheet.step = next(name for name in columns if plain(name) == "step")


def _adapt_mmengine(sheet: Sheet) -> None:
    """Validation rows have no `iter`, count epochs, and time themselves under training's names."""
    training = set(sheet.columns["iter"].rows)
    for name in ("time", "data_time"):
        if (column := sheet.columns.get(name)) and f"val/{name}" not in sheet.columns:
            parts = sheet.columns[f"val/{name}"], sheet.columns[name] = Cells(), Cells()
            for row, value in zip(column.rows, column.values, strict=True):
                parts[row in training].rows.append(row)
                parts[row in training].values.append(value)


#: The first that knows a table counts. Stable-Baselines3's progress.csv needs only its step's name.
DIALECTS = {
    "W&B's page": Dialect(_is_wandb_chart, _adapt_wandb_chart, has_step=True, owner=_wandb_owner),
    "TensorBoard's page": Dialect(is_tensorboard_chart, _adapt_tensorboard_chart),
    "Stable-Baselines3's Monitor": Dialect(_is_monitor, _adapt_monitor, has_step=True),
    "Keras's History": Dialect(_is_history, _adapt_history, has_step=True),
    "mmengine": Dialect(lambda names: {"step", "iter", "data_time"} <= {*names}, _adapt_mmengine),
    "Ray Tune and RLlib": Dialect(
        lambda names: "training_iteration" in names,
        ignored=r"(date|pid|hostname|node_ip|experiment_(id|tag))$|(.*/)?hist_stats/",
    ),
}
