"""Documents of text and tables, which render as text, HTML, LaTeX, Markdown or a data frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Protocol

import pandas as pd

from negbin.errors import NegbinError
from negbin.tables.markup import STYLE, escape_latex, escape_markdown, one_line
from negbin.tables.table import WIDTH, Table, wrapped

__all__ = [
    "BROOM_COLUMNS",
    "WIDTH",
    "Element",
    "EstimateFrame",
    "Heading",
    "Note",
    "Summary",
    "Table",
    "Text",
]

BROOM_COLUMNS = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]


class Element(Protocol):
    """A part of a document."""

    def as_text(self) -> str:
        """Render for a terminal."""

    def as_html(self) -> str:
        """Render as an HTML fragment."""

    def as_latex(self) -> str:
        """Render as a LaTeX fragment."""

    def as_markdown(self) -> str:
        """Render as Markdown."""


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
        return "\n".join(f"    {one_line(line).rstrip()}" for line in self.lines if line)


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
    _estimates: pd.DataFrame | None = field(default=None, compare=False)

    def tidy(self) -> pd.DataFrame:
        """The coefficients that the report shows, as numbers, with a fit's ``tidy()`` columns."""
        if self._estimates is None:
            raise NegbinError("this report holds only text; call tidy() on the table it came from")
        return self._estimates.reset_index()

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
        table = table.reindex(columns=BROOM_COLUMNS)
        return (table if any(table.index.names) else table.rename_axis("term")).reset_index()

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
