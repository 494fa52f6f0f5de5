import os
import subprocess
import sys
from pathlib import Path

import pytest
from single import tuned
from versions import cli_runner

import steplog as sl
from steplog.cli.app import app


class Project:
    """A repository, which is the working directory, and a folder of runs beside it."""

    def __init__(self, top):
        self.root, self.runs = top / "project", top / "runs"
        self.root.mkdir()
        self.git("init", "-q", "-b", "main")

    def git(self, *words):
        who = ["-c", "user.name=T", "-c", "user.email=t@example.com"]
        command = ["git", "-C", self.root, *who, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def write(self, files):
        for name, text in files.items():
            (self.root / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def commit(self, files):
        self.write(files)
        self.git("add", ".")
        self.git("commit", "-qm", "More")
        return self.git("rev-parse", "HEAD").strip()

    def open(self, name, settings=(), **options):
        kind = tuned(**{"git_patience": 60} | dict(settings))  # The machine may be busy.
        return kind(self.runs / name, loggers=[], health=False, **options)

    def run(self, name, settings=(), **options):
        with self.open(name, settings, **options) as run:
            sl.log_averaged("loss", 1.0)
            run.step()
        return sl.open_run(self.runs / name).environment

    def program(self, name, script):
        """Put a shell script at the front of the PATH."""
        path = self.root.parent / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("STEPLOG_ENVIRONMENT")
    monkeypatch.setattr(sys, "argv", ["train.py"])
    made = Project(Path(os.path.realpath(tmp_path)))
    made.program("nvidia-smi", "exit 9")
    monkeypatch.chdir(made.root)
    return made


@pytest.fixture
def diff():
    def run(*arguments, code=0):
        result = cli_runner().invoke(app, ["diff", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.stderr if code else result.stdout

    return run
