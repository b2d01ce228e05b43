"""Documents of text and tables, which render as text, HTML, LaTeX, Markdown or a data frame."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from negbin.errors import NegbinError
from negbin.tables.document import (
    BROOM_COLUMNS,
    WIDTH,
    Heading,
    Note,
    Summary,
    Table,
    Text,
    tidy_frame,
    wrapped,
)

__all__ = ["BROOM_COLUMNS", "EstimateFrame", "Heading", "Note", "Summary", "Table", "Text"]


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
