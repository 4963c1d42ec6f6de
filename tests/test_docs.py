import ast
import re
import subprocess
import sys

import pytest

import beam_tok
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_every_public_name_exists_and_is_in_the_manual():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert [
        name for name in beam_tok.__all__ if not callable(getattr(beam_tok, name)) or f"`{name}" not in manual
    ] == []


@pytest.mark.parametrize(
    "example", [*ROOT.glob("pipelines/*.py"), *ROOT.glob("templates/**/*.py")], ids=lambda path: path.name
)
def test_an_example_uses_only_public_names(example):
    used = set()
    for node in ast.walk(ast.parse(example.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            used.add(f"{node.value.id}.{node.attr}")
    public = {f"beam_tok.{name}" for name in [*beam_tok.__all__, "integrations.dagster.corpus_assets"]}
    assert {name for name in used if name.startswith("beam_tok.")} - public == set()


def test_importing_the_package_loads_neither_beam_nor_torch():
    code = "import sys, beam_tok; beam_tok.open_dataset; assert not {'apache_beam', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
