"""The manual's links lead somewhere, and the messages that it quotes are the source's."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), link
        assert not anchor or anchor in anchors(linked), link


def source_strings():
    """Every string in the source, with `...` for each value that an f-string fills in."""
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.JoinedStr):
                parts = [x.value if isinstance(x, ast.Constant) else "..." for x in node.values]
                yield "".join(parts)


def test_troubleshooting_quotes_real_messages():
    tables = (ROOT / "docs/troubleshooting.md").read_text().partition("## Without a message")[0]
    first_cells = re.findall(r"^\| (.+?) \|", tables, flags=re.MULTILINE)
    quotes = re.findall(r"`(.+?)`", "\n".join(first_cells))
    source = "\n".join(source_strings())
    assert len(quotes) > 30
    assert [quote for quote in quotes if quote not in source] == []
