"""The code in the docs runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import divnorm as dn

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": "example"})


@pytest.mark.pretrained
def test_the_example_that_downloads_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```py(?:thon)?\n(.*?)```", PAGES[ROOT / "docs" / "how-to" / "adapt.md"], re.DOTALL), {}
    exec("\n".join(blocks), names)
    assert len(names["net"].mechanisms) == 12


def test_every_name_in_the_docs_exists():
    assert set(re.findall(r"\bdn\.(\w+)", "".join(PAGES.values()))) <= {*dir(dn), "errors"}


def test_links_exist_and_every_page_is_in_the_readme():
    prose = {page: re.sub(r"```.*?```|`.*?`", "", text, flags=re.DOTALL) for page, text in PAGES.items()}
    links = {page: re.findall(r"\]\((?!http)([^)#]+)", text) for page, text in prose.items()}
    assert [link for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in links[ROOT / "README.md"]} >= set(ROOT.glob("docs/*.md"))
