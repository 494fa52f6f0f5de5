import os
import signal

import pytest

from steplog.runtime import process


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Or each run would ask git about this checkout, and store what happens to be edited in it.
    os.environ["STEPLOG_ENVIRONMENT"] = "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _runs_stay_in_the_test(tmp_path_factory, monkeypatch):
    """Keep unnamed runs out of the checkout, and close whatever a test leaves open."""
    monkeypatch.setenv("STEPLOG_DIR", str(tmp_path_factory.mktemp("runs")))
    yield
    for close in reversed(list(process.closers.values())):
        close(None)
