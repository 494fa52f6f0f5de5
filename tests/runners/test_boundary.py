"""The trainer, `evaluate` and the adapters reach a run's insides only through recording.hosting."""

import ast
from pathlib import Path

import pytest
from single import start

import steplog


@pytest.mark.parametrize("package", ["runners", "integrations"])
def test_no_private_member_of_a_run_is_used(tmp_path, package):
    with start(tmp_path) as run:
        private = {name for name in dir(run) if name[0] == "_" and not name.endswith("__")}
    paths = list((Path(steplog.__file__).parent / package).rglob("*.py"))
    used = [
        f"{path.name}: {ast.unparse(node)}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr in private
        if ast.unparse(node.value) != "self"
    ]
    assert paths
    assert private
    assert used == []
