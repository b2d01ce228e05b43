"""Text and a table to a design.

A formula passes through these modules in turn:

- `tokens`, `variables`, `terms` and `parsing` read the text, with no data;
- `table` and `columns` read the data, from any library;
- `evaluate` computes each variable, with `operators`, `functions`, `factors` and `bases`;
- `rows` drops the incomplete rows, and `checks` refuses bad values in the others;
- `learn` fixes levels, `contrasts` and names in a `Spec`, with which `encoding` writes any rows;
- `frame` and `arrays` put those steps together.
"""

from negbin.formula.arrays import frame_from_arrays
from negbin.formula.columns import MISSING, UNSEEN, Factor
from negbin.formula.frame import Frame, build_frame
from negbin.formula.groupings import read_grouping
from negbin.formula.parsing import Formula, parse
from negbin.formula.scope import caller_scope
from negbin.formula.spec import Design, Predictor, Spec, TermColumns
from negbin.formula.style import PYTHON_STYLE, R_STYLE, Style
from negbin.formula.table import Table, as_table, labels_of
from negbin.formula.terms import Part, Term

__all__ = [
    "MISSING",
    "PYTHON_STYLE",
    "R_STYLE",
    "UNSEEN",
    "Design",
    "Factor",
    "Formula",
    "Frame",
    "Part",
    "Predictor",
    "Spec",
    "Style",
    "Table",
    "Term",
    "TermColumns",
    "as_table",
    "build_frame",
    "caller_scope",
    "frame_from_arrays",
    "labels_of",
    "parse",
    "read_grouping",
]
