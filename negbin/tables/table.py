"""A table of formatted cells, and how each format lays it out."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import zip_longest
from typing import Any, Self

import pandas as pd

from negbin.tables.markup import breakable, escape_latex, escape_markdown, one_line
from negbin.tables.numbers import format_column, format_pvalues

# The width of a terminal, and R's default.
WIDTH = 80
# With less room than this for its labels, a table is better continued below.
_NARROWEST_LABELS = 9
# The characters that a line of LaTeX's article class holds, and those that the space between two
# columns takes: in the usual type, and in the small type of a wide table.
_PAGE, _SMALL_PAGE = (66, 2.5), (79, 1.3)
# Labels that wrap in LaTeX keep this many characters on a line.
_NARROWEST_WRAPPED = 16
# Four columns of text this wide fit in a terminal.
_WIDEST_TEXT = 13
# A number or an interval, and the stars or the bracket that hang after its last digit.
_NUMBER = re.compile(r"([(\[<]?(?:[-+\d.,e ]|Inf|NA)*(?:\d|Inf|NA))(\*+|[)\]]?)")
_DECIMALS = re.compile(r"\.(\d+)$")
_PVALUE_COLUMN = re.compile(r"p_?value(_adj\w*)?|padj|P>.*|Pr\(>.*")


@dataclass(frozen=True)
class Table:
    """Rows of formatted cells, each row led by its label.

    Attributes
    ----------
    rows : sequence of sequences of str
        The cells. All rows are equally long.
    header : sequence of str
        A heading for each column, that of the labels included; or none at all.
    align : str
        A letter for each column: ``l`` for left, ``r`` for right, ``d`` for numbers whose
        decimal points line up, and ``s`` for stars. By default labels are left and all else right.
    title : str
        A line above the table.
    caption : str
        Like the title, except that LaTeX then makes the table a numbered float.
    footer : sequence of str
        Remarks below it.
    rules : sequence of int
        The positions of the rows that have a line above them.
    gap : int
        The spaces between columns, in text. A table that would be too wide has only one.
    as_in_r : bool
        Whether, in text, a table that is too wide is broken exactly as R breaks it.

    Examples
    --------
    >>> print(Table([("hmo", "-0.068"), ("white", "-0.129")], header=("", "Estimate")).as_text())
           Estimate
    hmo      -0.068
    white    -0.129
    """

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    align: str = ""
    title: str = ""
    caption: str = ""
    footer: Sequence[str] = ()
    rules: Sequence[int] = ()
    gap: int = 2
    as_in_r: bool = False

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
        columns, gap = self._text_columns(), self.gap
        if self.header and not self.as_in_r and _width(columns, gap) >= WIDTH:
            labels, *rest = columns
            gap, room = 1, WIDTH - 2 - _width(rest, 1)
            room = room if room >= _NARROWEST_LABELS else WIDTH // 2
            columns = [replace(labels, width=min(labels.width, room)), *rest]
        for panel in _panels(columns, gap, as_in_r=self.as_in_r) if self.header else [columns]:
            lines += self._text_lines(panel, gap)
        if self.footer:
            lines += ["---", *map(wrapped, self.footer)]
        return "\n".join(lines)

    def _text_columns(self) -> list[_TextColumn]:
        return [
            _TextColumn.from_cells(cells, side, has_header=bool(self.header))
            for cells, side in zip(zip(*self._grid, strict=True), self._sides, strict=False)
        ]

    def _text_lines(self, panel: Sequence[_TextColumn], gap: int) -> Iterator[str]:
        rows = zip(*(column.cells for column in panel), strict=True)
        for position, (label, *cells) in enumerate(rows, start=-bool(self.header)):
            if position in self.rules:
                yield "-" * _width(panel, gap)
            if len(label[0]) > panel[0].width:
                yield textwrap.fill(label[0], WIDTH)
                label = [""]
            for parts in zip_longest(label, *cells, fillvalue=""):
                line = (" " * gap).join(map(_TextColumn.padded, panel, parts))
                yield line if self.header else line.rstrip()  # R's printouts keep the padding.

    def as_html(self) -> str:
        """Render as an HTML fragment."""

        def cells(row: Sequence[str], tag: str) -> str:
            tags = ["th", *[tag] * (len(row) - 1)]
            return "".join(map(_html_cell, row, tags, self._sides))

        has_marks = any(any(marks) for marks in map(self._marks, range(len(self._sides))))
        lines = ['<table class="marked">' if has_marks else "<table>"]
        if titles := [escape(text) for text in (self.caption, self.title) if text]:
            lines.append(f"<caption>{'<br>'.join(titles)}</caption>")
        if self.header:
            lines.append(f"<thead><tr>{cells(self.header, 'th')}</tr></thead>")
        lines.append("<tbody>")
        for position, row in enumerate(self.rows):
            opening = '<tr class="rule">' if position in self.rules else "<tr>"
            lines.append(f"{opening}{cells(row, 'td')}</tr>")
        lines.append("</tbody></table>")
        if self.footer:
            lines.append(f'<div class="footer">{"<br>".join(map(escape, self.footer))}</div>')
        return "\n".join(lines)

    def as_latex(self) -> str:
        """Render as a LaTeX ``tabular``, which needs the package booktabs."""
        title = [escape_latex(self.title)] if self.title else []
        remarks = [rf"{{\footnotesize {escape_latex(remark)}}}" for remark in self.footer]
        if not self.caption:
            return "\\noindent\n" + "\\\\[2pt]\n".join([*title, self._tabular(), *remarks])
        # The table is set in a box, so that the remarks under it can be as wide as it is.
        notes = "\\\\\n".join(map(escape_latex, filter(None, [self.title, *self.footer])))
        return "\n".join(
            [
                r"\begin{table}[htbp]",
                r"\centering",
                rf"\caption{{{escape_latex(self.caption)}}}\smallskip",
                rf"\sbox0{{{self._tabular()}}}\usebox0\par\smallskip",
                rf"\parbox{{\wd0}}{{\footnotesize\raggedright {notes}}}",
                r"\end{table}",
            ]
        )

    def _tabular(self) -> str:
        """Write the table so that it fits a page: long labels wrap, and then the type shrinks."""
        columns = [*map(_latex_column, zip(*self.rows, strict=True), self._sides)]
        sides = [*map(self._latex_side, range(len(self._sides)))]
        labels, *widths = [max(map(len, cells)) for cells in zip(*self._grid, strict=True)] or [0]
        n_starred = sum("***" in self._marks(column) for column in range(len(sides)))
        for page, gap in (_PAGE, _SMALL_PAGE):
            room = page - sum(widths) - gap * len(sides) - 2 * n_starred
            if room >= min(labels, _NARROWEST_WRAPPED):
                break
        if self.rows and labels > (room := max(room, _NARROWEST_WRAPPED)):
            sides[0], columns[0] = rf"p{{{room / page:.2f}\linewidth}}", breakable(columns[0])
        lines = [rf"\begin{{tabular}}{{{''.join(sides)}}}"]
        if self.header:
            lines += [r"\toprule", " & ".join(map(escape_latex, self.header)) + r" \\", r"\midrule"]
        for position, row in enumerate(zip(*columns, strict=True)):
            lines += [r"\midrule"] * (position in self.rules) + [" & ".join(row) + r" \\"]
        table = "\n".join([*lines, *[r"\bottomrule"] * bool(self.header), r"\end{tabular}"])
        return table if (page, gap) == _PAGE else rf"{{\footnotesize\tabcolsep=2.5pt{table}}}"

    def _latex_side(self, column: int) -> str:
        """Return a column's letter, with room after it for the widest mark that hangs there."""
        if mark := max(self._marks(column), key=len, default=""):
            return rf"r@{{\hphantom{{{_latex_mark(mark)}}}\hspace{{2\tabcolsep}}}}"
        return "r" if self._sides[column] in "rd" else "l"

    def as_markdown(self) -> str:
        """Render as a pipe table."""
        header = [*map(escape_markdown, self.header or [""] * len(self._sides))]
        body = [[*map(_markdown_cell, row, self._sides)] for row in self.rows]
        widths = [max(3, *map(len, cells)) for cells in zip(header, *body, strict=True)]
        is_right = [side in "rd" for side in self._sides]
        rule = [
            ":".rjust(width, "-") if right else ":".ljust(width, "-")
            for width, right in zip(widths, is_right, strict=True)
        ]

        def line(row: Sequence[str]) -> str:
            cells = zip(row, widths, is_right, strict=True)
            return f"| {' | '.join(c.rjust(n) if right else c.ljust(n) for c, n, right in cells)} |"

        titles = [f"**{escape_markdown(text)}**" for text in (self.caption, self.title) if text]
        table = "\n".join(map(line, [header, rule, *body]))
        return "\n\n".join([*titles, table, *map(escape_markdown, self.footer)])

    def as_frame(self) -> pd.DataFrame:
        """Return the cells as text, with the labels as the index."""
        cells = [[cell.strip() for cell in row[1:]] for row in self.rows]
        labels = pd.Index([row[0] for row in self.rows], name=self.header[0] or None)
        return pd.DataFrame(cells, labels, list(self.header[1:]))

    @property
    def _grid(self) -> Sequence[Sequence[str]]:
        return [self.header, *self.rows] if self.header else self.rows

    @property
    def _sides(self) -> str:
        return self.align or "l".ljust(len(self.header or next(iter(self.rows), ())), "r")

    def _marks(self, column: int) -> list[str]:
        return [_split(row[column])[1] for row in self.rows] if self._sides[column] == "d" else []


