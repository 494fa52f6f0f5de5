"""What W&B has and steplog does not. Using it warns once, and the script goes on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from typing_extensions import Self

_FILES = "Files stay where they are. To keep one with the run, write it to wandb.run.dir."
_SWEEPS = "Nothing is trained by it. Call your function in a loop over the configs."
_MEDIA = "Log an Image, a Table or text instead."
#: By the name in `wandb` or on a run, what to do instead.
ABSENT = {
    **dict.fromkeys(["Artifact", "log_artifact", "use_artifact", "link_artifact"], _FILES),
    **dict.fromkeys(["log_model", "use_model", "link_model", "log_code"], _FILES),
    **dict.fromkeys(["save", "restore", "upsert_artifact", "finish_artifact"], _FILES),
    **dict.fromkeys(["sweep", "agent", "controller"], _SWEEPS),
    **dict.fromkeys(["Html", "Plotly", "Object3D", "Molecule", "Graph", "box3d"], _MEDIA),
    **dict.fromkeys(["Classes", "plot_table", "sklearn", "visualize"], _MEDIA),
    "Api": "Read runs with steplog.open_run or steplog.load_table.",
    "gym": "Log the recorded files with wandb.Video.",
    "mark_preempting": "A run that gets SIGTERM reads as interrupted.",
}


class Nothing:
    """Stands for such a thing, for its attributes, and for what calling them returns."""

    def __init__(self, warn: Callable[[], None] = lambda: None) -> None:
        self._warn = warn

    def __call__(self, *arguments: Any, **options: Any) -> Nothing:
        self._warn()
        return Nothing()

    def __getattr__(self, name: str) -> Nothing:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __or__(self, other: object) -> Self:
        """For an annotation such as `wandb.Artifact | None`."""
        return self

    def __bool__(self) -> bool:
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        pass

    def __repr__(self) -> str:
        return "<not in steplog>"


def absent(name: str, instead: str, warn: Callable[[str, str], None]) -> Nothing:
    message = f"wandb.{name} has no counterpart in steplog, and does nothing. {instead}"
    return Nothing(lambda: warn(f"wandb.{name}", message))
