"""The repository's Markdown, as a CommonMark parser reads it."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    """The fenced blocks of one language, as (line of the fence, text)."""
    fences = (t for t in tokens(page) if t.type == "fence" and t.info.strip() == language)
    return [(fence.map[0] + 1, fence.content) for fence in fences]