@dataclass(frozen=True)
class _TextColumn:
    """A column of a table in plain text. Each cell is a list of its lines."""

    cells: Sequence[list[str]]
    side: str
    width: int

    @classmethod
    def from_cells(cls, texts: Sequence[str], side: str, *, has_header: bool) -> Self:
        cells = [[one_line(text)] for text in texts]
        if side == "d":
            room = max(len(_split(text)[1]) for text in texts[has_header:] or [""])
            widest = max([_WIDEST_TEXT, *(len(text) for text in texts if _NUMBER.fullmatch(text))])
            cells = [_hanging(text, widest, room) for (text,) in cells]
        return cls(cells, side, max(len(line) for lines in cells for line in lines))

    def padded(self, text: str) -> str:
        return text.rjust(self.width) if self.side in "rd" else text.ljust(self.width)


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


def wrapped(text: str) -> str:
    """Break a paragraph into lines that fit a terminal."""
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False)


def _formatted(name: str, values: pd.Series[Any]) -> list[str]:
    if values.dtype.kind != "f":
        return [*map(str, values)]
    if name in ("llf", "aic"):  # Only their differences matter, however large they are.
        return format_column(values.round(1), 15, min_decimals=1)
    return format_pvalues(values) if _PVALUE_COLUMN.fullmatch(name) else format_column(values, 4)


