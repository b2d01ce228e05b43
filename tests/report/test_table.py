import pickle
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from negbin.tables import Heading, Note, Summary, Table, Text

TABLE = Table(
    [("a", "1.5", "x"), ("long", "-22.25", "yy"), ("n", "7", "")],
    header=("", "One", "Two"),
    align="lrl",
    title="Title",
    footer=["Below"],
    rules=[2],
)


def everywhere(text):
    """A document with `text` in each of the eleven places that take text."""
    table = Table([(text, text)], header=(text, text), title=text, footer=[text])
    notes = [Note(text), Note(text, warning=True)]
    return Summary([Heading(text), Text([text, text]), *notes, table])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, attrs))

    def handle_data(self, data):
        self.text += data


def test_text_aligns_each_column():
    assert TABLE.as_text().splitlines() == [
        "Title",
        "         One  Two",
        "a        1.5  x  ",
        "long  -22.25  yy ",
        "-----------------",
        "n          7     ",
        "---",
        "Below",
    ]


def test_a_wide_table_continues_below_with_its_labels():
    header = ["", *(f"column{number:04}" for number in range(10))]
    lines = Table([["row", *"0123456789"]], header=header).as_text().splitlines()
    assert [line.split() for line in lines[1::2]] == [["row", *"012345"], ["row", *"6789"]]


def test_a_line_break_in_a_name_does_not_tear_the_table():
    assert Table([("a\nb", "1")]).as_text() == "a b  1"


def test_latex_is_a_booktabs_table():
    assert TABLE.as_latex().splitlines()[2:-1] == [
        r"\begin{tabular}{lrl}",
        r"\toprule",
        r" & One & Two \\",
        r"\midrule",
        r"a & 1.5 & x \\",
        r"long & $-$22.25 & yy \\",
        r"\midrule",
        r"n & 7 &  \\",
        r"\bottomrule",
        r"\end{tabular}\\[2pt]",
    ]


def test_text_stays_text_in_html():
    text = '</td></pre><b class="x">I(a<b & c>d) &amp;'
    page = Page(everywhere(text).as_html())
    assert page.tags == Page(everywhere("plain").as_html()).tags
    assert page.text.count(text) == 11


def test_text_stays_text_in_latex():
    latex = everywhere(r"\relax{50%}&$x_1^2$#~").as_latex()
    escaped = r"\textbackslash{}relax\{50\%\}\&\$x\_1\textasciicircum{}2\$\#\textasciitilde{}"
    assert latex.count(escaped) == 11


def test_a_label_is_not_read_as_an_argument_of_the_line_break_before_it():
    latex = Table([("a", "1"), ("[0, 5)", "2"), ("*", "3")]).as_latex()
    assert not re.search(r"\\\\\s*[\[*]", latex)


def test_a_summary_shows_itself_in_a_terminal_and_a_notebook():
    summary = pickle.loads(pickle.dumps(Summary([Heading("Title"), Note("Text.")])))
    assert str(summary) == repr(summary) == "Title\n\nText."
    assert summary._repr_html_() == summary.as_html()


def test_markdown_is_a_pipe_table():
    assert TABLE.as_markdown().splitlines()[2:5] == [
        "|      |    One | Two |",
        "| :--- | -----: | :-- |",
        "| a    |    1.5 | x   |",
    ]


@pytest.mark.parametrize(
    "text",
    ["a|b *c* _d_ `e` \\", "<b>&amp;", "[a](b) ![c](d)", "# a", "1. a", "- a", "~~a~~ a_b", "---"],
)
def test_text_stays_text_in_markdown(text):
    reader = MarkdownIt().enable(["table", "strikethrough"])
    page, plain = (Page(reader.render(everywhere(t).as_markdown())) for t in (text, "plain"))
    assert page.tags == plain.tags
    assert page.text.count(text) == 11
