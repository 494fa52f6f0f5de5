import time

import pytest

from steplog._base.settings import Settings
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer


class Job:
    """A writer, with its warnings collected. Further options are fields of `Settings`."""

    def __init__(self, dir, *, name=None, config=None, rank_count=1, append=False, **settings):
        self.warnings = []
        self.writer = Writer(
            dir,
            name=name,
            config=config or {},
            rank_count=rank_count,
            append=append,
            warn=self.warnings.append,
            settings=Settings(**settings),
        )

    def begin(self, step=None, window_start=None):
        self.writer.begin(step, window_start)
        return self

    def add(self, steps, values, source="window", **flags):
        for step in steps:
            self.writer.add_rows(Rows.single(step, 1000.0 + step, values, source, **flags))
        return self

    def flush(self):
        assert self.writer.barrier(False).wait(60)
        return self

    def close(self, status="finished", error=None):
        assert self.writer.close(status, error).wait(60)
        self.writer.join(60)
        return self


@pytest.fixture
def job(tmp_path):
    """Opens an attempt, in `tmp_path` unless told otherwise."""
    jobs = []

    def start(dir=tmp_path, **options):
        jobs.append(Job(dir, **options))
        return jobs[-1]

    yield start
    for one in jobs:
        one.close()


@pytest.fixture
def until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)

    return wait
