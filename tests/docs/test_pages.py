import re
from pathlib import Path

import pytest

from tools import list_operations

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def test_the_table_of_operations_is_current():
    def settled(text):
        """Without the one list that depends on the installed onnx."""
        return re.sub(r"(?s)These are read through.*?\n## ", "", text)

    assert settled(list_operations.PAGE.read_text()) == settled(list_operations.text()), "run tools/list_operations.py"


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+\.(?:md|svg|png|py|c))[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_to_sections_find_their_headings(page):
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
        return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text())
    assert [(file, name) for file, name in links if name not in anchors(page.parent / (file or page.name))] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in readme] == []
