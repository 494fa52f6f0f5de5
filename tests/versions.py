"""For tests of what only the newer of a library's supported releases can do."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def has_version(package, oldest):
    return Version(version(package)).release >= Version(oldest).release


def needs(package, oldest):
    return pytest.mark.skipif(not has_version(package, oldest), reason=f"needs {package} {oldest}")


def cli_runner():
    """One that keeps stderr apart from stdout, which click before 8.2 does only if asked."""
    from typer.testing import CliRunner

    return CliRunner() if has_version("click", "8.2") else CliRunner(mix_stderr=False)
