"""docs/api.md lists exactly the public names, each with its real signature."""

import importlib
import inspect
import re

import pytest
from markdown_files import ROOT

MODULES = [
    "steplog",
    "steplog.runners",
    "steplog.integrations",
    "steplog.compat",
    "steplog.testing",
]


def shown(name, thing):
    """The name with its arguments, without annotations and without private ones."""
    if name in ("DelayedScalar", "wandb"):
        return name
    arguments = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(thing).parameters.values()
        if not each.name.startswith("_")
    ]
    return name + str(inspect.Signature(arguments)).replace("'", '"').replace("<factory>", "{}")


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_equals_the_public_names(name):
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    sections = dict(part.split("\n", 1) for part in page.split("\n## ")[1:])
    assert list(sections) == MODULES
    module = importlib.import_module(name)
    listed = re.findall(r"^\| `([^`]+)` \|", sections[name], re.MULTILINE)
    assert sorted(listed) == sorted(shown(each, getattr(module, each)) for each in module.__all__)
