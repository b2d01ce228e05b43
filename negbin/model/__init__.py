"""Where a formula, data and a family meet."""

from negbin.model.regression import Regression

__all__ = ["Regression"]
