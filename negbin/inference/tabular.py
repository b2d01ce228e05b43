"""What the small results that show as one table have in common."""

from abc import ABC, abstractmethod

import pandas as pd


class Tabular(ABC):
    """A result that shows as its table."""

    @abstractmethod
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the table."""

    def summary(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return `summary_frame`."""
        return self.summary_frame(alpha)

    def __repr__(self) -> str:
        return repr(self.summary_frame())

    def _repr_html_(self) -> str:
        return self.summary_frame().to_html(max_rows=pd.get_option("display.max_rows"))
