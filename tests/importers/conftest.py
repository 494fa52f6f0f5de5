import json
from types import SimpleNamespace

import pytest
import typer
from versions import cli_runner

import steplog as sl
from steplog.cli.errors import guarded
from steplog.cli.importing import import_


@pytest.fixture
def imported(tmp_path_factory):
    """Run `steplog import`, and check that it leaves the source as it was."""
    app = typer.Typer()
    app.command()(guarded(import_))

    def state(source):
        paths = (source if source.is_dir() else source.parent).rglob("*")
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def command(source, *options, code=0):
        before, dest = state(source), tmp_path_factory.mktemp("imported")
        done = cli_runner().invoke(app, [str(source), str(dest), "--json", *options])
        assert done.exit_code == code, done.stderr
        assert state(source) == before
        results = {each["name"]: each for each in json.loads(done.stdout or "[]")}
        runs = {name: sl.open_run(each["dest"]) for name, each in results.items() if "dest" in each}
        return SimpleNamespace(runs=runs, results=results, said=done.stderr)

    return command
