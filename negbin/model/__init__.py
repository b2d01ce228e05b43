"""Where a formula, data and a family meet."""

from negbin.model.model import Model

Regression = Model

__all__ = ["Model", "Regression"]
