"""What can be checked of the manual without a cluster. tests/manual runs its examples."""

import argparse
import importlib
import re
from urllib.parse import urlsplit

import pytest
from ruamel.yaml import YAML

from prorata_cli.main import run
from prorata_core.settings import Settings, parse_settings
from tests.manual.not_run import REASONS, commands_to_run
from tests.manual.pages import PAGES, ROOT, SHELLS, commands_in
from tests.manual.test_simulations import MEASUREMENTS, smallest

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def claims():
    """The places that the tests of tests/manual say they run."""
    names = [f"tests.manual.{path.stem}" for path in ROOT.glob("tests/manual/test_*.py")]
    tests = [each for name in names for each in vars(importlib.import_module(name)).values()]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ())]
    return {place for mark in marks if mark.name == "shows" for place in mark.args}


@each_page
def test_a_test_runs_each_shell_example(page, claims):
    sections = {command.block.section for command in commands_to_run(page.name)}
    assert page.name in claims or sections <= claims, "add a test with the mark `shows`"
    assert {block.language for block in page.blocks} <= {*SHELLS, "text", "yaml", "json", "python"}


def test_nothing_is_claimed_or_excused_that_the_manual_lacks(claims):
    assert [place for place in claims if not commands_in(place)] == []
    shown = "\n".join(command.text for page in PAGES for command in commands_in(page.name))
    assert [start for start in REASONS if start not in shown] == []


@each_page
def test_links_lead_somewhere(page):
    anchors = {each.path: each.anchors for each in PAGES}
    for link in map(urlsplit, page.links):
        if not link.scheme:
            target = (page.path.parent / (link.path or page.name)).resolve()
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors[target], link.geturl()


def test_the_readme_lists_every_page():
    [readme] = [page for page in PAGES if page.name == "README.md"]
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("docs/*.md")} <= set(readme.links)


@each_page
def test_the_settings_that_a_page_shows_are_valid(page):
    for block in page.blocks:
        shown = YAML(typ="safe").load(block.text) if block.language == "yaml" else {}
        if shown.keys() & Settings.model_fields.keys():
            parse_settings(shown)


@each_page
def test_the_commands_and_options_that_its_prose_names_exist(page, capsys):
    for span in page.spans:
        if named := re.match(r"prorata((?: [a-z][a-z-]*){1,2})(.*?)(?: -- |$)", span):
            assert run([*named[1].split(), "--help"]) == 0, span
            known = re.findall(r"--[\w-]+", capsys.readouterr().out)
            assert set(re.findall(r"--[\w-]+", named[2])) <= set(known), span


@pytest.mark.parametrize("text", [text for text in MEASUREMENTS if "-m benchmarks " in text])
def test_a_benchmark_takes_its_options_and_those_that_make_it_small(text, monkeypatch):
    def only_parse(parser, arguments):
        raise SystemExit(parser.parse_known_args(arguments)[1] or "all are known")

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", only_parse)
    name, *options = f"{text} {smallest(MEASUREMENTS[text])}".split()[3:]
    with pytest.raises(SystemExit, match="all are known"):
        importlib.import_module(f"benchmarks.{name}").main(options)
