"""Runs the examples in the README and the docs, and checks the output that they show."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

import routed_experts
from routed_experts._cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def blocks(language):
    """Each page's code blocks, but not those marked as needing a package: the integration tests run those."""
    fence = re.compile(rf"(?<! -->\n)^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [pytest.param(found, id=name) for name, text in PAGES.items() if (found := fence.findall(text))]


@pytest.mark.parametrize("page", blocks("python"))
def test_python_examples(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {"__name__": "__main__"}
    for code in page:
        exec(code, names)
        assert capsys.readouterr().out.splitlines() == re.findall(r"^\s*print\(.*\)  # (.*)$", code, re.MULTILINE)


@pytest.mark.parametrize("page", blocks("console"))
def test_command_examples(page, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "data" / "replies")
    monkeypatch.setenv("COLUMNS", "80")
    for session in page:
        command, *shown = session.splitlines()
        main(shlex.split(command.removeprefix("$ routed-experts ")))
        shown = [line for line in shown if line != "..."]
        assert capsys.readouterr().out.splitlines()[: len(shown)] == shown


def test_every_public_name_is_documented():
    assert [name for name in routed_experts.__all__ if not re.search(rf"`{name}\b", PAGES["api.md"])] == []


@pytest.mark.parametrize("name", routed_experts.__all__)
def test_docstrings_and_their_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = getattr(routed_experts, name)
    members = [member for key, member in vars(public).items() if not key.startswith("_")]
    assert all(item.__doc__ for item in [public, *members] if callable(item) or isinstance(item, property))
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(public, name, module=False, globs=dict(vars(routed_experts))):
        assert runner.run(example).failed == 0


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = ROOT / (name if name == "README.md" else f"docs/{name}")
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", PAGES[name], flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", PAGES[target.name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
