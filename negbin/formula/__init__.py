"""Text and a table to a design.

A formula passes through these modules in turn:

- `variables` and `parsing` read the text into `terms`, with no data;
- `table` reads the data, from any library, into the kinds of values in `columns`;
- `evaluate` computes each variable: `expressions` interprets it, on the names in `scope`, with
  `functions`, `factors` and `bases`, which keep what they learn in a `state`;
- `screening` drops the incomplete rows and refuses bad values, and `checks` doubts odd text;
- `frame` learns the levels, `coding` and `contrasts` make columns of the terms, and `smooths` and
  `splines` add smooth ones;
- a `spec` keeps all that was learned, and encodes new rows in the same way;
- `arrays` does the same without a formula, and `storage` writes a spec as JSON.
"""

from negbin.formula.arrays import frame_from_arrays
from negbin.formula.columns import MISSING, UNSEEN, Factor
from negbin.formula.contrasts import PYTHON_STYLE, R_STYLE, Style
from negbin.formula.evaluate import caller_scope
from negbin.formula.frame import Frame, build_frame
from negbin.formula.parsing import Formula, parse, read_absorb
from negbin.formula.screening import Listing
from negbin.formula.spec import Design, Spec
from negbin.formula.storage import spec_from_json, spec_to_json, value_from_json, value_to_json
from negbin.formula.table import DataTable, as_table, labels_of
from negbin.formula.terms import FormulaTerm

__all__ = [
    "MISSING",
    "PYTHON_STYLE",
    "R_STYLE",
    "UNSEEN",
    "DataTable",
    "Design",
    "Factor",
    "Formula",
    "FormulaTerm",
    "Frame",
    "Listing",
    "Spec",
    "Style",
    "as_table",
    "build_frame",
    "caller_scope",
    "frame_from_arrays",
    "labels_of",
    "parse",
    "read_absorb",
    "spec_from_json",
    "spec_to_json",
    "value_from_json",
    "value_to_json",
]
