"""Times the code of docs/recipes.md on one thread, and prints the rows of that page's table.

A recipe's three paragraphs are its data, the job in Lanewise, and the usual way with an assertion that both agree.
"""

from __future__ import annotations

import re
import timeit
from pathlib import Path
from time import process_time
from typing import Any

from threadpoolctl import threadpool_limits

import lanewise as lw
from lanewise.bench.timing import keep_freed_pages

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
REPEATS = 15


def milliseconds(paragraph: str, names: dict[str, Any]) -> float:
    """The least processor time, since other work can only add to it."""
    code = compile(paragraph.partition("\nassert ")[0], PAGE, "exec")
    return 1000 * min(timeit.repeat(lambda: exec(code, names), timer=process_time, number=1, repeat=REPEATS))


def main() -> None:
    keep_freed_pages()
    lw.set_num_threads(1)
    threadpool_limits(1)
    opening, *recipes = PAGE.read_text().split("\n## ")
    names: dict[str, Any] = {}
    exec(BLOCK.findall(opening)[0], names)
    for recipe in recipes:
        title, (block,) = recipe.partition("\n")[0], BLOCK.findall(recipe)
        exec(block, names)
        ours, usual = (milliseconds(paragraph, names) for paragraph in block.split("\n\n")[1:])
        print(f"| [{title}](#{title.lower().replace(' ', '-')}) | {usual:.1f} | {ours:.1f} | {usual / ours:.1f} x |")


if __name__ == "__main__":
    main()
