"""Documents of text and tables, which render as text, HTML, LaTeX, Markdown or a data frame."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import zip_longest
from typing import Any, NamedTuple, Self, TypeAlias

import pandas as pd

from negbin.errors import NegbinError, names_replacements
from negbin.tables.markup import (
    ONE_LINE,
    STYLE,
    TableCells,
    escape_latex,
    escape_markdown,
    html_table,
    latex_table,
    markdown_table,
)
from negbin.tables.numbers import NUMBER, format_column, format_pvalues

BROOM_COLUMNS = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
# The width of a terminal, and R's default.
WIDTH = 80
# The spaces between columns, in text. A table that would be too wide has only one.
GAP = 2
# With less room than this for its labels, a table is better continued below.
_NARROWEST_LABELS = 9
# Four columns of text this wide fit in a terminal.
_WIDEST_TEXT = 13
_PVALUE_COLUMN = re.compile(r"p_?value(_adj\w*)?|padj|P>.*|Pr\(>.*")


@dataclass(frozen=True)
class Heading:
    """The title of a document."""

    text: str

    def as_text(self) -> str:
        return self.text

    def as_html(self) -> str:
        return f'<div class="title">{escape(self.text)}</div>'

    def as_latex(self) -> str:
        return rf"\noindent\textbf{{{escape_latex(self.text)}}}"

    def as_markdown(self) -> str:
        return f"**{escape_markdown(self.text)}**"


@dataclass(frozen=True)
class Text:
    """Lines whose spacing matters, shown in a fixed-width font."""

    lines: Sequence[str]

    def as_text(self) -> str:
        return "\n".join(self.lines)

    def as_html(self) -> str:
        return "<pre>" + escape(self.as_text().strip("\n")) + "</pre>"

    def as_latex(self) -> str:
        # Not a verbatim environment, which the text itself could end. The box keeps indents.
        lines = (escape_latex(line.rstrip()).replace(" ", "~") for line in self.lines if line)
        return r"\noindent" + "\\\\\n".join(rf"\mbox{{}}\texttt{{{line}}}" for line in lines)

    def as_markdown(self) -> str:
        # Indented, since the text itself could end a fence.
        return "\n".join(f"    {line.translate(ONE_LINE).rstrip()}" for line in self.lines if line)


@dataclass(frozen=True)
class Note:
    """A paragraph of prose. A warning is labelled and stands out."""

    text: str
    warning: bool = False

    def as_text(self) -> str:
        return wrapped(f"Warning: {self.text}" if self.warning else self.text)

    def as_html(self) -> str:
        if self.warning:
            return f'<div class="warning"><b>Warning:</b> {escape(self.text)}</div>'
        return f"<div>{escape(self.text)}</div>"

    def as_latex(self) -> str:
        label = r"\textbf{Warning:} " if self.warning else ""
        return rf"\noindent {label}{escape_latex(self.text)}"

    def as_markdown(self) -> str:
        return "**Warning:** " * self.warning + escape_markdown(self.text)


@dataclass(frozen=True)
class Table(TableCells):
    """Cells that render in every format.

    Attributes
    ----------
    as_in_r
        Whether, in text, the columns are spaced and a wide table is broken exactly as in R.

    Examples
    --------
    >>> print(Table([("hmo", "-0.068"), ("white", "-0.129")], header=("", "Estimate")).as_text())
           Estimate
    hmo      -0.068
    white    -0.129
    """

    as_in_r: bool = False

    as_html, as_latex, as_markdown = html_table, latex_table, markdown_table

    def __post_init__(self) -> None:
        n_columns = len(self.header or next(iter(self.rows), ()))
        vars(self)["align"] = self.align or "l".ljust(n_columns, "r")

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, title: str = "", footer: Sequence[str] = ()) -> Self:
        """Format a data frame, with four significant digits in each column of numbers."""
        labels = [", ".join(map(str, k)) if isinstance(k, tuple) else str(k) for k in frame.index]
        columns = [_formatted(str(name), values) for name, values in frame.items()]
        header = [", ".join(map(str, filter(None, frame.index.names))), *map(str, frame.columns)]
        align = "l" + "".join("d" if dtype.kind in "fiu" else "l" for dtype in frame.dtypes)
        return cls(list(zip(labels, *columns, strict=True)), header, align, title, footer=footer)

    def as_text(self) -> str:
        """Render for a terminal.

        A label that is too long for its row gets a line of its own. Columns that still do not fit
        continue below, as in R.
        """
        lines = [wrapped(text) for text in (self.caption, self.title) if text]
        grid = [self.header, *self.rows] if self.header else self.rows
        columns = [
            _TextColumn.from_cells(cells, side, has_header=bool(self.header))
            for cells, side in zip(zip(*grid, strict=True), self.align, strict=False)
        ]
        gap = 1 if self.as_in_r else GAP
        if self.header and not self.as_in_r and _width(columns, gap) >= WIDTH:
            gap, room = 1, WIDTH - 2 - _width(columns[1:], 1)
            room = room if room >= _NARROWEST_LABELS else WIDTH // 2
            columns[0] = columns[0]._replace(width=min(columns[0].width, room))
        for panel in _panels(columns, gap, as_in_r=self.as_in_r) if self.header else [columns]:
            lines += self._text_lines(panel, gap)
        if self.footer:
            lines += ["---", *map(wrapped, self.footer)]
        return "\n".join(lines)

    def _text_lines(self, panel: Sequence[_TextColumn], gap: int) -> Iterator[str]:
        template = (" " * gap).join(f"{{:{'<>'[c.side in 'rd']}{c.width}}}" for c in panel)
        rows = zip(*(column.cells for column in panel), strict=True)
        for position, (label, *cells) in enumerate(rows, start=-bool(self.header)):
            if position in self.rules:
                yield "-" * _width(panel, gap)
            if len(label[0]) > panel[0].width:
                yield textwrap.fill(label[0], WIDTH)
                label = [""]
            for parts in zip_longest(label, *cells, fillvalue=""):
                line = template.format(*parts)
                yield line if self.header else line.rstrip()  # R's printouts keep the padding.

    def as_frame(self) -> pd.DataFrame:
        """Return the cells as text, with the labels as the index."""
        cells = [[cell.strip() for cell in row[1:]] for row in self.rows]
        labels = pd.Index([row[0] for row in self.rows], name=self.header[0] or None)
        return pd.DataFrame(cells, labels, list(self.header[1:]))


Element: TypeAlias = Heading | Text | Note | Table


@names_replacements(
    {
        "tables": "tidy() for the numbers, or as_frame() for the text",
        "as_csv": "as_frame().to_csv()",
    }
)
@dataclass(frozen=True, repr=False)
class Summary:
    """A report that shows as text in a terminal, and as HTML in a notebook.

    Examples
    --------
    >>> summary = Summary([Heading("Counts"), Table([("n", "146")])])
    >>> summary
    Counts
    <BLANKLINE>
    n  146
    >>> "<td>146</td>" in summary.as_html()
    True
    """

    blocks: Sequence[Element]
    _estimates: tuple[Any, pd.Index[Any]] | None = field(default=None, compare=False)

    def tidy(self) -> pd.DataFrame:
        """The coefficients that the report shows, as numbers, with a fit's ``tidy()`` columns."""
        if self._estimates is None:
            raise NegbinError("this report holds only text; call tidy() on the table it came from")
        return tidy_frame(*self._estimates)

    def as_text(self) -> str:
        """The report as plain text."""
        return "\n\n".join(block.as_text() for block in self.blocks)

    def as_html(self) -> str:
        """The report as an HTML fragment, with its style sheet."""
        body = "\n".join(block.as_html() for block in self.blocks)
        # The last two classes keep a notebook from reading dollar signs as mathematics.
        return f'{STYLE}\n<div class="negbin tex2jax_ignore mathjax_ignore">\n{body}\n</div>'

    def as_latex(self) -> str:
        """The report as a LaTeX fragment, which needs the package booktabs."""
        return "\n\n\\medskip\n".join(block.as_latex() for block in self.blocks)

    def as_markdown(self) -> str:
        """The report as Markdown, with the pipe tables that GitHub, Quarto and Pandoc read."""
        return "\n\n".join(block.as_markdown() for block in self.blocks)

    def as_frame(self) -> pd.DataFrame:
        """The cells of the report's tables of estimates, as the text that is printed."""
        tables = [block for block in self.blocks if isinstance(block, Table) and block.header]
        frames = [table.as_frame() for table in tables] or [pd.DataFrame()]
        return frames[0] if len(frames) == 1 else pd.concat(frames).fillna("")

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()


