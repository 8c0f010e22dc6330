"""The files and the names that the internals pages mention exist, so a rename cannot leave them stale."""

import functools
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted(ROOT.glob("docs/internals/*.md"))


def mentions(pattern):
    """Each match in any page, once, as a test's parameter."""
    return sorted({match for page in PAGES for match in re.findall(pattern, page.read_text("utf-8"))})


@functools.cache
def words_in_the_source():
    files = (path for folder in ("gpurt", "kernels", "tests") for path in (ROOT / folder).rglob("*"))
    sources = (path for path in files if path.suffix in (".py", ".cu", ".cuh", ".cpp"))
    return {word for path in sources for word in re.findall(r"\w+", path.read_text("utf-8"))}


@pytest.mark.parametrize("path", mentions(r"[` ]((?:gpurt|kernels|tests|bench|docs)/[\w/.*]*)[` \n]"))
def test_a_path_exists(path):
    assert list(ROOT.glob(path.rstrip("/")))


@pytest.mark.parametrize("name", mentions(r"`((?:gpurt|tests|bench)(?:\.\w+)+)`"))
def test_a_dotted_name_resolves(name):
    assert pkgutil.resolve_name(name) is not None


def test_bare_names_are_in_the_source():
    names = set(mentions(r"`@?(\w+)[`(]"))
    assert names and names - words_in_the_source() == set()
