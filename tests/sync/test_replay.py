from pathlib import Path

import steplog as sl
from steplog.sync.replay import replay


def test_any_logger_gets_what_it_lacks_and_takes_and_then_the_status(train, media, caplog):
    class Partial(sl.Logger, protocol=2):
        value_types = (str,)

        def __init__(self):
            self.calls = []

        def find_missing(self, series):
            return {name: steps != 2 for name, (steps, _) in series.items()}

        def log_metrics(self, metrics, step):
            self.calls.append((step, metrics))

        def end_run(self, status):
            self.calls.append(status)

    train([10, 20, 30], write=media)
    logger = Partial()
    assert logger.begin_sync(Path("r"), "r", {}) == "r"
    assert replay(sl.open_run("r"), logger, "finished") == 3
    assert logger.calls == [(1, {"loss": 10}), (3, {"loss": 30, "note": "hello"}), "finished"]
    assert caplog.text.count("does not take") == 2
