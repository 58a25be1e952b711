"""The manual's links lead somewhere, and the README leads to every page."""

import re

import pytest

from tests.support.servers import ROOT

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(file):
    return re.sub(r"^ *```.*?^ *```", "", file.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(file):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(file))


def anchors(file):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(file, link):
    path, _, anchor = link.partition("#")
    target = file.parent / path if path else file
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("file", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda f: f.name)
def test_every_link_leads_somewhere(file):
    assert [link for link in links(file) if not leads_somewhere(file, link)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES} <= set(links(README))
