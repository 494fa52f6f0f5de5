"""Rules for the shape of the source that the import contracts in pyproject.toml cannot state."""

import ast
import graphlib
from collections import Counter, defaultdict
from pathlib import Path

import grimp

import steplog

SOURCE = Path(steplog.__file__).parent
TREES = {path.relative_to(SOURCE): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}


def nodes(kind):
    found = ((path, node) for path, tree in TREES.items() for node in ast.walk(tree))
    return [(path, node) for path, node in found if isinstance(node, kind)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_base"


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("steplog", cache_dir=None)  # It sees imports in functions too.
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(TREES)


def test_no_module_takes_a_private_name_from_another():
    taken, modules = [], defaultdict(set)
    for path, node in nodes(ast.ImportFrom):
        if node.level or node.module.partition(".")[0] == "steplog":
            names = [*(node.module or "").split("."), *(alias.name for alias in node.names)]
            taken += [f"{path}: {name}" for name in filter(is_private, names)]
            inner = {part for file in TREES for part in file.with_suffix("").parts}
            modules[path] |= {a.asname or a.name for a in node.names if a.name in inner}
    for path, node in nodes(ast.Attribute):
        if is_private(node.attr) and getattr(node.value, "id", None) in modules[path]:
            taken.append(f"{path}: {node.value.id}.{node.attr}")
    assert taken == []


def test_each_class_name_means_one_thing():
    places = defaultdict(list)
    for path, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_folder_has_more_than_15_source_files():
    files = (path for path in SOURCE.rglob("*") if path.suffix in (".py", ".js", ".css"))
    counts = Counter(path.parent for path in files if path.name != "__init__.py")
    assert {str(folder): count for folder, count in counts.items() if count > 15} == {}
