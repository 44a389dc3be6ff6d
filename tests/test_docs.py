"""The code in the README and the docs runs: each page's `python` blocks, in order, in a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import lanewise as lw

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]) if BLOCK.search(page.read_text())]


def script_of(text):
    """The blocks alone, each on its own lines of the page, so that a traceback points into the page."""
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_runs(page, tmp_path):
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(script_of(page.read_text()))
    finished = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_each_recipe_can_be_timed_and_has_its_row():
    opening, *recipes = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")
    assert re.findall(r"^\| \[(.+?)\]", opening, re.MULTILINE) == [recipe.partition("\n")[0] for recipe in recipes]
    for recipe in recipes:
        _, ours, usual = BLOCK.search(recipe)[1].split("\n\n")
        assert "lw." in ours and "lw." not in usual and "\nassert " in usual


def test_the_table_of_names_has_all_of_math_and_no_name_that_is_missing():
    table = (ROOT / "docs" / "coming-from-numpy.md").read_text().partition("## Names")[2].partition("\n## ")[0]
    assert set(re.findall(r"`m\.(\w+)`", table)) == set(lw.math.__all__)
    assert set(re.findall(r"`lw\.(\w+)`", table)) <= set(lw.__all__)
