"""The manual's links and examples, checked without running them. tests/slow/test_manual.py runs the examples."""

import ast
import functools
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml
from apache_beam.options.pipeline_options import PipelineOptions

import beam_tok
from beam_tok.cli import commands
from beam_tok.config import Config, load_config
from beam_tok.config.yaml_text import parse_yaml
from beam_tok.pipeline.steps import steps_named
from tests.manual import PAGES, SHELLS, anchors_in, code_spans_in, examples_in, links_in
from tests.support import ROOT

OUR_FOLDERS = ("beam_tok", "benchmarks", "configs", "pipelines", "templates", "tests")


def assert_leads_somewhere(link, folder, page):
    target, _, anchor = link.partition("#")
    path = os.path.normpath(folder / target) if target else ROOT / page
    assert os.path.exists(path), f"{page} links to {link}"
    assert not anchor or anchor in anchors_in(os.path.relpath(path, ROOT)), f"{page} links to {link}"


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for link in links_in(page):
        if not link.startswith(("http:", "https:")):
            assert_leads_somewhere(link, (ROOT / page).parent, page)


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    named = [span for span in code_spans_in(page) if re.fullmatch(rf"({'|'.join(OUR_FOLDERS)})/[\w./*-]*", span)]
    assert [name for name in named if not any(ROOT.glob(name.rstrip("/")))] == []


def test_the_pages_that_code_and_configs_name_exist():
    for folder in set(OUR_FOLDERS) - {"tests"}:
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".yaml", ".json", ".html", ".xml") or path.name == "Dockerfile":
                for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text(encoding="utf-8")):
                    assert_leads_somewhere(link, ROOT, path)


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(links_in("README.md")) == {"README.md"}


@functools.cache
def beam_flags():
    return {f"--{name}" for name in PipelineOptions([]).get_all_options()}


def check_shell(example):
    subprocess.run(["bash", "-n"], input=example.code, text=True, check=True)
    for line in re.findall(r"(?:^| )beam-tok ([a-z].*)", example.code.replace("\\\n", " "), re.M):
        name, *words = shlex.split(re.split(r" (?:\||>|&&) ", line)[0], comments=True)
        command = commands.commands[name]
        known = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        known |= beam_flags() if command.context_settings.get("ignore_unknown_options") else set()
        assert {word.partition("=")[0] for word in words if word.startswith("--")} - known <= {"--help"}, example.place


def check_config(example, monkeypatch):
    for variable in re.findall(r"\$\{(\w+)\}", example.code):
        monkeypatch.setenv(variable, "/data")
    config = load_config(parse_yaml(example.code, example.place))
    assert config != Config(), example.place
    for entry in [*config.curate, *(entry for source in config.sources for entry in source.curate or ())]:
        assert all(steps_named(*step) for step in entry.items())


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_are_well_formed(page, monkeypatch):
    for example in examples_in(page):
        if example.run_by:
            assert page in (ROOT / example.run_by).read_text(encoding="utf-8"), example.place
        if example.language in SHELLS:
            check_shell(example)
        elif example.language == "python":
            ast.parse(example.code, example.place)
        elif example.language == "yaml" and (example.not_run or example.run_by):
            yaml.safe_load(example.code)
        elif example.language == "yaml":
            check_config(example, monkeypatch)
        else:
            assert example.language in ("json", "mermaid", "output", "sql", "text"), f"{example.place} needs a language"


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
