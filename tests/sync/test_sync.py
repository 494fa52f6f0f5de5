import sys
from pathlib import Path

import pytest

import steplog as sl


def shown(folder, tag="loss"):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(folder, size_guidance={"tensors": 0}).Reload().Tensors(tag)
    return [(event.step, event.tensor_proto.float_val[0]) for event in events]


def test_tensorboard_shows_each_step_once_after_a_live_logger_a_resume_and_syncs(
    train, sync, media
):
    train([1, 2, 3], sl.TensorBoardLogger(), write=media | {"third": 1 / 3})
    assert "sent 0 points" in sync("tensorboard")
    train([30, 4], start=2, write=media)
    assert "sent 5 points" in sync("tensorboard")
    assert "sent 0 points" in sync("tensorboard")
    train([5], start=4)
    assert "sent 1 point " in sync("tensorboard")
    assert shown("r") == [(1, 1), (2, 2), (3, 30), (4, 4), (5, 5)]


def test_a_run_that_goes_on_is_synced_only_when_asked(sync):
    with sl.Run("r", loggers=[]) as run:
        sl.log_averaged("loss", 0.5)
        run.step()
        run.flush()
        assert "pass --running" in sync("tensorboard", code=1)
        sync("tensorboard", "--running", "--dir", "events")
    assert shown("events") == [(1, 0.5)]


def test_events_that_a_logger_left_out_are_filled_in(sync):
    with sl.Run("r", loggers=[sl.TensorBoardLogger()]) as run:
        for step in (1, 3, 2):
            run.write({"loss": step}, step=step)
            run.flush()
    assert shown("r") == [(1, 1), (3, 3)]
    sync("tensorboard")
    assert "sent 0 points" in sync("tensorboard")
    assert shown("r") == [(1, 1), (2, 2), (3, 3)]


def test_a_mistake_names_its_cure(train, sync):
    train([1])
    Path("file").touch()
    assert "Pass --dir" in sync("tensorboard", "--dir", "file", code=1)
    Path("r", "mlflow-runs.json").write_text('[{"id": 1}]')
    assert "Delete it" in sync("mlflow", code=1)


@pytest.mark.parametrize("logger", ["WandbLogger", "MLflowLogger"])
def test_a_missing_library_names_its_extra(logger, train, sync, monkeypatch):
    extra = logger.removesuffix("Logger").lower()
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=rf"steplog\[{extra}\]"):
        getattr(sl, logger)()
    train([1])
    assert f"steplog[{extra}]" in sync(extra, code=1)
