import os
import sys

import pytest
from typer.testing import CliRunner

from steplog.cli.app import app

# Before either library is imported: neither may call home.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING="false",
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",  # An older client has asked its server even offline.
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


@pytest.fixture(autouse=True)
def _stop_wandb(monkeypatch):
    """W&B reads the environment once, and hooks the interpreter's exit."""
    for hook in ("exit", "excepthook"):
        monkeypatch.setattr(sys, hook, getattr(sys, hook))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture
def sync():
    def run(to, *more, run="r", code=0):
        result = CliRunner().invoke(app, ["sync", run, "--to", to, *more], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.fixture
def train():
    """An attempt in the folder "r" that logs `losses` for the steps after `start`."""
    import steplog as sl

    def attempt(losses, *loggers, start=0, write=None, **options):
        with sl.Run("r", loggers=loggers, health=False, **options) as run:
            if start:
                run.rewind(start)
            for loss in losses:
                sl.log_averaged("loss", loss)
                run.step()
            if write:
                run.write(write)

    return attempt


@pytest.fixture
def media():
    import steplog as sl

    return {
        "note": "hello",
        "../pic": sl.Image([[0, 255], [255, 0]]),
        "spread": sl.Histogram(range(1001), [1] * 1000),
    }