def _split(cell: str) -> tuple[str, str]:
    """Return a number and the mark that hangs after it. Text has no mark."""
    return (found[1], found[2]) if (found := _NUMBER.fullmatch(cell)) else (cell, "")


def _hanging(cell: str, widest: int, room: int) -> list[str]:
    """Pad a cell so that it ends where numbers do, and break text that would widen its column."""
    if _NUMBER.fullmatch(cell):
        return [cell + " " * (room - len(_split(cell)[1]))]
    lines = textwrap.wrap(cell, widest, break_long_words=False, break_on_hyphens=False)
    return [line + " " * room for line in lines or [""]]


def _html_cell(cell: str, tag: str, side: str) -> str:
    number, mark = _split(cell) if side == "d" else (cell, "")
    opening = f'<{tag} class="l">' if side in "ls" else f"<{tag}>"
    return opening + escape(number) + (f"<span>{mark}</span>" if mark else "") + f"</{tag}>"


def _latex_column(cells: Sequence[str], side: str) -> list[str]:
    """Write a column so that decimal points line up, with no package beyond booktabs."""
    if side != "d":
        return [*map(_latex_mark if side == "s" else escape_latex, cells)]
    decimals = max(_decimals(_split(cell)[0]) for cell in cells)

    def aligned(cell: str) -> str:
        number, mark = _split(cell)
        text = escape_latex(number.strip()) + (rf"\rlap{{{_latex_mark(mark)}}}" if mark else "")
        missing = decimals - _decimals(number)
        if missing and _NUMBER.fullmatch(cell) and number[-1].isdigit() and "e" not in number:
            return rf"{text}\hphantom{{{'.' * (missing == decimals)}{'0' * missing}}}"
        return text

    return [*map(aligned, cells)]


def _decimals(number: str) -> int:
    return len(found[1]) if _NUMBER.fullmatch(number) and (found := _DECIMALS.search(number)) else 0


def _latex_mark(mark: str) -> str:
    return f"$^{{{mark}}}$" if "*" in mark else mark


def _markdown_cell(cell: str, side: str) -> str:
    # Stars that end a cell cannot open an emphasis, so they are left as easy to read as they are.
    is_plain = side == "s" or (side == "d" and _NUMBER.fullmatch(cell))
    return cell.strip() if is_plain else escape_markdown(cell)
