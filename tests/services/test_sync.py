import sys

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


@pytest.mark.parametrize(
    ("extra", "logger"), [("wandb", "WandbLogger"), ("mlflow", "MLflowLogger")]
)
def test_a_missing_library_names_its_extra(extra, logger, train, sync, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=rf"steplog\[{extra}\]"):
        getattr(sl, logger)()
    train([1])
    assert f"steplog[{extra}]" in sync(extra, code=1)
