import pytest

from steplog.recording import process


@pytest.fixture(autouse=True)
def _runs_stay_in_the_test(tmp_path_factory, monkeypatch):
    """Keep unnamed runs out of the checkout, and close whatever a test leaves open."""
    monkeypatch.setenv("STEPLOG_DIR", str(tmp_path_factory.mktemp("runs")))
    yield
    for close in reversed(list(process._closers.values())):
        close(None)
