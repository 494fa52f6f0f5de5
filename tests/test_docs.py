import ast
import functools
import importlib
import re
import textwrap
from urllib.parse import unquote, urlsplit

import pytest
from launch import script
from markdown_files import ROOT, blocks, tokens

import steplog

DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS, *sorted(ROOT.glob("examples/**/*.md"))]
# What a page takes the reader to have already. It runs before each of the page's programs.
GIVEN = {
    "docs/services.md": """
        import os
        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
        os.environ.update(dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"], os.getcwd()))
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true")
        os.environ.pop("MLFLOW_TRACKING_URI", None)
    """,
    "docs/frameworks.md": """
        import os
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    """,
    "docs/ranks.md": """
        from torch.nn import Linear
        from torch.utils.data import DataLoader
        model, val_set = Linear(1, 1), range(5)
    """,
    "docs/reading.md": """
        import steplog
        with steplog.Run("runs/baseline", loggers=[]) as baseline:
            steplog.log_averaged("train/loss", 0.5)
            baseline.step()
    """,
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    urls = [urlsplit(url) for t in inline if (url := t.attrs.get("href") or t.attrs.get("src"))]
    return [url for url in urls if not url.scheme and not url.netloc]


def anchors(page):
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def programs(page):
    return [(n, code) for n, code in blocks(page, "python") if re.match(r"(import|from) ", code)]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    for link in links(page):
        target = page.parent / unquote(link.path) if link.path else page
        assert target.exists(), link.geturl()
        if link.fragment and target.suffix == ".md":
            assert unquote(link.fragment) in anchors(target), link.geturl()


def test_the_readme_links_to_every_page_of_the_docs():
    assert {name_of(page) for page in DOCS} <= {link.path for link in links(ROOT / "README.md")}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_python_blocks_compile_and_use_only_names_that_exist(page):
    for line, code in blocks(page, "python"):
        padded = "\n" * line + code  # So that an error gives the line in the page.
        compile(padded, name_of(page), "exec")
        for node in ast.walk(ast.parse(padded)):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"sl(\.\w+)+", ast.unparse(node)):
                functools.reduce(getattr, ast.unparse(node).split(".")[1:], steplog)
            elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "steplog":
                module = importlib.import_module(node.module)
                for alias in node.names:
                    assert hasattr(module, alias.name), f"line {node.lineno}: {alias.name}"


@pytest.mark.parametrize("page", [page for page in PAGES if programs(page)], ids=name_of)
def test_blocks_that_start_with_an_import_run(page, tmp_path):
    given = textwrap.dedent(GIVEN.get(name_of(page), ""))
    for line, code in programs(page):
        result = script(given + code, cwd=tmp_path, env={"STEPLOG_DIR": tmp_path / "runs"})
        assert result.returncode == 0, f"{name_of(page)}:{line}\n{result.stderr}"
