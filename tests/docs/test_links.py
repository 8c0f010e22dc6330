import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"[^[]\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not heading or heading in [title.lower().replace(" ", "-") for title in titles]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / path for path in re.findall(r"\]\((.*?)\)", index.read_text())}
    assert listed == set(MANUAL) - {index}


def test_the_pages_that_the_source_cites_exist():
    files = (path for folder in ("gpurt", "bench", "tests") for path in (ROOT / folder).rglob("*.py"))
    cited = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert cited and {page for page in cited if not (ROOT / page).exists()} == set()
