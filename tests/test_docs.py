"""The Python blocks of each page run in one namespace, and print what the page shows."""

import re
import textwrap

import matplotlib.pyplot as plt
import pytest
from support import TESTS

ROOT = TESTS.parent
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"^( *)```python\n(?P<code>.*?)^\1```(?:\n\n\1```text\n(?P<shown>.*?)^\1```)?",
    re.MULTILINE | re.DOTALL,
)


def blocks(page):
    """Each block, compiled with the page's line numbers, and the output below it or None."""
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, match.start("code"))
        yield compile(padding + textwrap.dedent(match["code"]), str(page), "exec"), match["shown"]


def lines(text):
    return [line.rstrip() for line in textwrap.dedent(text).strip("\n").splitlines()]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_examples_of_a_page_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)  # examples may save files
    plt.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    try:
        for block, shown in blocks(page):
            exec(block, namespace)
            printed = capsys.readouterr().out
            if shown is not None:
                assert lines(printed) == lines(shown)
    finally:
        plt.close("all")
