import os

import pytest

from steplog.compat import exiting, wandb


@pytest.fixture(autouse=True)
def _afresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STEPLOG_DIR", raising=False)
    for name in [name for name in os.environ if name.startswith("WANDB_RUN")]:
        monkeypatch.delenv(name)
    yield
    wandb.finish()
    wandb.teardown()
    exiting.stop_watching_exits()
