"""Tables in HTML, LaTeX and Markdown, written so that text stays text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from negbin.tables.numbers import NUMBER, split_mark

ONE_LINE = dict.fromkeys([*range(0x20), 0x7F], " ")
"""The translation of line breaks and other control characters, which would tear a table."""

# Greys and tints are translucent and text keeps its colour, to suit light and dark themes alike.
STYLE = """<style>
div.negbin { line-height: 1.4; max-width: 64em; overflow-x: auto; }
div.negbin > * { margin: 0 0 0.9em; }
div.negbin .title { font-size: 1.15em; font-weight: 600; margin-bottom: 0.4em; }
div.negbin pre { background: none; color: inherit; padding: 0; white-space: pre-wrap; }
div.negbin table { border: none; border-collapse: collapse; color: inherit; font-size: inherit;
  font-variant-numeric: tabular-nums; table-layout: auto; width: auto; }
div.negbin caption { caption-side: top; color: inherit; font-weight: 600; padding: 0 0 0.2em;
  text-align: left; white-space: nowrap; }
div.negbin table tbody tr { background: none; }
div.negbin table th, div.negbin table td { border: none; padding: 0.15em 0 0.15em 1.4em;
  text-align: right; vertical-align: top; }
div.negbin table tbody th { font-weight: normal; }
div.negbin table .l { padding-left: 0.7em; text-align: left; }
div.negbin table tr > :first-child { padding-left: 0; }
div.negbin table thead th, div.negbin table td:not(.l) { white-space: nowrap; }
div.negbin table thead + tbody th { overflow-wrap: anywhere; min-width: 8em; }
div.negbin table thead tr, div.negbin table tr.rule { border-top: 1px solid #8889; }
div.negbin table thead tr, div.negbin table thead + tbody { border-bottom: 1px solid #8889; }
div.negbin table.marked tr > :not(:first-child) { padding-right: 1.6em; }
div.negbin table td span { display: inline-block; text-align: left; width: 0; }
div.negbin .footer { font-size: 0.85em; margin-top: -0.7em; opacity: 0.75; }
div.negbin .warning { background: #e8a3172b; border-left: 3px solid #e8a317; padding: 0.4em 0.7em; }
</style>"""

# The characters that a line of LaTeX's article class holds, and those that the space between two
# columns takes: in the usual type, and in the small type of a wide table.
_PAGE, _SMALL_PAGE = (66, 2.5), (79, 1.3)
# Labels that wrap in LaTeX keep this many characters on a line.
_NARROWEST_WRAPPED = 16
# pdfLaTeX has these only as mathematics, and stops at them in text.
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa mu nu xi pi rho sigma tau phi"
_GREEK += " chi psi omega Gamma Delta Theta Pi Sigma Phi Psi Omega"
_SYMBOLS = {
    **{
        unicodedata.lookup(f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name}"): name
        for name in _GREEK.split()
    },
    "\N{GREEK SMALL LETTER LAMDA}": "lambda",
    "\N{LESS-THAN OR EQUAL TO}": "leq",
    "\N{GREATER-THAN OR EQUAL TO}": "geq",
    "\N{NOT EQUAL TO}": "neq",
    "\N{ALMOST EQUAL TO}": "approx",
    "\N{INFINITY}": "infty",
}
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # After a line break, these would be read as its arguments.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r'\texttt{"}',
        **{character: f"$\\{name}$" for character, name in _SYMBOLS.items()},
        **{chr(0x2080 + digit): f"$_{digit}$" for digit in range(10)},  # Subscripts, as in CO2.
        "\N{MINUS SIGN}": "$-$",
        "\N{LEFT SINGLE QUOTATION MARK}": "`",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    }
)
_DECIMALS = re.compile(r"\.(\d+)$")
_MINUS = re.compile(r"(?:(?<![^\s(])|(?<=\{\[\}))-(?=\d|Inf)")
_JOINT = re.compile(r"(?<=[:_])(?=[A-Za-z])|(?=\{\[\})")
_DOUBLED_HYPHEN = re.compile(r"-(?=-)")
# What could open emphasis, code, a link, a cell, mathematics, a citation, a heading or a list.
_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*|$^@]|(?<![^\W_])_|_(?![^\W_])|~(?! )|(?<=\])[(\[{]|^[#\[:]|^[-+](?=[-\s]|$)"
)
_LIST_NUMBER = re.compile(r"^(\(?\d+)([.)] )")


@dataclass(frozen=True)
class TableCells:
    """What a table holds: rows of formatted cells, each row led by its label.

    Attributes
    ----------
    header
        A heading for each column, that of the labels included; or none at all.
    align
        A letter for each column: ``l`` for left, ``r`` for right, ``d`` for numbers whose
        decimal points line up, and ``s`` for stars. By default labels are left and all else right.
    title, footer
        A line above the table, and remarks below it.
    caption
        Like the title, except that LaTeX then makes the table a numbered float.
    rules
        The positions of the rows that have a line above them.
    """

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    align: str = ""
    title: str = ""
    caption: str = ""
    footer: Sequence[str] = ()
    rules: Sequence[int] = ()


def html_table(table: TableCells) -> str:
    """Write a table as an HTML fragment."""

    def cells(row: Sequence[str], tag: str) -> str:
        tags = ["th", *[tag] * (len(row) - 1)]
        return "".join(map(_html_cell, row, tags, table.align))

    has_marks = any(map(any, _marks(table)))
    lines = ['<table class="marked">' if has_marks else "<table>"]
    if titles := [escape(text) for text in (table.caption, table.title) if text]:
        lines.append(f"<caption>{'<br>'.join(titles)}</caption>")
    if table.header:
        lines.append(f"<thead><tr>{cells(table.header, 'th')}</tr></thead>")
    lines.append("<tbody>")
    for position, row in enumerate(table.rows):
        opening = '<tr class="rule">' if position in table.rules else "<tr>"
        lines.append(f"{opening}{cells(row, 'td')}</tr>")
    lines.append("</tbody></table>")
    if table.footer:
        lines.append(f'<div class="footer">{"<br>".join(map(escape, table.footer))}</div>')
    return "\n".join(lines)


def latex_table(table: TableCells) -> str:
    """Write a table as a LaTeX ``tabular``, which needs the package booktabs."""
    title = [escape_latex(table.title)] if table.title else []
    remarks = [rf"{{\footnotesize {escape_latex(remark)}}}" for remark in table.footer]
    if not table.caption:
        return "\\noindent\n" + "\\\\[2pt]\n".join([*title, _tabular(table), *remarks])
    # The table is set in a box, so that the remarks under it can be as wide as it is.
    notes = "\\\\\n".join(map(escape_latex, filter(None, [table.title, *table.footer])))
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering",
            rf"\caption{{{escape_latex(table.caption)}}}\smallskip",
            rf"\sbox0{{{_tabular(table)}}}\usebox0\par\smallskip",
            rf"\parbox{{\wd0}}{{\footnotesize\raggedright {notes}}}",
            r"\end{table}",
        ]
    )


def markdown_table(table: TableCells) -> str:
    """Write a table as a pipe table."""
    header = [*map(escape_markdown, table.header or [""] * len(table.align))]
    body = [[*map(_markdown_cell, row, table.align)] for row in table.rows]
    widths = [max(3, *map(len, cells)) for cells in zip(header, *body, strict=True)]
    is_right = [side in "rd" for side in table.align]
    rule = [
        ":".rjust(width, "-") if right else ":".ljust(width, "-")
        for width, right in zip(widths, is_right, strict=True)
    ]

    def line(row: Sequence[str]) -> str:
        cells = zip(row, widths, is_right, strict=True)
        return f"| {' | '.join(c.rjust(n) if right else c.ljust(n) for c, n, right in cells)} |"

    titles = [f"**{escape_markdown(text)}**" for text in (table.caption, table.title) if text]
    text = "\n".join(map(line, [header, rule, *body]))
    return "\n\n".join([*titles, text, *map(escape_markdown, table.footer)])


def escape_latex(text: str) -> str:
    r"""Write `text` so that LaTeX prints it as it is.

    Examples
    --------
    >>> print(escape_latex("a_b & -1.5%"))
    a\_b \& $-$1.5\%
    """
    escaped = text.translate(ONE_LINE).translate(_LATEX_ESCAPES)
    escaped = escaped.replace(r"\textasciitilde{} ", r"$\sim$ ")  # As a formula has it.
    return _DOUBLED_HYPHEN.sub("-{}", _MINUS.sub("$-$", escaped))


def escape_markdown(text: str) -> str:
    r"""Write `text` so that Markdown shows it as it is.

    Examples
    --------
    >>> print(escape_markdown("zero_I(a*b | c<1)"))
    zero_I(a\*b \| c&lt;1)
    """
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text.translate(ONE_LINE).strip())
    return escape(_LIST_NUMBER.sub(r"\1\\\2", escaped), quote=False)


def _marks(table: TableCells) -> list[list[str]]:
    """Return the stars and brackets that hang after the numbers of each column."""
    return [
        [split_mark(row[column])[1] for row in table.rows if side == "d"]
        for column, side in enumerate(table.align)
    ]


def _html_cell(cell: str, tag: str, side: str) -> str:
    number, mark = split_mark(cell) if side == "d" else (cell, "")
    opening = f'<{tag} class="l">' if side in "ls" else f"<{tag}>"
    return opening + escape(number) + (f"<span>{mark}</span>" if mark else "") + f"</{tag}>"


def _tabular(table: TableCells) -> str:
    """Write the table so that it fits a page: long labels wrap, and then the type shrinks."""
    columns, marks = (
        [*map(_latex_column, zip(*table.rows, strict=True), table.align)],
        _marks(table),
    )
    sides = [*map(_latex_side, table.align, marks)]
    grid = [table.header, *table.rows] if table.header else table.rows
    labels, *widths = [max(map(len, cells)) for cells in zip(*grid, strict=True)] or [0]
    for page, gap in (_PAGE, _SMALL_PAGE):
        room = page - sum(widths) - gap * len(sides) - 2 * sum("***" in each for each in marks)
        if room >= min(labels, _NARROWEST_WRAPPED):
            break
    if table.rows and labels > (room := max(room, _NARROWEST_WRAPPED)):
        sides[0] = rf"p{{{room / page:.2f}\linewidth}}"
        jointed = (_JOINT.sub(r"\\allowbreak{}", label) for label in columns[0])
        columns[0] = [label and rf"\raggedright\hangindent=1em {label}" for label in jointed]
    lines = [rf"\begin{{tabular}}{{{''.join(sides)}}}"]
    if table.header:
        lines += [r"\toprule", " & ".join(map(escape_latex, table.header)) + r" \\", r"\midrule"]
    for position, row in enumerate(zip(*columns, strict=True)):
        lines += [r"\midrule"] * (position in table.rules) + [" & ".join(row) + r" \\"]
    text = "\n".join([*lines, *[r"\bottomrule"] * bool(table.header), r"\end{tabular}"])
    return text if (page, gap) == _PAGE else rf"{{\footnotesize\tabcolsep=2.5pt{text}}}"


def _latex_side(side: str, marks: list[str]) -> str:
    """Return a column's letter, with room after it for the widest mark that hangs there."""
    if mark := max(marks, key=len, default=""):
        return rf"r@{{\hphantom{{{_latex_mark(mark)}}}\hspace{{2\tabcolsep}}}}"
    return "r" if side in "rd" else "l"


def _latex_column(cells: Sequence[str], side: str) -> list[str]:
    """Write a column so that decimal points line up, with no package beyond booktabs."""
    if side != "d":
        return [*map(_latex_mark if side == "s" else escape_latex, cells)]
    decimals = max(_decimals(split_mark(cell)[0]) for cell in cells)

    def aligned(cell: str) -> str:
        number, mark = split_mark(cell)
        text = escape_latex(number.strip()) + (rf"\rlap{{{_latex_mark(mark)}}}" if mark else "")
        missing = decimals - _decimals(number)
        if missing and NUMBER.fullmatch(cell) and number[-1].isdigit() and "e" not in number:
            return rf"{text}\hphantom{{{'.' * (missing == decimals)}{'0' * missing}}}"
        return text

    return [*map(aligned, cells)]


def _decimals(number: str) -> int:
    return len(found[1]) if NUMBER.fullmatch(number) and (found := _DECIMALS.search(number)) else 0


def _latex_mark(mark: str) -> str:
    return f"$^{{{mark}}}$" if "*" in mark else mark


def _markdown_cell(cell: str, side: str) -> str:
    # Stars that end a cell cannot open an emphasis, so they are left as easy to read as they are.
    is_plain = side == "s" or (side == "d" and NUMBER.fullmatch(cell))
    return cell.strip() if is_plain else escape_markdown(cell)
