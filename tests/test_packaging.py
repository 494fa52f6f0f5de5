"""Installs that download nothing: the build tools and dependencies are this environment's."""

import email
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from launch import script
from markdown_files import ROOT, blocks
from packaging.requirements import Requirement

OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
# None in sys.modules makes an import fail as if the package were not installed.
NO_FRAMEWORKS = "import sys; sys.modules.update(torch=None, jax=None)\n"


def call(*command, cwd):
    # Under a git hook, GIT_DIR and its kin would point git at the checkout.
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    env["GIT_CONFIG_GLOBAL"] = os.devnull
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_the_first_example_runs_from(source, folder):
    site = folder / "site"
    pip_install = (sys.executable, "-m", "pip", "install", *OFFLINE, "--no-compile")
    call(*pip_install, "--target", site, source, cwd=folder)

    (_, drop_ins), (_, example) = blocks(ROOT / "README.md", "python")[:2]
    program = NO_FRAMEWORKS + drop_ins + example + "print(sys.modules['steplog'].__file__)\n"
    result = script(program, cwd=folder, env={"PYTHONPATH": site})
    assert (result.returncode, result.stderr) == (0, "")
    assert Path(result.stdout.splitlines()[-1]) == site / "steplog/__init__.py"
    _, shown = blocks(ROOT / "README.md", "text")[0]
    assert shown in result.stdout
    assert f"{(2 * 10 + 1 * 100) / 110:.4f}" in shown


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT, cwd=folder)
    (path,) = folder.glob("steplog-*-py3-none-any.whl")
    return path


def metadata_file(wheel, name):
    (info,) = (p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info"))
    return (info / name).read_bytes()


def test_the_wheel_ships_the_type_marker_and_the_licence(wheel):
    assert zipfile.Path(wheel, "steplog/py.typed").exists()
    assert metadata_file(wheel, "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()


def test_the_wheel_ships_the_files_of_the_viewer_and_the_report(wheel):
    source = ROOT / "src"
    static = [p for p in (source / "steplog/viewer/static").rglob("*") if p.is_file()]
    assert {path.suffix for path in static} == {".html", ".js", ".css", ".svg"}
    for path in [
        *static,
        source / "steplog/display/report.css",
        source / "steplog/display/report.js",
    ]:
        shipped = zipfile.Path(wheel, path.relative_to(source).as_posix())
        assert shipped.read_bytes() == path.read_bytes()


def test_the_wheel_takes_ranges_and_requires_no_framework(wheel):
    metadata = email.message_from_bytes(metadata_file(wheel, "METADATA"))
    required = [r for r in map(Requirement, metadata.get_all("Requires-Dist")) if not r.marker]
    assert "numpy" in {r.name for r in required}
    assert not {"torch", "jax"} & {r.name for r in required}
    assert "==" not in {clause.operator for r in required for clause in r.specifier}


def test_the_oldest_environment_pins_each_floor(wheel):
    metadata = email.message_from_bytes(metadata_file(wheel, "METADATA"))
    text = (ROOT / "constraints-oldest.txt").read_text() + (ROOT / "Makefile").read_text()
    pins = re.findall(r"([\w-]+)==([\d.]+)", text)
    untested = {
        required.name
        for required in map(Requirement, metadata.get_all("Requires-Dist"))
        for floor in required.specifier
        if floor.operator == ">="
        if not any(n == required.name and f"{v}.".startswith(f"{floor.version}.") for n, v in pins)
    }
    assert untested == {"typing-extensions"}  # PyTorch itself needs a newer one.


def test_the_wheel_installs_elsewhere_and_runs_the_first_example(wheel, tmp_path):
    check_the_first_example_runs_from(wheel, tmp_path)


@pytest.mark.skipif(not shutil.which("git") or not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_git_url_installs_elsewhere_and_runs_the_first_example(tmp_path):
    repository = tmp_path / "repository"
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Copy the working tree")):
        call("git", *command, cwd=repository)

    check_the_first_example_runs_from(f"git+{repository.as_uri()}", tmp_path)
