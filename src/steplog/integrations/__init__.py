"""One line that connects a training framework to a run. Each name imports its framework on use."""

import importlib as _importlib
import typing as _typing

_EXTRAS = {
    "LightningCallback": "lightning",
    "track_accelerate": "accelerate",
    "track_transformers": "transformers",
}

if _typing.TYPE_CHECKING:
    from steplog.integrations.accelerate import track_accelerate
    from steplog.integrations.lightning import LightningCallback
    from steplog.integrations.transformers import track_transformers
else:

    def __getattr__(name: str) -> object:
        if (extra := _EXTRAS.get(name)) is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(_importlib.import_module(f"{__name__}.{extra}"), name)
        except ModuleNotFoundError as error:
            missing = (error.name or "").partition(".")[0]
            if missing not in (extra, "torch"):
                raise
            raise ModuleNotFoundError(
                f"{name} needs {missing}. Install steplog with its {extra} extra: "
                f"pip install 'steplog[{extra}]'.",
                name=missing,
            ) from error

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = ["LightningCallback", "track_accelerate", "track_transformers"]