def tidy_frame(numbers: Any, index: pd.Index[Any]) -> pd.DataFrame:
    """Return the rows' labels as columns, followed by the numbers under `BROOM_COLUMNS`."""
    table = pd.DataFrame(
        numbers, index if any(index.names) else index.rename("term"), BROOM_COLUMNS
    )
    return table.reset_index(allow_duplicates=True)


def wrapped(text: str) -> str:
    """Break a paragraph into lines that fit a terminal."""
    return "\n".join(folded(text, WIDTH))


def folded(text: str, width: int, indent: str = "") -> list[str]:
    """Break text into lines of this width, at its spaces only."""
    if len(text) <= width and text.isprintable() and not text.endswith(" "):
        return [text] if text else []
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


class _TextColumn(NamedTuple):
    """A column of a table in plain text. Each cell is a list of its lines."""

    cells: Sequence[list[str]]
    side: str
    width: int

    @classmethod
    def from_cells(cls, texts: Sequence[str], side: str, *, has_header: bool) -> Self:
        """Let marks hang past where numbers end, and break text that would widen their column."""
        texts = [text.translate(ONE_LINE) for text in texts]
        cells = [[text] for text in texts]
        if side == "d":
            numbers = [*map(NUMBER.fullmatch, texts)]
            room = max([len(found[2]) for found in numbers[has_header:] if found], default=0)
            widest = max([_WIDEST_TEXT, *(found.end() for found in numbers if found)])
            cells = [
                [text + " " * (room - len(found[2]))]
                if found
                else [line + " " * room for line in folded(text, widest) or [""]]
                for text, found in zip(texts, numbers, strict=True)
            ]
        return cls(cells, side, max([len(line) for lines in cells for line in lines]))


