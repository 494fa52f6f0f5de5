import pytest

import steplog as sl
from steplog.testing import capture


def test_capture_shows_finished_steps_at_once_and_leaves_nothing(capsys):
    with capture(log_every=2) as (run, logged):
        for loss in (1, 3, 5):
            sl.log_averaged("loss", loss)
            run.step()
        assert logged.rows == [(2, {"loss": 2})]
        folder = run.model_dir
    assert logged.series("loss") == {2: 2, 3: 5}
    with pytest.raises(KeyError, match=r"'los'.*'loss'"):
        logged.series("los")
    assert not folder.exists()
    assert capsys.readouterr() == ("", "")