def _width(columns: Sequence[_TextColumn], gap: int) -> int:
    return sum(column.width + gap for column in columns) - gap


def _panels(
    columns: Sequence[_TextColumn], gap: int, *, as_in_r: bool
) -> Iterator[list[_TextColumn]]:
    """Give the columns in groups that fit the width, each group led by the labels."""
    panel = list(columns[:2])
    for column in columns[2:]:
        if _width([*panel, column], gap) >= WIDTH:
            # Stars go below together with the p-value that they mark.
            n_kept = len(panel) - (column.side == "s" and len(panel) > 2 and not as_in_r)
            yield panel[:n_kept]
            panel = [columns[0], *panel[n_kept:]]
        panel.append(column)
    yield panel


def _formatted(name: str, values: pd.Series[Any]) -> list[str]:
    if values.dtype.kind != "f":
        return ["NA" if pd.isna(value) is True else str(value) for value in values]
    if name in ("llf", "aic"):  # Only their differences matter, however large they are.
        return format_column(values.round(1), 15, min_decimals=1)
    return format_pvalues(values) if _PVALUE_COLUMN.fullmatch(name) else format_column(values, 4)


class EstimateFrame(pd.DataFrame):
    """A data frame of estimates or tests that prints whole, with notes, and renders for a paper.

    Attributes
    ----------
    notes : sequence of str
        Sentences that are printed under the table.
    estimates : DataFrame
        The same rows with the columns that `tidy` gives.
    """

    _metadata = ["notes", "estimates"]  # noqa: RUF012 (pandas passes these on to a selection)
    notes: Sequence[str] = ()
    estimates: pd.DataFrame | None = None

    @property
    def _constructor(self) -> type[EstimateFrame]:
        return EstimateFrame

    def tidy(self) -> pd.DataFrame:
        """Return a row for each estimate, with the columns of a fit's ``tidy()``."""
        table = pd.DataFrame(self).rename(columns={"pvalue": "p_value"})
        if self.estimates is not None:
            if not self.index.isin(self.estimates.index).all():
                raise NegbinError("these rows have been relabelled; call tidy() before renaming")
            table = self.estimates.loc[self.index]
        return tidy_frame(table.reindex(columns=BROOM_COLUMNS), table.index)

    def summary(self) -> Summary:
        """Return the table with its numbers formatted."""
        return Summary([Table.from_frame(self, footer=self.notes)])

    def as_text(self) -> str:
        """The table as plain text."""
        return self.summary().as_text()

    def as_html(self) -> str:
        """The table as an HTML fragment."""
        return self.summary().as_html()

    def as_latex(self) -> str:
        """The table as a LaTeX fragment, which needs the package booktabs."""
        return self.summary().as_latex()

    def as_markdown(self) -> str:
        """The table as Markdown."""
        return self.summary().as_markdown()

    def as_frame(self) -> pd.DataFrame:
        """The table as a plain data frame."""
        return pd.DataFrame(self, copy=True)

    def __repr__(self) -> str:
        table = self.to_string(max_rows=(most := pd.get_option("display.max_rows")))
        if max(map(len, table.splitlines())) > WIDTH:  # pandas would leave columns out.
            return self.as_text() if most is None or len(self) <= most else table
        return "\n".join([table, *map(wrapped, self.notes)])

    def _repr_html_(self) -> str:
        table = self.to_html(max_rows=pd.get_option("display.max_rows"), notebook=True)
        return "\n".join([table, *(Note(note).as_html() for note in self.notes)])


def estimate_frame(
    numbers: Any, index: pd.Index[Any], shown: list[int], names: list[str], notes: Sequence[str]
) -> EstimateFrame:
    """Return a frame that shows some of the `BROOM_COLUMNS` under other names, and keeps all."""
    frame = EstimateFrame(numbers[:, shown], index, names)
    frame.notes, frame.estimates = notes, pd.DataFrame(numbers, index, BROOM_COLUMNS)
    return frame
